"""Waiting for a condition, and what the conditions often look at."""

import time

import psutil


def eventually(condition, timeout=60):
    """The first true value of `condition`."""
    began = time.monotonic()
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now - began < timeout, f"not true within {timeout} s"
        # A condition that runs a command would take a whole core, so a long wait asks less often.
        time.sleep(0.02 + min(3 * (now - asked), (now - began) / 3, 2))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def lines_of(path):
    """Only whole lines, as the file may still be growing."""
    return path.read_text().split("\n")[:-1] if path.exists() else []
