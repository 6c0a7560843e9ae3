"""What `--bind EXCHANGE[:KEY]` can mean, given that an exchange's name may hold colons."""

import re

from sacctl.base.errors import BadUsage, Missing
from sacctl.base.text import shell_line

Binding = tuple[str, str]
"""An exchange and a routing key."""
_SEPARATOR = re.compile(r"(?<!\\):")


def readings(text: str) -> list[Binding]:
    """The ways to read `text`: split at any unescaped colon, or all of it as the exchange."""
    found = []
    for end in [*(colon.start() for colon in _SEPARATOR.finditer(text)), len(text)]:
        exchange, key = text[:end].replace("\\:", ":"), text[end + 1 :]
        if exchange and max(len(exchange.encode()), len(key.encode())) <= 255:
            found.append((exchange, key.removeprefix("\\")))
        if key.startswith("\\") or "\\:" in text[:end]:
            break  # The user has said where the name ends.
    if not found:
        raise BadUsage(f"--bind '{text}' is not EXCHANGE[:KEY]", "Write it like shop:order.*")
    return found


def only_reading(text: str, exchanges: set[str]) -> Binding:
    possible = [binding for binding in readings(text) if binding[0] in exchanges]
    if not possible:
        names = " or ".join(f"'{exchange}'" for exchange, _ in readings(text))
        cause = f"there is no exchange {names} to bind to"
        raise Missing(cause, "Declare the exchange first, or check --bind.")
    if len(possible) > 1:
        raise BadUsage(
            f"--bind '{text}' fits {len(possible)} exchanges, and nothing was changed",
            *(f"For '{each[0]}', write: --bind {shell_line(_spelt(*each))}" for each in possible),
        )
    return possible[0]


def _spelt(exchange: str, key: str) -> str:
    escaped = exchange.replace(":", "\\:")
    if ":" in exchange:
        return f"{escaped}:{key}" if key else escaped
    return f"{exchange}:\\{key}"
