"""A broker as production sets one up: TLS, client certificates, a path prefix and IPv6."""

import json

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.integration.harness import Sandbox, free_port, run

# The broker of `site` starts once, so these tests stay in one process.
pytestmark = pytest.mark.xdist_group("test_tls")


def lax_authority():
    """Its basic constraints are not marked critical, which Python 3.13 refuses by default."""
    strict = trustme.CA()
    key = serialization.load_pem_private_key(strict.private_key_pem.bytes(), None)
    old = x509.load_pem_x509_certificate(strict.cert_pem.bytes())
    validity = old.not_valid_before_utc, old.not_valid_after_utc
    new = x509.CertificateBuilder(old.issuer, old.subject, key.public_key(), 1, *validity)
    for extension in old.extensions:
        new = new.add_extension(extension.value, critical=False)
    certificate = new.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return trustme.CA.from_pem(certificate, strict.private_key_pem.bytes())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    authority = lax_authority()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    for name, certificate in [
        ("server", authority.issue_cert("localhost", "::1")),
        ("client", authority.issue_cert("client.example", common_name="guest")),
    ]:
        certificate.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        certificate.private_key_pem.write_to_path(folder / f"{name}.key")
    amqp, api, ipv6 = free_port(), free_port(), free_port()
    lines = [
        f"listeners.ssl.default = 127.0.0.1:{amqp}",
        f"listeners.ssl.six = ::1:{ipv6}",
        "management.ssl.ip = 127.0.0.1",
        f"management.ssl.port = {api}",
        "management.path_prefix = /rabbit",
        "auth_mechanisms.1 = PLAIN",
        "auth_mechanisms.2 = EXTERNAL",
        "ssl_cert_login_from = common_name",
    ]
    for section in "ssl_options", "management.ssl":
        lines += [
            f"{section}.cacertfile = {folder}/ca.pem",
            f"{section}.certfile = {folder}/server.pem",
            f"{section}.keyfile = {folder}/server.key",
            f"{section}.verify = verify_peer",
            f"{section}.fail_if_no_peer_cert = true",
        ]
    sandbox = Sandbox(config="\n".join(lines))
    sandbox.run = lambda *args, env=None, **options: run(
        *args, env=sandbox.env | secure | (env or {}), cwd=folder, **options
    )
    secure = {
        "SACCTL_URL": f"amqps://guest:guest@localhost:{amqp}",
        "SACCTL_API": f"https://localhost:{api}/rabbit",
        "SACCTL_CA_FILE": "ca.pem",
        "SACCTL_CERT_FILE": "client.pem",
        "SACCTL_KEY_FILE": "client.key",
        "REQUESTS_CA_BUNDLE": "other-ca.pem",
    }
    sandbox.amqp, sandbox.https, sandbox.ipv6 = amqp, api, ipv6
    sandbox.run("enable", "rabbitmq_auth_mechanism_ssl", program="rabbitmq-plugins")
    sandbox.run("declare", "q")
    yield sandbox
    sandbox.close()


def test_messages_and_status_over_tls(site):
    site.run("publish", "q", "--count", 500, "--size", 3000)
    assert (
        len(site.run("consume", "q", "--count", 500, "--prefetch", 50).stdout.splitlines()) == 500
    )
    (status,) = json.loads(site.run("status", "q", "--json").stdout)["queues"]
    assert (status["ready"], status["evidence"]) == (0, ["live count"])


def test_a_drill_cuts_a_tls_connection(site):
    assert "OK  " in site.run("drill", "--fault", "cut", "--rounds", 1).stdout


def test_external_login_and_ipv6(site):
    for url in f"amqps://localhost:{site.amqp}", f"amqps://[::1]:{site.ipv6}":
        env = {"SACCTL_URL": url, "SACCTL_PASSWORD": "not used"}
        assert "Already there" in site.run("declare", "q", "--external", env=env).stdout


@pytest.mark.parametrize("verb", ["publish", "status"])
def test_nothing_unverified_is_trusted(site, verb):
    for ca in "", "other-ca.pem":
        assert "not trusted" in site.run(verb, "q", env={"SACCTL_CA_FILE": ca}, code=3).stderr
    anonymous = {"SACCTL_CERT_FILE": "", "SACCTL_KEY_FILE": ""}
    assert "--cert-file" in site.run(verb, "q", env=anonymous, code=3).stderr
    assert "CA file" in site.run(verb, "q", "--ca-file", "absent", code=2).stderr
    assert "matching PEM pair" in site.run(verb, "q", "--key-file", "server.key", code=2).stderr


def test_the_name_is_checked_and_plain_http_gets_no_password(site):
    by_address = f"amqps://guest:guest@127.0.0.1:{site.amqp}"
    assert "not trusted" in site.run("publish", "q", "--url", by_address, code=3).stderr
    assert "plain HTTP" in site.run("status", "q", "--api", site.apis[0], code=2).stderr


@pytest.mark.parametrize("verb", [["declare", "q"], ["status"]])
def test_a_given_server_name_is_verified_in_place_of_the_address(site, verb):
    tunnel = {
        "SACCTL_URL": f"amqps://guest:guest@127.0.0.1:{site.amqp}",
        "SACCTL_API": f"https://127.0.0.1:{site.https}/rabbit",
    }
    assert "--tls-server-name" in site.run(*verb, env=tunnel, code=3).stderr
    site.run(*verb, "--tls-server-name", "localhost", env=tunnel)
    assert "not trusted" in site.run(*verb, "--tls-server-name", "other.example", code=3).stderr


def test_the_tls_parameters_of_other_clients_urls(site):
    query = "cacertfile=ca.pem&certfile=client.pem&keyfile=client.key&verify=verify_peer"
    query += "&server_name_indication=localhost&connection_timeout=5000&channel_max=100"
    unset = dict.fromkeys(["SACCTL_CA_FILE", "SACCTL_CERT_FILE", "SACCTL_KEY_FILE"], "")
    site.run(
        "declare", "q", "--url", f"amqps://guest:guest@127.0.0.1:{site.amqp}?{query}", env=unset
    )
