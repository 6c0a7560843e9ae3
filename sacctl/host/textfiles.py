"""Reading users' line-based files, however their editor saved them."""

from collections.abc import Iterator
from functools import partial

from sacctl.core.errors import BadUsage

LONGEST_LINE = 2**30
_OTHER_BYTE_ORDER_MARKS = "\udcff\udcfe", "\udcfe\udcff"


def read_lines(path: str) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers and without their endings. "-" is stdin."""
    try:
        with open(
            0 if path == "-" else path, encoding="utf-8-sig", errors="surrogateescape"
        ) as file:
            for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise BadUsage(f"{path}:{number} is longer than 1 GiB", "Check the file.")
                if number == 1 and (line.startswith(_OTHER_BYTE_ORDER_MARKS) or "\0" in line[:2]):
                    raise BadUsage(f"{path} is UTF-16 or binary", "Save it as UTF-8 text.")
                if not line.isspace():
                    yield number, line.removesuffix("\n").encode(errors="surrogateescape")
    except OSError as error:
        raise BadUsage(f"cannot read {path}: {error.strerror}", "Check the path.") from None
