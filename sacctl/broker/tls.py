"""TLS for AMQP and the API: always verified."""

import ssl

from sacctl.base.errors import BadUsage, BrokerError, Refused, Unreachable
from sacctl.rabbit.endpoints import Broker


def tls_context(broker: Broker) -> ssl.SSLContext:
    def refuse_prompt() -> str:
        raise BadUsage("the key file is encrypted", "Give a decrypted copy that only you can read.")

    try:
        context = ssl.create_default_context(cafile=broker.ca_file)
    except OSError as error:
        cause = f"cannot load the CA file {broker.ca_file}: {error.strerror}"
        raise BadUsage(cause, "Give --ca-file a PEM file of certificates.") from None
    # Python 3.13 changed both defaults, and with them which private CAs it accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if broker.cert_file:
        try:
            context.load_cert_chain(broker.cert_file, broker.key_file, refuse_prompt)
        except OSError as error:
            cause = f"cannot load the client certificate {broker.cert_file}: {error.strerror}"
            raise BadUsage(cause, "Give --cert-file and --key-file a matching PEM pair.") from None
    return context


def tls_failure(where: str, error: ssl.SSLError) -> BrokerError:
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "Check that certificate, and that --ca-file has the CA that signed it."
        if "mismatch" in error.verify_message:
            advice = "Connect by a name that it has, or give that name as --tls-server-name."
        return Refused(f"the certificate of {where} is not trusted: {error.verify_message}", advice)
    reason = (getattr(error, "reason", None) or "closed by the broker").lower().replace("_", " ")
    kind = Refused if "alert" in reason and "internal" not in reason else Unreachable
    return kind(
        f"TLS with {where} failed: {reason}",
        "Check that this port speaks TLS, and whether it wants --cert-file and --key-file.",
    )
