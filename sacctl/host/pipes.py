"""Whether the other end of a pipe has read what we wrote."""

import fcntl
import sys
import termios


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
