"""`status --watch`."""

import asyncio
import os
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NoReturn

import typer
from rich.console import Group, RenderableType
from rich.live import Live

from sacctl.base.errors import SacctlError
from sacctl.cli.status_view import UNKNOWN, StatusView, summary
from sacctl.cli.terminal import can_ask, console, say, show, show_json, text
from sacctl.host.loop import on_stop_signal, unless
from sacctl.status.logic.groups import document_of, total
from sacctl.status.logic.status import Status
from sacctl.status.survey import Survey

INTERVAL = 1.0
_BARS = "▁▂▃▄▅▆▇█"


async def keep_watching(survey: Survey, name: str | None, as_json: bool) -> NoReturn:
    stop = asyncio.Event()
    on_stop_signal(lambda _: stop.set())
    is_live = sys.stdout.isatty() and not as_json
    with _quitting_on_q(stop) if is_live and can_ask() else nullcontext():
        await unless(stop, _draw(survey, name) if is_live else _print_changes(survey, as_json))
    raise typer.Exit


@contextmanager
def _quitting_on_q(stop: asyncio.Event) -> Iterator[None]:
    def read() -> None:
        if not (keys := os.read(0, 64)) or b"q" in keys.lower():
            stop.set()

    loop, before = asyncio.get_running_loop(), termios.tcgetattr(0)
    tty.setcbreak(0)
    loop.add_reader(0, read)
    try:
        yield
    finally:
        loop.remove_reader(0)
        with suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


async def _looks(survey: Survey) -> AsyncIterator[list[Status] | str]:
    """Yield the statuses, or why there are none just now. Only the first look's failure raises."""
    async for seen in survey.watch(pause=INTERVAL):
        yield seen.cause if isinstance(seen, SacctlError) else [each.status for each in seen]


class _Roles:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str], str] = {}

    def changes(self, statuses: list[Status]) -> list[str]:
        now = {(status.vhost, status.title): summary(status) for status in statuses}
        changed = [(where, role) for where, role in now.items() if self._known.get(where) != role]
        self._known = now
        return [f"{time.strftime('%H:%M:%S')}  {where[1]}: {role}" for where, role in changed]


async def _print_changes(survey: Survey, as_json: bool) -> None:
    roles = _Roles()
    before: object = None
    async for statuses in _looks(survey):
        gist = statuses if isinstance(statuses, str) else list(map(_gist, statuses))
        if gist == before:
            continue
        before = gist
        if isinstance(statuses, str):
            roles = _Roles()
            say(f"{statuses}; still watching")
        elif as_json:
            show_json({"time": time.time()} | document_of(statuses))
        else:
            show(*roles.changes(statuses))


def _gist(status: Status) -> object:
    """The fields whose change is worth printing. Ages and rates change at every look."""
    consumers = [(each.tag, each.identity, each.answers) for each in status.consumers]
    codes = [finding.code for finding in status.findings]
    verdict = status.state, status.is_undecided, codes, status.unknown
    held = status.held and (status.held.messages, [each.key for each in status.held.keys])
    return status.key, status.backlog, status.unacked, consumers, verdict, held


async def _draw(survey: Survey, name: str | None) -> None:
    roles = _Roles()
    log: deque[str] = deque(maxlen=3)
    backlog: deque[int | None] = deque(maxlen=40)
    with Live(console=console(), auto_refresh=False) as live:
        async for statuses in _looks(survey):
            view: RenderableType
            if isinstance(statuses, str):
                backlog.append(None)
                view = text(UNKNOWN, f"  {statuses}; still watching")
            else:
                changes = roles.changes(statuses)
                log.extend(changes if backlog else [])
                backlog.append(total([status.backlog for status in statuses]))
                view = StatusView(statuses, name, max(8, live.console.height - 2 - len(log)))
            top = max(filter(None, backlog), default=0)
            bars = "".join("?" if n is None else _BARS[n * 7 // (top or 1)] for n in backlog)
            lines = [text(("backlog ", "dim"), (bars, "cyan"), (f" peak {top:,}; q quits", "dim"))]
            lines += map(text, log)
            for line in lines:
                line.no_wrap, line.overflow = True, "ellipsis"
            live.update(Group(view, *lines), refresh=True)
