import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sacctl.base.errors import AnswerIsNo, BadUsage, CannotTell, Missing, WrongKind
from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON, at_most_one, with_selection
from sacctl.cli.parsing import with_group
from sacctl.cli.terminal import console, run, say, show, show_json, telling
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import Selection, not_sac_error
from sacctl.status.logic.groups import document_of
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Status, worst_first

if TYPE_CHECKING:
    from rich.live import Live

    from sacctl.status.survey import OnLook, Survey


GLIMPSE_AFTER = 0.1
"""The delay before a preview. A look that ends sooner is not worth drawing twice."""


@with_broker
@with_selection
@with_group("limits", Limits, without=("min_standbys", "max_backlog"))
def status(
    broker: Broker,
    as_json: bool = JSON,
    active: bool = option(False, "Print only the active consumer's name."),
    prometheus: bool = option(False, "Print Prometheus metrics."),
    watch: bool = option(False, "Keep the view up to date, until you press q."),
    no_wait: bool = option(
        False, "Answer at once, even if the active consumer is not confirmed yet."
    ),
    *,
    selection: Selection,
    limits: Limits,
) -> int | None:
    """Show who is active, who waits, and what is wrong. With no QUEUE, list every SAC queue.

    \b
    Examples:
      sacctl status
      sacctl status orders --watch
      sacctl status orders --active
      sacctl status --match 'billing.*' --ignore one-host
    """

    from sacctl.status.survey import PATIENCE, surveying

    at_most_one(json=as_json, active=active, prometheus=prometheus)
    at_most_one(watch=watch, active=active, prometheus=prometheus)
    name = selection.only_name
    if name is None and active:
        raise BadUsage("--active needs one QUEUE", "Name one, or set SACCTL_QUEUE.")
    for_people = not (as_json or active or prometheus)

    async def look() -> tuple[list[Status], list[Missing]]:
        async with surveying(broker, selection, limits.with_profile(broker)) as survey:
            if watch:
                from sacctl.cli.watch import keep_watching

                await keep_watching(survey, name, as_json)
            with previewing(survey, name) if for_people else nullcontext(telling()) as on_wait:
                patience = 0 if no_wait else PATIENCE
                observations = await survey.settle(patience, True, on_wait)
        for failure in {f.cause: f for o in observations if (f := o.evidence.no_api)}.values():
            say(f"going on without the API: {failure.cause}")
            for line in failure.advice:
                say(f"  {line}")
        return [each.status for each in observations], survey.missing

    statuses, missing = run(look())
    statuses = worst_first(statuses) if name is None else statuses
    if active:
        show(_active_name(statuses, name))
    elif as_json:
        show_json(document_of(statuses))
    elif prometheus:
        from sacctl.status.logic.metrics import exposition

        sys.stdout.buffer.write(exposition(statuses, time.time()).encode())
    else:
        from sacctl.cli.status_view import StatusView

        view = StatusView(statuses, name, selection=selection)
        if sys.stdout.isatty():
            screen = console()
            screen.print(view.on_one_screen(screen), crop=False)
        else:
            print(view.for_a_file(), flush=True)
    if missing:
        sys.stdout.flush()
        raise missing[0]
    return CannotTell.exit_code if any(each.state == "unconfirmed" for each in statuses) else None


def _active_name(statuses: list[Status], name: str | None) -> str:
    first = statuses[0]
    if first.state == "not-sac" and first.type != "stream":
        raise not_sac_error(first.name, 0)
    for each in statuses:
        if each.state == "unconfirmed":
            raise CannotTell(f"cannot tell who is active: still waiting for {each.waiting_for}")
        if each.active is None:
            raise AnswerIsNo(f"nobody is active on '{each.title}' ({each.state})")
    actives = [each.active for each in statuses if each.active]
    # Workers are told apart by name, others by connection: their tags may be shared or many.
    processes = {each.name if each.worker_id else each.connection for each in actives}
    if len(actives) > 1 and None in processes:
        raise CannotTell(f"the API does not show whether one process is active on all of '{name}'")
    if len(processes) > 1:
        names = ", ".join(sorted({each.process_label for each in actives}))
        parts = "groups" if first.type == "stream" else "partitions"
        hint = "See --json." if first.type == "stream" else f"Ask about one, such as {first.name}."
        raise WrongKind(f"the {parts} of '{name}' have several active consumers: {names}", hint)
    has_many_tags = len({each.name for each in actives}) > 1
    return (has_many_tags and actives[0].connection_name) or actives[0].name


@contextmanager
def previewing(survey: "Survey", name: str | None) -> Iterator["OnLook"]:
    """On a terminal, show the likely answer while we wait, and erase it at the end."""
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
        pending = [each.status for each in observations if not (trusted and each.settled)]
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
