"""A clear error for the features that need Linux."""

from sys import platform

from sacctl.base.errors import BadUsage


def require_linux(what: str) -> None:
    if platform != "linux":
        raise BadUsage(
            f"{what} needs Linux",
            "Run it on Linux, or in a container. What only talks to the broker works here.",
        )
