"""`exporter`: polls the broker for ever, and turns each poll (a "look") into metrics and events."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import NoReturn

from sacctl.base.errors import Missing, NoSuchQueue, SacctlError, Silent, Unreachable
from sacctl.base.text import counted, warning
from sacctl.host.clock import clock, unix_time
from sacctl.host.journal import Journal
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import Selection
from sacctl.rabbit.statistics import SAMPLE_INTERVAL
from sacctl.status.logic import metrics
from sacctl.status.logic.chronicle import Chronicle, QueueKey, Story
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.role import StreamGroups
from sacctl.status.logic.status import Status
from sacctl.status.survey import Survey, surveying

_COUNTER_HELP = {"sacctl_failovers_total": "Times that another consumer was seen to take over."}
_VIEW_HELP = metrics.STATUS_HELP | {
    "sacctl_active_since_timestamp_seconds": "When the active consumer was seen to take over.",
    "sacctl_active_seen_timestamp_seconds": "It has been active at least since then.",
    "sacctl_queue_missing": "1 for a name that was given, and that the broker does not have.",
    "sacctl_source_up": "1 if that source answered for every queue.",
    "sacctl_queues": "Queues, and groups of streams, that are watched.",
}
_OWN_HELP = {
    "sacctl_up": "1 while the exporter has a current view of the broker.",
    metrics.STAMP: "When the last successful poll of the broker began.",
    "sacctl_status_age_seconds": "The age of the last successful poll.",
    "sacctl_look_seconds": "How long the last successful poll took.",
    "sacctl_looks_total": "Polls of the broker that have succeeded.",
}
LOOK_PATIENCE = 20.0
SHORT_PAUSE = 2.0
_SHORT_LIST = 20
"""More queues than this are polled only as often as the broker's statistics change."""
_AMQP_PAUSE = 10.0
"""The pause between attempts to connect over AMQP, while only the API answers."""


@dataclass(frozen=True)
class Look:
    number: int
    timestamp: float
    began: float
    """A time by `clock`, like `Page.expires`."""
    seconds: float


@dataclass(frozen=True)
class Page:
    expires: float
    """When the next look is overdue."""
    view: bytes | None = None
    """None while the broker cannot be seen."""
    counters: bytes = b""
    """The counters stay true without a view, so they are served even then."""
    last_look: Look | None = None

    def respond(self, path: str, now: float, grace: float) -> tuple[int, bytes]:
        """Answer a request. Even a failed look renews the page, so a stale one fails /live."""
        view = self.view if now <= self.expires else None
        if path == "/metrics":
            own = metrics.render(_OWN_HELP, self._own_samples(view is not None, now)).encode()
            return 200, b"".join([view or b"", self.counters, own])
        if path == "/ready" and view is None:
            return 503, b"no current view of the broker\n"
        if now > self.expires + grace:
            return 503, b"the exporter has stopped looking\n"
        return 200, b"ok\n"

    def _own_samples(self, is_up: bool, now: float) -> Iterator[metrics.Sample]:
        yield "sacctl_up", "", int(is_up)
        if look := self.last_look:
            yield metrics.STAMP, "", round(look.timestamp)
            yield "sacctl_status_age_seconds", "", round(now - look.began, 3)
            yield "sacctl_look_seconds", "", round(look.seconds, 3)
            yield "sacctl_looks_total", "", look.number


def counters_text(stories: dict[QueueKey, Story]) -> bytes:
    (name,) = _COUNTER_HELP
    samples = (
        (name, metrics.queue_labels(*key), story.failovers) for key, story in stories.items()
    )
    return metrics.render(_COUNTER_HELP, samples).encode()


def view_text(
    statuses: list[Status],
    stories: dict[QueueKey, Story],
    missing: list[tuple[str, str]],
    sources: dict[str, bool],
) -> bytes:
    def more() -> Iterator[metrics.Sample]:
        for key, story in stories.items():
            for kind, moment in ("since", story.since), ("seen", story.first_seen):
                if moment is not None:
                    name = f"sacctl_active_{kind}_timestamp_seconds"
                    yield name, metrics.queue_labels(*key), round(moment, 3)
        yield from (("sacctl_queue_missing", metrics.queue_labels(*where), 1) for where in missing)
        for source, is_up in sources.items():
            yield "sacctl_source_up", metrics.labels_of(source=source), int(is_up)
        yield "sacctl_queues", "", len(statuses)

    return metrics.render(
        _VIEW_HELP, chain(*map(metrics.status_samples, statuses), more())
    ).encode()


