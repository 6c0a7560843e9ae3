"""Keeps secrets out of what `ps` shows of this process."""

import ctypes
from pathlib import Path

_ARG_START = 48
"""The field of /proc/PID/stat that has the address of the arguments."""


def blank_values(*options: str) -> None:
    """Overwrite these options' values in place, leaving the environment after argv intact."""
    words = Path("/proc/self/cmdline").read_bytes().split(b"\0")
    after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    address = int(after_name[_ARG_START - 3])
    if not address:  # Some container sandboxes hide the address.
        return
    names, before = [option.encode() for option in options], b""
    for word in words:
        name = word.partition(b"=")[0]
        shown = 0 if before in names else len(name) + 1 if name in names else len(word)
        if shown < len(word):
            ctypes.memset(address + shown, ord("*"), len(word) - shown)
        address, before = address + len(word) + 1, word
