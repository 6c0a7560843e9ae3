"""Files in memory, since the file system may be read-only."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(content: bytes = b"") -> int:
    """Create a file with this content, and return its descriptor, positioned at the start."""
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
