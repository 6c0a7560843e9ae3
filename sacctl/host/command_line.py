"""Keeps secrets out of what `ps` shows of this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SELF = "/proc/self"
_ARG_END = 49
"""The field of /proc/PID/stat that has the address at which the arguments end."""


def blank_secrets(args: list[str]) -> None:
    """Overwrite the secrets among this process's last arguments, where the system allows it."""
    words = list(map(os.fsencode, args))
    before, after = (b"\0".join([*each, b""]) for each in (words, _blanked(words)))
    if before == after:
        return
    with suppress(OSError, IndexError, ImportError):
        import ctypes

        after_name = Path(_SELF, "stat").read_bytes().rpartition(b")")[2].split()
        end = int(after_name[_ARG_END - 3])  # Some container sandboxes give 0.
        if end and Path(_SELF, "cmdline").read_bytes().endswith(before):
            ctypes.memmove(end - len(after), after, len(after))


def _blanked(words: list[bytes]) -> Iterator[bytes]:
    """Yield the words with secrets starred out. Those after `--` belong to another program."""
    ours = words.index(b"--") if b"--" in words else len(words)
    for previous, word in zip([b"", *words], words[:ours], strict=False):
        option, equals, value = word.partition(b"=")
        if _is_secret(previous, word):
            yield b"*" * len(word)
        elif _is_secret(option, value):
            yield option + equals + b"*" * len(value)
        else:
            yield word
    yield from words[ours:]


def _is_secret(option: bytes, value: bytes) -> bool:
    """A URL with a login is all secret, since in a malformed one any part may be the password."""
    has_login = option in (b"--url", b"--api") and b"@" in value
    return has_login or option in (b"--post", b"--post-header")
