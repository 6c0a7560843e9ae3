"""Reading users' line-based files, however their editor saved them."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain

from sacctl.core.errors import BadUsage

LONGEST_LINE = 2**30


def each_once(paths: list[str]) -> list[str]:
    """Drop repeated paths, as a log that is named twice would look like a second consumer's."""
    return list({os.path.realpath(path): path for path in paths}.values())


def read_lines(
    path: str, after_hole: bool = False, longest: int = LONGEST_LINE
) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers and without their endings. "-" is stdin.

    `after_hole` skips the NULs that start a file which was truncated under its writer.
    """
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
