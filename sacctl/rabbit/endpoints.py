"""The broker's addresses and our login, resolved from flags, variables and a profile."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from sacctl.base.errors import BadUsage

_ENCODING_ADVICE = (
    "Percent-encode any of : / ? # [ ] @ , % in a password or vhost, or set SACCTL_PASSWORD."
)
_HOST_LIST = re.compile(r"(\w+://(?:[^/?#]*@)?)([^/?#@]*[,;][^/?#@]*)([/?][^@]*)?")
_SETTINGS = {
    "cacertfile": "ca_file",
    "certfile": "cert_file",
    "keyfile": "key_file",
    "server_name_indication": "tls_server_name",
}
_OTHER_CLIENTS_TUNING = {
    *("connection_timeout", "channel_max", "frame_max", "locale", "blocked_connection_timeout"),
    *("connection_attempts", "retry_delay", "socket_timeout", "stack_timeout"),
}
TLS_SETTINGS = tuple(_SETTINGS.values())
DEFAULT_URL = "amqp://guest:guest@localhost:5672/%2F"
API_PORT_OFFSET = 10000

Secret = str | Callable[[], str]
"""A password or token, or a function that returns its current value."""


def _split_urls(
    values: tuple[str, ...], option: str, schemes: tuple[str, str]
) -> list[SplitResult]:
    # No error here quotes the URL: in a malformed one, any part may be the password.
    expected = f"Write it like {schemes[0]}://user:password@host:port/"
    listed = (part for value in values for part in re.split(r"[,;]\s*(?=\w+://)", value))
    urls = []
    for text in (each for part in listed for each in _one_for_each_host(part.strip())):
        try:
            url = urlsplit(text)
            usable = url.hostname and url.hostname.encode("idna") and url.port != 0
        except ValueError:
            usable = False
        # The management UI keeps its page after the #. With an @ there, the # is in a password.
        is_page = usable and url.scheme.startswith("http") and url.fragment.startswith("/")
        if not usable or (url.fragment and not is_page) or "@" in "".join(url[2:]):
            raise BadUsage(f"{option} is not a valid URL", expected, _ENCODING_ADVICE)
        if url.scheme not in schemes:
            raise BadUsage(f"{option} must start with {schemes[0]}:// or {schemes[1]}://", expected)
        urls.append(url)
    return urls


def _one_for_each_host(text: str) -> list[str]:
    found = _HOST_LIST.fullmatch(text)
    if not found:
        return [text]
    return [found[1] + host.strip() + (found[3] or "") for host in re.split("[,;]", found[2])]


def _settings_in(urls: list[SplitResult]) -> dict[str, Any]:
    """The settings in the URLs' queries, under the names that a profile uses."""
    settings: dict[str, Any] = {}
    pairs = [pair for url in urls for pair in parse_qsl(url.query)]
    for key, value in pairs:
        if key in ("heartbeat", *_SETTINGS) and value != dict(pairs)[key]:
            cause = f"--url has {key} twice, with different values"
            raise BadUsage(cause, "Give it once: it applies to every node.")
        match key, value.lower():
            case "heartbeat", _ if re.fullmatch(r"[0-9]{1,4}", value):
                settings["heartbeat"] = int(value)
            case "heartbeat", _:
                raise BadUsage(
                    "the heartbeat in --url is not a number", "Write it like ?heartbeat=10"
                )
            case ("verify", "verify_none") | ("server_name_indication", "disable"):
                raise BadUsage(
                    f"--url has {key}={value}, but sacctl always verifies the broker",
                    "Remove it, and give --ca-file or --tls-server-name where they are needed.",
                )
            case "auth_mechanism", "external":
                settings["external"] = True
            case ("verify", "verify_peer") | ("auth_mechanism", "plain" | "amqplain"):
                pass
            case _ if key in _SETTINGS:
                settings[_SETTINGS[key]] = value
            case _ if key not in _OTHER_CLIENTS_TUNING:
                raise BadUsage(
                    f"--url has a query parameter '{key}' that sacctl cannot follow",
                    f"Remove it. These work: heartbeat, {', '.join(_SETTINGS)}.",
                )
    return settings


@dataclass(frozen=True)
class Choices:
    """What one source of settings says. None leaves the choice to the next source."""

    url: tuple[str, ...] | None = field(default=None, repr=False)
    api: tuple[str, ...] | None = field(default=None, repr=False)
    vhost: str | None = None
    username: str | None = None
    password: Secret | None = field(default=None, repr=False)
    token: Secret | None = field(default=None, repr=False)
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    tls_server_name: str | None = None
    external: bool | None = None
    api_timeout: float | None = None
    heartbeat: int | None = None
    ignore: tuple[str, ...] | None = None

    def over(self, other: "Choices") -> "Choices":
        stated = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) is not None}
        return replace(other, **stated)


