"""What a message's body says, once it is unpacked."""

import json
import zlib
from contextlib import suppress
from typing import Any

import msgspec

LARGEST_UNPACKED = 16 * 1024 * 1024
_MOST_PARTS = 256
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Unreadable(ValueError):
    """The error's text completes the sentence "the body ..."."""


def unpacked(body: bytes, content_encoding: str | None) -> bytes:
    """Not every publisher declares gzip in `content_encoding`, so the first bytes decide."""
    is_deflated = content_encoding is not None and "deflate" in content_encoding.lower()
    if not (is_deflated or body.startswith(b"\x1f\x8b")):
        return body
    # Publishers differ in whether "deflate" has zlib's header, and gzip may have several parts.
    for window in _GZIP_OR_ZLIB, -zlib.MAX_WBITS:
        plain, rest = b"", body
        with suppress(zlib.error):
            for _ in range(_MOST_PARTS):
                unpacker = zlib.decompressobj(window)
                plain += unpacker.decompress(rest, LARGEST_UNPACKED + 1 - len(plain))
                if len(plain) > LARGEST_UNPACKED:
                    raise Unreadable(f"unpacks to more than {LARGEST_UNPACKED >> 20} MB")
                if not unpacker.eof:
                    break
                if not (rest := unpacker.unused_data.lstrip(b"\0")):
                    return plain
    raise Unreadable("is compressed, and cannot be unpacked")


def document_in(body: bytes | str, content_encoding: str | None) -> Any:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(body)
    plain = unpacked(body if isinstance(body, bytes) else body.encode(), content_encoding)
    try:  # `json` is slower than msgspec, but takes a byte-order mark, UTF-16 and NaN.
        return json.loads(plain)
    except (ValueError, RecursionError):
        coding = f" (its content_encoding is {content_encoding})" if content_encoding else ""
        raise Unreadable(f"is not JSON{coding}") from None
