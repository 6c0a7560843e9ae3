from sacctl.base.options import REQUIRED, option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import with_selection
from sacctl.cli.parsing import with_group
from sacctl.cli.terminal import run
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import Selection
from sacctl.status.logic.limits import Limits

MOST_WAITING_EVENTS = 50_000
"""The first look logs several events for every queue at once."""


@with_broker
@with_selection
@with_group("limits", Limits)
def exporter(
    broker: Broker,
    listen: str = option(
        REQUIRED, "Serve /metrics, /live and /ready at this address.", metavar="[HOST:]PORT"
    ),
    *,
    selection: Selection,
    limits: Limits,
    events: str | None = option(
        None,
        "Append each change to this file, as JSON. - writes them to stderr, in place of the text.",
        metavar="FILE|-",
    ),
    interval: float | None = option(
        None,
        "The pause between two polls of the broker.  [default: 2s, or 5s for over 20 queues]",
        seconds=True,
        positive=True,
    ),
) -> None:
    """Watch queues, and serve Prometheus metrics. With no QUEUE, watch every SAC queue.

    \b
    Examples:
      sacctl exporter --listen 9420
      sacctl exporter --all-vhosts --listen 0.0.0.0:9420 --events -
      sacctl exporter orders billing --listen 9420 --events changes.jsonl
    """
    import asyncio

    from sacctl.host.http_server import listen_on, serve_in_background
    from sacctl.host.journal import Journal
    from sacctl.host.loop import on_stop_signal, unless
    from sacctl.status.exporter import Watcher

    limits = limits.with_profile(broker)
    listening, journal = listen_on(listen), Journal(None, None, events, MOST_WAITING_EVENTS)
    watcher = Watcher(broker, selection, limits, interval, journal)

    async def watch() -> None:
        stop = asyncio.Event()
        on_stop_signal(lambda _: stop.set())
        serve_in_background(listening, watcher.respond)
        journal.tell("started", f"serving /metrics on {listen}")
        await unless(stop, watcher.run())

    with journal:
        run(watch())
        journal.tell("ended", "stopped")
