"""What needs Linux says so."""

import os
import sys

from sacctl.core.errors import BadUsage


def require_linux(what: str, for_children: bool = True) -> None:
    if not sys.platform.startswith("linux") or (for_children and not hasattr(os, "memfd_create")):
        raise BadUsage(
            f"{what} needs Linux",
            "Run it on Linux, or in a container. What only talks to the broker works here.",
        )
