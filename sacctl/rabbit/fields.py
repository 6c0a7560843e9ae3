"""Decompressing a message's body, and looking up its fields by name for `--key` and `--seq`."""

import json
import zlib
from base64 import b64decode
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Protocol, TypedDict

import msgspec

# Bodies are read on a worker's event loop. These keep any one of them to a fraction of a second.
LARGEST_PLAIN, LARGEST_PACKED, LARGEST_UNPACKED = 32 << 20, 4 << 20, 16 << 20
LARGEST_BUILT = 1 << 20
"""The most JSON that we turn into objects, which is up to 100 times slower than skipping it."""
_MOST_PARTS, _MOST_ITEMS = 256, 16
_SMALL_BODY, _SNIFF_BYTES = 2048, 65536
GZIP_START = b"\x1f\x8b"
_WINDOWS = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS
"""The first takes gzip's header or zlib's. Publishers differ in whether "deflate" has one."""
_NOT_JSON = msgspec.DecodeError, UnicodeError, RecursionError
_UNREAD = object()


class Unreadable(ValueError):
    """The error's text completes the sentence "the body ..."."""


def _is_packed(body: bytes, content_encoding: str | None) -> bool:
    """Not every publisher declares gzip in `content_encoding`, so the first bytes decide."""
    return body.startswith(GZIP_START) or "deflate" in (content_encoding or "").lower()


def unpacked(body: bytes, content_encoding: str | None) -> bytes:
    if not _is_packed(body, content_encoding):
        return body
    for window in _WINDOWS:
        plain, rest = bytearray(), body
        with suppress(zlib.error):
            for _ in range(_MOST_PARTS):  # A gzip file may have several members.
                unpacker = zlib.decompressobj(window)
                plain += unpacker.decompress(rest, LARGEST_UNPACKED + 1 - len(plain))
                if len(plain) > LARGEST_UNPACKED:
                    raise Unreadable(f"unpacks to more than {LARGEST_UNPACKED >> 20} MB")
                if not unpacker.eof:
                    break
                if not (rest := unpacker.unused_data.lstrip(b"\0")):
                    return bytes(plain)
    raise Unreadable("is compressed, and cannot be unpacked")


def looks_like_json(body: bytes, content_encoding: str | None) -> bool:
    """A long body is judged by its start, as this is asked for every request."""
    start, is_whole = body[:_SNIFF_BYTES], len(body) <= _SNIFF_BYTES
    for window in _WINDOWS if _is_packed(body, content_encoding) else ():
        with suppress(zlib.error):
            unpacker = zlib.decompressobj(window)
            start = unpacker.decompress(start, _SNIFF_BYTES)
            is_whole = unpacker.eof and not unpacker.unused_data
            break
    # Python publishers write NaN. Count it as JSON: a service had better reject than ignore it.
    start = start.removeprefix(BOM_UTF8).replace(b"NaN", b"0").replace(b"Infinity", b"0")
    try:
        msgspec.json.decode(start if is_whole else start.rstrip(b"+-.eE"), type=msgspec.Raw)
    except _NOT_JSON as error:
        return not is_whole and "truncated" in str(error) and bool(start.strip())
    return True


def document_in(body: bytes | str, content_encoding: str | None, *names: str) -> Any:
    """Decode the body as JSON. For a large body, the result may have only the named fields."""
    plain = body if isinstance(body, bytes) else body.encode()
    try:
        return _fields_in(plain, names)
    except _NOT_JSON:
        pass
    if _is_packed(plain, content_encoding):
        if len(plain) > LARGEST_PACKED:
            raise Unreadable(f"is compressed, and has more than {LARGEST_PACKED >> 20} MB")
        plain = unpacked(plain, content_encoding)
        with suppress(*_NOT_JSON):
            return _fields_in(plain, names)
    cause = "is not JSON"
    if len(plain) > LARGEST_BUILT:
        cause += f", or has over {LARGEST_BUILT >> 20} MB and is not strict JSON"
    else:
        with suppress(ValueError, RecursionError):
            return json.loads(plain)  # Unlike msgspec, it accepts NaN and lone surrogates.
    coding = f" (its content_encoding is {content_encoding})" if content_encoding else ""
    raise Unreadable(cause + coding)


def _fields_in(plain: bytes, names: tuple[str, ...]) -> Any:
    if len(plain) <= _SMALL_BODY:
        return msgspec.json.decode(plain)
    if len(plain) > LARGEST_PLAIN:
        raise Unreadable(f"has more than {LARGEST_PLAIN >> 20} MB")
    charset = json.detect_encoding(plain)
    text = plain if charset == "utf-8" else plain.decode(charset)
    return _built(_decoder(names).decode(text))


