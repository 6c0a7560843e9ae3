"""Where the broker is and who we are to it, from flags, variables and a profile."""

import re
from dataclasses import dataclass, field, fields, replace
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from sacctl.core.errors import BadUsage

DEFAULT_URL = "amqp://guest:guest@localhost:5672/%2F"
API_PORT_OFFSET = 10000
_ENCODING_ADVICE = (
    "Percent-encode any of : / ? # [ ] @ , % in a password or vhost, or set SACCTL_PASSWORD."
)


@dataclass(frozen=True)
class Choices:
    """What one source of settings says. None leaves the choice to the next source."""

    url: tuple[str, ...] | None = field(default=None, repr=False)
    api: tuple[str, ...] | None = field(default=None, repr=False)
    vhost: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    external: bool | None = None


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Node:
    """One AMQP listener or management API."""

    host: str
    port: int
    tls: bool
    login: Login | None
    """None on AMQP means EXTERNAL. On the API it means that we have nothing to send."""
    path: str = "/api"

    def __str__(self) -> str:
        return join_address(self.host, self.port)

    @property
    def api_url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self}{self.path}"

    def amqp_url(self, vhost: str) -> str:
        """The whole URL, password included: for a child process, never for output."""
        return f"{'amqps' if self.tls else 'amqp'}://{self._who}{self}/{quote(vhost, '')}"

    def api_url_with_login(self) -> str:
        """The same for the API."""
        return self.api_url.replace("://", f"://{self._who}", 1)

    @property
    def _who(self) -> str:
        login = self.login
        return f"{quote(login.username, '')}:{quote(login.password, '')}@" if login else ""


@dataclass(frozen=True)
class Broker:
    nodes: tuple[Node, ...]
    apis: tuple[Node, ...]
    vhost: str
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    heartbeat: int | None = None


def join_address(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(given: Choices, profile: Choices) -> Broker:
    """Combine flags and variables with a profile, which only fills what they leave open."""
    given_urls = _split_urls(given.url or (), "--url", ("amqp", "amqps"))
    if any(url.password is not None for url in given_urls):
        profile = replace(profile, username=None, password=None)
    if any(url.username for url in given_urls):
        profile = replace(profile, username=None)
    if any(url.path[1:] for url in given_urls):
        profile = replace(profile, vhost=None)
    stated = {f.name: v for f in fields(given) if (v := getattr(given, f.name)) is not None}
    chosen = replace(profile, **stated)

    urls = _split_urls(chosen.url or (DEFAULT_URL,), "--url", ("amqp", "amqps"))
    if len({url.scheme for url in urls}) > 1:
        raise BadUsage("--url mixes amqp and amqps", "Use one scheme for every node.")
    secure = urls[0].scheme == "amqps"
    _check_tls(chosen, secure)
    logins = [_login(url if url.username else urls[0], chosen) for url in urls]
    nodes = tuple(
        Node(url.hostname or "", url.port or (5671 if secure else 5672), secure, login)
        for url, login in zip(urls, logins, strict=True)
    )
    apis = tuple(
        _api(url, nodes[0], chosen)
        for url in _split_urls(chosen.api or (), "--api", ("http", "https"))
    ) or tuple(replace(node, port=node.port + API_PORT_OFFSET) for node in nodes)
    if chosen.external:
        nodes = tuple(replace(node, login=None) for node in nodes)
    vhost = chosen.vhost or _vhost(urls)
    if len(vhost.encode(errors="replace")) > 255 or vhost in (".", ".."):
        raise BadUsage("that vhost name cannot be used", "Check --vhost and the URL's path.")
    tls_files = chosen.ca_file, chosen.cert_file, chosen.key_file
    return Broker(nodes, apis, vhost, *tls_files, heartbeat=_heartbeat(urls[0]))


def _split_urls(
    values: tuple[str, ...], option: str, schemes: tuple[str, str]
) -> list[SplitResult]:
    # No error here quotes the URL: in a malformed one, any part may be the password.
    expected = f"Write it like {schemes[0]}://user:password@host:port/"
    urls = []
    for text in (part for value in values for part in re.split(r",\s*(?=\w+://)", value.strip())):
        try:
            url = urlsplit(text.strip())
            usable = url.hostname and url.hostname.encode("idna") and url.port != 0
        except ValueError:
            usable = False
        if not usable or url.fragment or "@" in url.path + url.query:
            raise BadUsage(f"{option} is not a valid URL", expected, _ENCODING_ADVICE)
        if url.scheme not in schemes:
            raise BadUsage(f"{option} must start with {schemes[0]}:// or {schemes[1]}://", expected)
        urls.append(url)
    return urls


def _check_tls(chosen: Choices, secure: bool) -> None:
    if chosen.key_file and not chosen.cert_file:
        raise BadUsage("--key-file needs --cert-file", "Give the certificate for that key.")
    if chosen.external and not (secure and chosen.cert_file):
        raise BadUsage(
            "--external logs in with a client certificate", "Give an amqps URL and --cert-file."
        )


def _login(url: SplitResult, chosen: Choices) -> Login | None:
    username = chosen.username or (unquote(url.username) if url.username else None)
    password = chosen.password
    if password is None and url.password is not None:
        password = unquote(url.password)
    if password is not None:
        return Login(username or "guest", password)
    if chosen.external:
        return None
    if username is None:
        return Login("guest", "guest")
    raise BadUsage(
        f"no password is given for user '{username}'",
        "Put it in the URL, in SACCTL_PASSWORD, or in a file named by --password-file.",
    )


def _api(url: SplitResult, amqp: Node, chosen: Choices) -> Node:
    secure = url.scheme == "https"
    if amqp.tls and not secure and url.password is None:
        raise BadUsage(
            "--url uses TLS, but --api would send its password over plain HTTP",
            "Use an https:// address for --api, or put separate credentials in that address.",
        )
    if url.password is not None:
        login = _login(url, Choices())
    else:
        login = _login(url, replace(chosen, username=None)) if url.username else amqp.login
    path = url.path.rstrip("/").removesuffix("/api") + "/api"
    return Node(url.hostname or "", url.port or (443 if secure else 80), secure, login, path)


def _vhost(urls: list[SplitResult]) -> str:
    named = {unquote(url.path[1:]) for url in urls} - {""}
    if len(named) > 1:
        raise BadUsage("the nodes in --url name different vhosts", "Choose one with --vhost.")
    return named.pop() if named else "/"


def _heartbeat(url: SplitResult) -> int | None:
    query = dict(parse_qsl(url.query))
    heartbeat = query.pop("heartbeat", None)
    if query or (heartbeat and not re.fullmatch(r"[0-9]{1,4}", heartbeat)):
        raise BadUsage(
            "--url takes no query parameter but heartbeat=SECONDS",
            "Remove the others. For TLS, use --ca-file, --cert-file and --key-file.",
        )
    return int(heartbeat) if heartbeat else None