class Watcher:
    def __init__(
        self,
        broker: Broker,
        selection: Selection,
        limits: Limits,
        interval: float | None,
        journal: Journal,
    ) -> None:
        self._broker, self._selection, self._limits = broker, selection, limits
        self._interval, self._journal = interval, journal
        self._patience = max(LOOK_PATIENCE, 3 * (broker.api_timeout or 0))
        self._page = Page(clock() + self._patience)
        self._chronicle, self._numbers = Chronicle(), count(1)
        self._failure: str | None = None
        self._warnings: set[str] = set()

    def respond(self, path: str) -> tuple[int, bytes]:
        return self._page.respond(path, clock(), grace=2 * self._patience)

    async def run(self) -> NoReturn:
        """Watch for ever. Before the first good look, any failure but Unreachable is fatal."""
        what, groups = self._selection, StreamGroups()
        while True:
            async with surveying(self._broker, what, self._limits, groups=groups) as survey:
                try:
                    await self._keep_looking(survey)
                except SacctlError as failure:
                    if self._page.last_look is None and not isinstance(failure, Unreachable):
                        raise
                    self._lose_sight(failure)
            await asyncio.sleep(SHORT_PAUSE)
            self._page = replace(self._page, expires=clock() + self._patience)

    async def _keep_looking(self, survey: Survey) -> NoReturn:
        """Unlike `Survey.watch`, this gives each look a deadline and accepts missing queues."""
        survey.take_turns()
        tried_amqp = clock()
        while True:
            await asyncio.sleep(await self._look(survey))
            if clock() > tried_amqp + _AMQP_PAUSE:
                tried_amqp = clock()
                survey.try_again()

    async def _look(self, survey: Survey) -> float:
        """Look once, replace the page, and return the pause before the next look."""
        timestamp, began, link = unix_time(), clock(), survey.amqp().link
        if was_cut_off := bool(link and link.failure):
            survey.start_over()  # The broker may be back with another version.
        seen, missing = await self._observe(survey)
        look = Look(next(self._numbers), timestamp, began, clock() - began)
        if self._page.view is None:
            self._failure = None
            self._journal.tell("watching", f"watching {counted(len(seen), 'queue')}")
        self._warn(seen, missing)
        for event, details in self._chronicle.record(seen, unix_time(), was_cut_off):
            text = "{queue}: {consumer} has taken over from {previous}"
            text = text.format_map(details) if details.get("failover") else ""
            self._journal.tell(event, text, **details)
        stories, statuses = self._chronicle.stories, [each.status for each in seen]
        absent = [each.where for each in missing if isinstance(each, NoSuchQueue)]
        view = view_text(statuses, stories, absent, _sources(seen))
        pause = self._interval or (SHORT_PAUSE if len(seen) <= _SHORT_LIST else SAMPLE_INTERVAL)
        self._page = Page(clock() + pause + self._patience, view, counters_text(stories), look)
        return pause

    async def _observe(self, survey: Survey) -> tuple[list[Observation], list[Missing]]:
        overdue = Silent(
            f"no poll of the broker has finished for over {self._patience:.0f} s",
            "The broker is slow, or the exporter stood still. To allow more time, "
            "raise --api-timeout.",
        )
        try:
            async with asyncio.timeout(self._page.expires - clock()):
                found = await survey.look(), survey.missing
        except Missing as missing:
            found = [], survey.missing or [missing]
        except TimeoutError:
            raise overdue from None
        if clock() > self._page.expires:  # The loop's own clock stops while the machine sleeps.
            raise overdue
        return found

    def _lose_sight(self, failure: SacctlError) -> None:
        self._chronicle.lose_sight()
        self._page = replace(self._page, view=None, expires=clock() + self._patience)
        if failure.cause != self._failure:
            self._failure, last = failure.cause, self._page.last_look
            text = " ".join([f"warning: cannot see the broker: {failure.cause}.", *failure.advice])
            self._journal.tell("blind", text, cause=failure.cause, since=last and last.timestamp)

    def _warn(self, seen: list[Observation], missing: list[Missing]) -> None:
        """Give each warning once, for as long as its cause lasts."""
        warnings = {each.cause for each in missing}
        for evidence in (each.evidence for each in seen):
            for source, failure in ("the API", evidence.no_api), ("AMQP", evidence.no_amqp):
                if failure:
                    warnings.add(f"going on without {source}: {failure.cause}")
        if not (seen or missing):
            warnings.add("no SAC queue is selected; check --vhost and --match")
        for each in sorted(warnings - self._warnings):
            self._journal.say(warning(each))
        self._warnings = warnings


def _sources(seen: list[Observation]) -> dict[str, bool]:
    """Whether the API and AMQP work. With no queue nothing shows that, so the result is empty."""
    api = not any(each.evidence.no_api for each in seen)
    amqp = not any(each.evidence.no_amqp for each in seen)
    return {"api": api, "amqp": amqp} if seen else {}
