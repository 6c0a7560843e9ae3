"""Reading users' line-based files, however their editor saved them."""

import codecs
import gzip
import json
import os
import stat
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Literal

from sacctl.base.errors import BadUsage
from sacctl.base.text import shell_line

LONGEST_LINE = 2**30


def each_once(paths: list[str]) -> list[str]:
    """Drop repeated paths, as a log that is named twice would look like a second consumer's."""
    return list({os.path.realpath(path): path for path in paths}.values())


def stdin_may_bring_input() -> bool:
    """True unless stdin is a device. Even an empty pipe counts, as its writer may be slow."""
    return not stat.S_ISCHR(os.fstat(0).st_mode)


def read_lines(
    path: str, after_hole: bool = False, longest: int = LONGEST_LINE
) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers and without their endings. "-" is stdin.

    `after_hole` is for logs: it skips the NULs that start a file which was truncated under its
    writer. Any other file's lines have to stand alone, so JSON that spans them is refused.
    """
    lines = _numbered_lines(path, after_hole, longest)
    return lines if after_hole else _unless_json_spans(lines, path)


def _unless_json_spans(
    lines: Iterator[tuple[int, bytes]], path: str
) -> Iterator[tuple[int, bytes]]:
    """Refuse JSON that spans lines. Read ahead only if the first line is unfinished JSON."""
    head = list(islice(lines, 1))
    first = head[0][1].lstrip() if head else b""
    if first.startswith((b"[", b"{")) and _as_json(first) == "unfinished":
        head += islice(lines, 1)
        if head[1:] and _as_json(first + b"\n" + head[1][1]):
            raise _spanning_json(path, is_array=first.startswith(b"["))
    yield from chain(head, lines)


def _as_json(data: bytes) -> Literal["whole", "unfinished"] | None:
    text = data.decode(errors="replace")
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return "unfinished" if error.pos >= len(text) else None
    except (ValueError, RecursionError):
        return None
    return "whole"


def _spanning_json(path: str, is_array: bool) -> BadUsage:
    what, program = ("element", ".[]") if is_array else ("document", ".")
    split = shell_line("jq", "-c", program)
    if path.endswith(".gz"):
        split = f"gzip -dc < {shell_line(path)} | {split}"
    elif path != "-":
        split += f" < {shell_line(path)}"
    return BadUsage(
        f"{'stdin' if path == '-' else path} is JSON that spans several lines, "
        "so each line would be only a fragment",
        f"This puts each {what} on a line: {split}",
        "Pipe its output to this command, with: --lines -",
    )


def _numbered_lines(path: str, after_hole: bool, longest: int) -> Iterator[tuple[int, bytes]]:
    try:
        with (
            gzip.open(path)
            if path.endswith(".gz")
            else open(0 if path == "-" else path, "rb") as file
        ):
            first = file.readline(longest).removeprefix(codecs.BOM_UTF8)
            if after_hole and first.startswith(bytes(4)):
                while first and not first.strip(b"\0"):
                    first = file.readline(longest)
                first = first.lstrip(b"\0")
                if not first.endswith(b"\n"):
                    first += file.readline(longest)
            if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or 0 in first[:2]:
                raise BadUsage(f"{path} is UTF-16 or binary", "Save it as UTF-8 text.")
            if len(first) > longest - 4:
                raise _too_long(path, 1, longest)
            # A lone CR ends a line only in a file that has no other line ending.
            head = [first] if first.endswith(b"\n") else first.split(b"\r")
            rest = iter(partial(file.readline, longest), b"")
            for number, line in enumerate(chain(head, rest), 1):
                if len(line) > longest - 4:
                    raise _too_long(path, number, longest)
                if line and not line.isspace():
                    yield number, line.removesuffix(b"\n").removesuffix(b"\r")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BadUsage(f"cannot unpack {path}: {error}", "Check it with gzip --test.") from None
    except OSError as error:
        raise BadUsage(f"cannot read {path}: {error.strerror}", "Check the path.") from None


def _too_long(path: str, number: int, longest: int) -> BadUsage:
    return BadUsage(
        f"{path}:{number} is longer than {longest >> 20:,} MiB",
        "If it is a JSON array, put each element on a line with `jq -c '.[]'`.",
    )
