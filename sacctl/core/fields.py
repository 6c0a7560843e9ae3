"""A message's field by its name, as `--key` and `--seq` read it."""

from base64 import b64decode
from contextlib import suppress
from typing import Any, Protocol

import msgspec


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
    """A field of a JSON object, by its own name or by a dotted path. None if it is absent."""
    if isinstance(document, dict) and name in document:
        return document[name]
    for part in name.split("."):
        document = document.get(part) if isinstance(document, dict) else None
    return document


def look_up(message: Message, name: str) -> Any:
    """A header, else a field of the JSON body, else the routing key or an AMQP property."""
    if (value := field_of(message.headers, name)) is not None:
        return value
    try:
        value = field_of(msgspec.json.decode(message.body or ""), name)
    except (ValueError, RecursionError):
        value = None
    if value is not None:
        return value
    is_routing_key = name in ("routing_key", "routing-key")  # The latter is how `declare` has it.
    return message.routing_key if is_routing_key else message.properties.get(name)


def key_of(message: Message, name: str) -> str | None:
    """Publishers differ in how they write one value: 7, 7.0 and "7" are one key."""
    value = look_up(message, name)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict) and value.keys() == {"base64"}:  # A header sent as bytes.
        with suppress(ValueError, TypeError):
            return b64decode(value["base64"], validate=True).decode()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        return msgspec.json.encode(value, order="sorted").decode()
    except RecursionError:
        return None