@cache
def _decoder(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(_shape(frozenset(names)))


@cache
def _shape(names: frozenset[str | None]) -> Any:
    """A type with which msgspec decodes only these dotted paths, and skips everything else.

    None is a path that has reached its end. As in `field_of`, any dot may be part of a name.
    """
    rests: dict[str, set[str | None]] = defaultdict(set)
    for name in names:
        if name is None:
            return msgspec.Raw
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            rests[".".join(parts[:end])].add(".".join(parts[end:]) if parts[end:] else None)
    items: dict[int, set[str | None]] = defaultdict(set)
    for part in filter(_is_index, rests):
        items[int(part)] |= rests[part]
    if (length := max(items, default=-1) + 1) > _MOST_ITEMS:
        return msgspec.Raw
    slots = [(f"_{index}", _shape(frozenset(items[index])), None) for index in range(length)]
    fields = {part: _shape(frozenset(rest)) for part, rest in rests.items()}
    msgspec.json.encode(list(fields))  # msgspec matches a non-ASCII name only after encoding it.
    an_array: Any = msgspec.defstruct("Array", slots, array_like=True)
    an_object: Any = TypedDict("Object", fields, total=False)  # type: ignore[misc]
    return an_object | an_array | str | float | bool | None


def _is_index(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 20


def _built(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _built(each) for name, each in value.items()}
    if isinstance(value, msgspec.Struct):
        return [_built(each) for each in msgspec.structs.astuple(value)]
    if not isinstance(value, msgspec.Raw):
        return None
    if len(value) > LARGEST_BUILT:
        raise Unreadable(f"has more than {LARGEST_BUILT >> 20} MB in a field of the key")
    return msgspec.json.decode(value)


class HasFields(Protocol):
    @property
    def headers(self) -> dict[str, Any]: ...
    @property
    def body(self) -> bytes | str | None: ...
    @property
    def routing_key(self) -> str: ...
    @property
    def properties(self) -> dict[str, Any]: ...


def field_of(document: Any, name: str) -> Any:
    """A field of a JSON value by a dotted path, whose parts may have dots too. None if absent."""
    if isinstance(document, list):
        index, dot, rest = name.partition(".")
        if not _is_index(index) or int(index) >= len(document):
            return None
        return field_of(document[int(index)], rest) if dot else document[int(index)]
    if not isinstance(document, dict):
        return None
    if name in document:
        return document[name]
    end = len(name)
    while (end := name.rfind(".", 0, end)) >= 0:
        if (value := field_of(document.get(name[:end]), name[end + 1 :])) is not None:
            return value
    return None


def look_up(message: HasFields, name: str) -> Any:
    return next(_values(message, (name,)))


def key_of(message: HasFields, *names: str) -> str | None:
    """The message's key, made of the named fields. None if any of them is missing."""
    parts = [_as_text(value) for value in _values(message, names)]
    if len(parts) == 1:
        return parts[0]
    return None if None in parts else _compact(parts)


def why_no_key(message: HasFields, *names: str) -> str:
    """Why the message has no key, as the end of the sentence "the message ..."."""
    try:
        document, cause = _document(message, names), ""
    except Unreadable as problem:
        document, cause = None, f" among its headers, and its body {problem}"
    values = zip(names, _values(message, names, document), strict=True)
    name = next((name for name, value in values if _as_text(value) is None), names[0])
    return f"has no '{name}'{cause}"


def _values(message: HasFields, names: tuple[str, ...], document: Any = _UNREAD) -> Iterator[Any]:
    """Look each name up in the headers, then the JSON body, then routing key and properties."""
    for name in names:
        if (value := field_of(message.headers, name)) is None:
            if document is _UNREAD:
                try:
                    document = _document(message, names)
                except Unreadable:
                    document = None
            value = field_of(document, name)
        if value is None:
            is_routing_key = name in ("routing_key", "routing-key")  # As in `declare --key`.
            value = message.routing_key if is_routing_key else message.properties.get(name)
        yield value


def _document(message: HasFields, names: tuple[str, ...]) -> Any:
    encoding = message.properties.get("content_encoding")
    return document_in(message.body or b"", encoding if isinstance(encoding, str) else None, *names)


def _as_text(value: Any) -> str | None:
    """Publishers differ in how they write one value: 7, 7.0 and "7" are one key."""
    if value is None or (isinstance(value, str) and value.isascii()):
        return value
    if isinstance(value, dict) and value.keys() == {"base64"}:  # A header sent as bytes.
        with suppress(ValueError, TypeError):
            return b64decode(value["base64"], validate=True).decode()
    try:
        if type(value) is int or (isinstance(value, float) and value.is_integer()):
            return str(int(value))
        text = value if isinstance(value, str) else _compact(value)
    except (RecursionError, ValueError):
        return None
    return text.encode(errors="backslashreplace").decode()  # JSON can have a lone surrogate.


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
