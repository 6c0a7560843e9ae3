"""Escaping text for terminals, shells and JSON, and small helpers for wording messages."""

import re
import shlex
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

import msgspec

Say = Callable[[str], None]
"""Takes one line of progress, for stderr."""
Confirm = Callable[[str], Awaitable[None]]
"""Asks a question, and raises unless the user agrees."""

# Characters that a terminal acts on, or that change the direction of what follows.
_ACTIVE = "\u061c\u200e\u200f" + "".join(
    map(chr, [*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)])
)
_UNSAFE_IN_JSON = re.compile(f"[{_ACTIVE}]")
_UNSAFE = re.compile(f"[\x00-\x1f{_ACTIVE}\ud800-\udfff]")
_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode
"""The hook writes a subclass of `str`, such as a finding's fix, as plain text."""


@dataclass(frozen=True)
class Dialogue:
    """How a command talks to the user."""

    say: Say
    confirm: Confirm | None
    """None with --yes."""

    async def ask_to_go_on(self) -> None:
        if self.confirm:
            await self.confirm("Go on?")


class WarningText(str):
    """A line that `--events` logs as a warning, and not as a note."""


def warning(text: str) -> WarningText:
    return WarningText(f"warning: {text}")


def printable(text: str) -> str:
    """Spell out every character that a terminal would not simply show."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shell_line(*words: str) -> str:
    """One printable line from which a shell reads exactly these words."""
    return _UNSAFE.sub(_spelt_for_shell, shlex.join(words))


def _spelt_for_shell(found: re.Match[str]) -> str:
    """Splice $'...' into a single-quoted word. A shell without it misreads, but runs nothing."""
    spelt = "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogatepass"))
    return f"'$'{spelt}''"


def json_line(value: object) -> bytes:
    """One line of JSON that is also safe to `cat`."""
    line = _encode(value) + b"\n"
    if line.isascii():
        return line
    text = line.decode()
    if not _UNSAFE_IN_JSON.search(text):
        return line
    # Replace each distinct character in one pass. A callback per match takes seconds on a big body.
    for char in [char for char in _ACTIVE if char in text]:
        text = text.replace(char, f"\\u{ord(char):04x}")
    return text.encode()


def shorten(text: str, length: int = 200) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def suggestion(typed: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next((f"Did you mean '{name}'?" for name in get_close_matches(typed, known, 1)), None)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed_briefly(names: list[str], most: int = 3) -> str:
    """Five names read "a, b and 3 more"."""
    *first, last = (
        names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    )
    return f"{', '.join(first)} and {last}" if first else last


def as_ranges(positions: list[int]) -> str:
    """[1, 2, 3, 7] reads "1-3, 7"."""
    spans: list[list[int]] = []
    for position in positions:
        if spans and spans[-1][1] == position - 1:
            spans[-1][1] = position
        else:
            spans.append([position, position])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
