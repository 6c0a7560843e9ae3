"""TLS for AMQP and the API: always verified."""

import ssl

from sacctl.core.endpoints import Broker
from sacctl.core.errors import BadUsage, BrokerError, Refused, Unreachable


def tls_context(broker: Broker) -> ssl.SSLContext:
    def refuse_prompt() -> str:
        raise BadUsage("the key file is encrypted", "Give a decrypted copy that only you can read.")

    try:
        context = ssl.create_default_context(cafile=broker.ca_file)
    except OSError as error:
        cause = f"cannot load the CA file {broker.ca_file}: {error.strerror}"
        raise BadUsage(cause, "Give --ca-file a PEM file of certificates.") from None
    if broker.cert_file:
        try:
            context.load_cert_chain(broker.cert_file, broker.key_file, refuse_prompt)
        except OSError as error:
            cause = f"cannot load the client certificate {broker.cert_file}: {error.strerror}"
            raise BadUsage(cause, "Give --cert-file and --key-file a matching PEM pair.") from None
    return context


def tls_failure(where: str, error: ssl.SSLError) -> BrokerError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Refused(
            f"the certificate of {where} is not trusted: {error.verify_message}",
            "For a private CA give --ca-file, and connect by a name that the certificate has.",
        )
    reason = (getattr(error, "reason", None) or "closed by the broker").lower().replace("_", " ")
    kind = Refused if "alert" in reason and "internal" not in reason else Unreachable
    return kind(
        f"TLS with {where} failed: {reason}",
        "Check that this port speaks TLS, and whether it wants --cert-file and --key-file.",
    )
