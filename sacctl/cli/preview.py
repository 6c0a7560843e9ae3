"""What `status` shows while it waits for an answer to be confirmed."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sacctl.cli.terminal import console, say
from sacctl.status.logic.observation import Observation

if TYPE_CHECKING:
    from rich.live import Live

    from sacctl.status.survey import OnLook, Survey

GLIMPSE_AFTER = 0.1
"""The delay before a preview. A look that ends sooner is not worth drawing twice."""


def telling() -> "OnLook":
    """Return a callback that prints each reason for waiting once, on stderr."""
    told: set[str] = set()

    def tell(observations: list[Observation]) -> None:
        pending = next(each for each in observations if not each.settled or each.may_flap)
        why = pending.waiting_for or "its consumers to stay connected, as all of them are new"
        if why not in told:
            told.add(why)
            say(f"'{pending.status.title}': waiting for {why}")

    return tell


@contextmanager
def previewing(survey: "Survey", name: str | None) -> Iterator["OnLook"]:
    """Draws the likely answer in place, and takes it away again."""
    if not sys.stdout.isatty():
        yield telling()
        return
    live: Live | None = None
    known: list[Observation] | None = None

    def draw(observations: list[Observation] | None, trusted: bool) -> None:
        from rich.live import Live

        from sacctl.cli.status_view import PENDING, StatusView
        from sacctl.cli.terminal import text

        nonlocal live
        live = live or Live(console=console(), auto_refresh=False, transient=True)
        live.start()
        if not observations:
            return live.update(text(PENDING, "  waiting for the broker"), refresh=True)
        pending = [
            each.status
            for each in observations
            if not (trusted and each.settled and not each.may_flap)
        ]
        likely = [replace(o.likely, findings=o.status.findings * trusted) for o in observations]
        marked = frozenset(each.key for each in pending)
        return live.update(StatusView(likely, name, live.console.height - 1, marked), refresh=True)

    def on_statistics(observations: list[Observation]) -> None:
        nonlocal known
        survey.on_statistics, known = None, observations
        if live:
            draw(known, trusted=False)

    def on_wait(observations: list[Observation]) -> None:
        glimpse.cancel()
        draw(observations, trusted=True)

    survey.on_statistics = on_statistics
    glimpse = asyncio.get_running_loop().call_later(GLIMPSE_AFTER, lambda: draw(known, False))
    try:
        yield on_wait
    finally:
        glimpse.cancel()
        if live:
            live.stop()
