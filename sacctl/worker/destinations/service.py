"""The HTTP service of `--post`, as the options describe it.

No error here quotes the URL or a header's value, as any part of them may be a secret.
"""

import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import punctuation
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from sacctl.base.errors import BadUsage

Headers = list[tuple[bytes, bytes]]

_PORTS = {"http": 80, "https": 443}
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\x00-\x08\x0a-\x1f\x7f]*)", re.ASCII)
_RESERVED = re.compile(
    "host|content-length|transfer-encoding|connection|proxy-connection|keep-alive|upgrade|expect"
    "|te|trailer|idempotency-key|sacctl-.*"
)


@dataclass(frozen=True)
class Service:
    host: str
    port: int
    is_tls: bool
    name: str
    """The scheme, host and port: the only parts of the URL that may be shown."""
    target: bytes = field(repr=False)
    headers: Headers = field(repr=False)
    """The headers sent with every request. They replace a message's own of the same name."""


def service_at(url: str, header_lines: Sequence[str] = ()) -> Service:
    parts, host = _split(url)
    port = parts.port or _PORTS[parts.scheme]
    bracketed = f"[{host}]" if ":" in host else host
    authority = f"{bracketed}:{port}" if parts.port else bracketed
    headers = [(b"Host", authority.encode()), *map(_header, header_lines)]
    names = {name.lower() for name, _ in headers}
    if parts.username or parts.password:
        if b"authorization" in names:
            cause = "--post has a login, and --post-header has an Authorization too"
            raise BadUsage(cause, "Leave one of them out.")
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers.append((b"Authorization", b"Basic " + b64encode(login)))
    if b"user-agent" not in names:
        headers.append((b"User-Agent", b"sacctl"))
    target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), punctuation)
    name = f"{parts.scheme}://{bracketed}:{port}"
    return Service(host, port, parts.scheme == "https", name, target.encode(), headers)


def _split(url: str) -> tuple[SplitResult, str]:
    """Validate the URL, and return its parts and its host in ASCII."""
    example = "Write it like http://localhost:8080/events"
    if not url.lower().startswith(("http://", "https://")):
        raise BadUsage("--post must start with http:// or https://", example)
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        is_valid = re.fullmatch(r"[\w.:-]+", host) and parts.port != 0
    except ValueError:
        is_valid = False
    # An @ after the host shows a password with a / or ? in it, whose start would pass for the host.
    if not is_valid or re.search(r"[\x00-\x20\x7f#]", url) or "@" in parts.path + parts.query:
        advice = "Percent-encode a space, # or @ in its path, and also / ? [ ] % in a password."
        raise BadUsage("--post is not a valid URL", example, advice)
    return parts, host


def _header(line: str) -> tuple[bytes, bytes]:
    found = _HEADER.fullmatch(line)
    if not found:
        cause = "a --post-header is not one line with a name, a colon and a value"
        raise BadUsage(cause, "Write it like --post-header 'Authorization: Bearer TOKEN'")
    name, value = found[1], found[2].strip(" \t")
    if _RESERVED.fullmatch(name.lower()):
        raise BadUsage(f"--post-header cannot set {name}, which is up to sacctl", "Leave it out.")
    if not value:
        cause = f"the --post-header {name} has no value"
        raise BadUsage(cause, "If the value is in a shell variable, check that it is set.")
    return name.encode(), value.encode()
