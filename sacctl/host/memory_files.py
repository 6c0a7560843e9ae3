"""Files that need no file system, which may be read-only."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(content: bytes = b"") -> int:
    """Its descriptor, at the start of the content."""
    # Not os.memfd_create, which conda's Python lacks.
    descriptor: int = _libc.memfd_create(b"sacctl", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
            file.seek(0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
