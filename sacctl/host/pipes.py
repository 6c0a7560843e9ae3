"""What has become of the other end of a pipe."""

import fcntl
import select
import sys
import termios


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def reader_is_gone(descriptor: int) -> bool:
    errors = select.poll()
    errors.register(descriptor, 0)
    return bool(errors.poll(0))
