"""Tells RabbitMQ from other brokers that speak its protocol. Nothing is known of what those do."""

import logging
from functools import cache
from typing import Any

from sacctl.base.text import printable, shorten


def other_product(about: dict[str, Any]) -> str | None:
    """The broker's name, by its server properties. A RabbitMQ under another name runs on Erlang."""
    product, platform = str(about.get("product")), str(about.get("platform"))
    if "RabbitMQ" in product or "Erlang" in platform:
        return None
    _warn_once(name := shorten(f"{product} {about.get('version')}"))
    return name


@cache
def _warn_once(name: str) -> None:
    logging.getLogger("sacctl").warning(
        "warning: this broker is %s, not RabbitMQ. sacctl does not know how its queues behave, "
        "and refuses what depends on that.",
        printable(name),
    )
