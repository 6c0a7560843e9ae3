"""Lists of URLs as people write them, and the query parameters that other clients take."""

import re
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlsplit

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


def split_urls(values: tuple[str, ...], option: str, schemes: tuple[str, str]) -> list[SplitResult]:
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


def settings_in(urls: list[SplitResult]) -> dict[str, Any]:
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
