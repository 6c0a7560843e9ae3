"""Durations as users type and read them, and the pause between retries."""

import random
import re

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_LONGEST = 365 * 24 * 3600


def parse_duration(text: str) -> float:
    found = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)(ms|s|m|h)?", text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 30s, 5m or 2h")
    seconds = float(found[1]) * _UNITS[found[2] or "s"]
    if seconds > _LONGEST:
        raise ValueError(f"{text!r} is longer than a year; give a shorter duration")
    return seconds


def format_duration(seconds: float) -> str:
    if abs(seconds) < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"


def backoff(failures: int, first: float, longest: float) -> float:
    return min(longest, first * 2.0 ** min(failures - 1, 30))


def reconnect_pause(failures: int) -> float:
    """Jittered, so that a fleet does not return to a restarted broker in step."""
    return backoff(failures, 0.1, 3.0) * random.uniform(0.5, 1.0)