@dataclass(frozen=True)
class Login:
    username: str
    secret: Secret = field(repr=False)
    is_token: bool = False

    def __str__(self) -> str:
        return "the token" if self.is_token else f"user '{self.username}'"

    def password(self) -> str:
        return self.secret if isinstance(self.secret, str) else self.secret()

    @property
    def advice(self) -> str:
        """What to tell the user when the broker refuses this login."""
        if self.is_token:
            return "Check its expiry, audience and scopes, and that the broker has OAuth 2 on."
        return "Check the user name and password. 'guest' may log in from localhost only."


@dataclass(frozen=True)
class Node:
    """One AMQP listener or management API."""

    host: str
    port: int
    tls: bool
    login: Login | None
    """None means the EXTERNAL login on AMQP, and that we have no credentials on the API."""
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
        """The API's URL, password included: for a child process, never for output."""
        return self.api_url.replace("://", f"://{self._who}", 1)

    @property
    def _who(self) -> str:
        login = self.login
        return f"{quote(login.username, '')}:{quote(login.password(), '')}@" if login else ""


@dataclass(frozen=True)
class Broker:
    nodes: tuple[Node, ...]
    apis: tuple[Node, ...]
    vhost: str
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    tls_server_name: str | None = None
    heartbeat: int | None = None
    api_timeout: float | None = None
    ignore: tuple[str, ...] = ()
    """The findings that the profile accepts on this broker."""


def join_address(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(given: Choices, profile: Choices) -> Broker:
    """Combine flags and variables with a profile, which only fills what they leave open."""
    urls = _split_urls(given.url or profile.url or (DEFAULT_URL,), "--url", ("amqp", "amqps"))
    query = Choices(**_settings_in(urls))
    given_urls = urls if given.url else []
    if any(url.password is not None for url in given_urls):
        profile = replace(profile, username=None, password=None, token=None)
    if any(url.username for url in given_urls):
        profile = replace(profile, username=None)
    if any(url.path[1:] for url in given_urls):
        profile = replace(profile, vhost=None)
    if given.password or given.token:
        profile = replace(profile, password=None, token=None)
    chosen = given.over(query.over(profile) if given.url else profile.over(query))

    if len({url.scheme for url in urls}) > 1:
        raise BadUsage("--url mixes amqp and amqps", "Use one scheme for every node.")
    secure = urls[0].scheme == "amqps"
    _check_credentials(chosen, secure)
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
    tls = chosen.ca_file, chosen.cert_file, chosen.key_file, _server_name(chosen)
    return Broker(
        nodes, apis, vhost, *tls, chosen.heartbeat, chosen.api_timeout, chosen.ignore or ()
    )


def _check_credentials(chosen: Choices, secure: bool) -> None:
    if chosen.password and chosen.token:
        raise BadUsage("both a password and a token are given", "Give one of them.")
    token = chosen.token() if callable(chosen.token) else chosen.token
    if token and not re.fullmatch(r"[!-~]+", token):
        raise BadUsage("the token has a space, a line break or the like", "Give the token alone.")
    if chosen.key_file and not chosen.cert_file:
        raise BadUsage("--key-file needs --cert-file", "Give the certificate for that key.")
    if chosen.external and not (secure and chosen.cert_file):
        raise BadUsage(
            "--external logs in with a client certificate", "Give an amqps URL and --cert-file."
        )


def _server_name(chosen: Choices) -> str | None:
    try:
        return (chosen.tls_server_name or "").encode("idna").decode() or None
    except UnicodeError:
        cause = "--tls-server-name is not a host name"
        raise BadUsage(cause, "Give a name that the broker's certificate has.") from None


def _login(url: SplitResult, chosen: Choices) -> Login | None:
    if chosen.token:
        return Login("", chosen.token, is_token=True)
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
    path = url.path.removesuffix("/index.html").rstrip("/").removesuffix("/api") + "/api"
    return Node(url.hostname or "", url.port or (443 if secure else 80), secure, login, path)


def _vhost(urls: list[SplitResult]) -> str:
    named = {unquote(url.path[1:]) for url in urls} - {""}
    if len(named) > 1:
        raise BadUsage("the nodes in --url name different vhosts", "Choose one with --vhost.")
    return named.pop() if named else "/"
