"""A message's field by its name, as `--key` and `--seq` read it."""

import json
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from sacctl.rabbit.bodies import Unreadable, document_in, is_index

_UNREAD = object()


class Message(Protocol):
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
        if not is_index(index) or int(index) >= len(document):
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


def look_up(message: Message, name: str) -> Any:
    return next(_values(message, (name,)))


def key_of(message: Message, *names: str) -> str | None:
    """The message's key, made of the named fields. None if any of them is missing."""
    parts = [_as_text(value) for value in _values(message, names)]
    if len(parts) == 1:
        return parts[0]
    return None if None in parts else _compact(parts)


def why_no_key(message: Message, *names: str) -> str:
    """Why the message has no key, as the end of the sentence "the message ..."."""
    try:
        document, cause = _document(message, names), ""
    except Unreadable as problem:
        document, cause = None, f" among its headers, and its body {problem}"
    values = zip(names, _values(message, names, document), strict=True)
    name = next((name for name, value in values if _as_text(value) is None), names[0])
    return f"has no '{name}'{cause}"


def _values(message: Message, names: tuple[str, ...], document: Any = _UNREAD) -> Iterator[Any]:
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


def _document(message: Message, names: tuple[str, ...]) -> Any:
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
    return text.encode(errors="backslashreplace").decode()  # JSON can hold half of a character.


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
