"""Names for shell completion, which must never print an error or keep the shell waiting."""

import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import typer

from sacctl.base.errors import SacctlError
from sacctl.base.text import printable
from sacctl.host.config import read_profiles, usual_config

PATIENCE = 0.5


def profiles(ctx: typer.Context, incomplete: str) -> list[str]:
    config = ctx.params.get("config")
    return offer(lambda: read_profiles(Path(config).expanduser() if config else usual_config()))


def offer(find: Callable[[], Iterable[str]]) -> list[str]:
    found: list[str] = []

    def look() -> None:
        with suppress(SacctlError):
            found.extend(sorted(find()))

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    # zsh's completion script evaluates these names, and bash's inserts them unquoted.
    safe = [
        name for name in found if printable(name) == name and not re.search(r"""['"\\$`]""", name)
    ]
    if os.environ.get("_SACCTL_COMPLETE") == "complete_bash":
        return [re.sub(r"([^\w./@+=,%:-])", r"\\\1", name) for name in safe]
    return safe
