"""Detect publishers that send to OLD by name, and sample the traffic that NEW will get.

A *tap* is a temporary queue with the same bindings as OLD. Whatever OLD gets beyond what the tap
gets was sent to it by name.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from math import inf

from sacctl.base.durations import format_duration
from sacctl.base.errors import AnswerIsNo, SacctlError
from sacctl.base.text import Say, counted
from sacctl.broker.control_exchange import QUEUE_ARGUMENTS, open_temporary_queue
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.link import Channel
from sacctl.host.clock import monotonic, polling
from sacctl.lifecycle.migrate import checks
from sacctl.lifecycle.migrate.plan import MigrationPlan
from sacctl.messages.safety import require_no_alarm
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.migration import helper_name
from sacctl.rabbit.statistics import TAG_LAG, Reports

READINGS_THAT_AGREE = 3
"""One reading is not enough, as the API can answer in the middle of an update."""
POLL = 1.0
STATISTICS_PATIENCE = 40.0
_TAP_ARGUMENTS = QUEUE_ARGUMENTS | {"x-max-length": 10**6, "x-message-ttl": 60_000}
"""The TTL is for a tap that an import of definitions brings back, with no consumer."""


@asynccontextmanager
async def tapping(broker: Broker, plan: MigrationPlan) -> AsyncIterator["Tap"]:
    """Open a tap on its own connection, so that its traffic cannot delay the migration."""
    async with reaching(broker, "sacctl tap") as gateway:
        tap = Tap(gateway, plan)
        await tap.open()
        try:
            yield tap
        finally:
            await tap.close()


class Tap:
    """After the switch, the tap is compared with OLD and NEW together."""

    _channel: Channel

    def __init__(self, gateway: Gateway, plan: MigrationPlan) -> None:
        self._gateway, self._routes = gateway, plan.routes.old
        self._name = helper_name(plan.old.name, f"tap.{secrets.token_hex(4)}")
        self._sample, self._inflow, self._reports = checks.TrafficSample(), Inflow(), Reports()
        self._has_ended = False
        self._routed: int | None = None

    async def open(self) -> None:
        link = self._gateway.link
        self._channel = await open_temporary_queue(
            link, self._name, self._sample.add, _TAP_ARGUMENTS
        )
        for route in self._routes:
            await self._channel.bind(self._name, route.source, route.key, route.arguments)
        self._began = monotonic()

    async def close(self) -> None:
        """Delete it ourselves, as 4.3 nacks what is routed to a queue while it auto-deletes."""
        if self._has_ended:
            return
        self._has_ended = True
        with suppress(SacctlError):  # Closing the channel auto-deletes it in any case.
            await self._channel.delete_queue(self._name)
        await self._channel.close()

    async def watch(self, plan: MigrationPlan, seconds: float, say: Say) -> None:
        """Before the switch, refuse traffic that would not move, or that NEW would not keep."""
        old, inflow, api = plan.old.name, self._inflow, await self._gateway.api()
        say(f"watching the traffic of '{old}' for {format_duration(TAG_LAG + seconds)}")
        async for _ in polling(inf, POLL):
            require_no_alarm(await api.alarms(), "their traffic cannot be watched")
            inflow.add((await self._read(plan))[0])
            self._sample.seconds, base = monotonic() - self._began, inflow.baseline
            if count := inflow.by_name:
                raise AnswerIsNo(
                    f"a publisher names '{old}': {counted(count, 'message')} came by no binding",
                    "Have it publish to an exchange that the queue is bound to. For Celery, that "
                    "has to be a topic exchange, so give the queue one with a new name.",
                    f"{checks.UNCHANGED} {checks.OR_WITH_A_PAUSE}",
                )
            if self._sample.seconds > (base.at + seconds if base else STATISTICS_PATIENCE):
                break
        checks.require_survives_pause(plan, self._sample)
        listed = await api.queue(plan.vhost, plan.old.queues[0])
        if inflow.baseline is None:
            plan.unchecked.append("publishers, as the broker's statistics are off or too slow")
        elif not (await api.overview()).keeps_rates:
            plan.unchecked.append("publishers that its consumers keep up with, as rates are off")
        elif listed and listed.has_consumer_without_counters:
            plan.unchecked.append("AMQP 1.0 publishers, as its AMQP 1.0 consumers count nothing")
        else:
            return
        say(f"warning: could not check for {plan.unchecked[-1]}")

    def covers(self, plan: MigrationPlan) -> bool:
        """Whether the tap has a baseline, and still has the same bindings as this plan's OLD."""
        return self._inflow.baseline is not None and plan.routes.old == self._routes

    async def end_once_reported(self, plan: MigrationPlan, say: Say) -> None:
        """After the switch, end the tap once OLD's statistics include all routed messages."""
        if not self._has_ended:
            self._reports.note((await self._read(plan))[0].tap_revision)
            if self._reports.has_all_figures:
                await self.end(plan, say)

    async def end(self, plan: MigrationPlan, say: Say) -> int | None:
        """Warn of messages sent to OLD by name. Return how many came through its bindings."""
        if not self._has_ended and (base := self._inflow.baseline):
            readings = [await self._read(plan) for _ in range(READINGS_THAT_AGREE)]
            beyond = min(each.published_beyond_tap for each, _ in readings)
            plan.late = max(0, beyond - base.published_beyond_tap)
            self._routed = readings[-1][1] - plan.late
            await self.close()
            if plan.late:
                say(
                    f"warning: {counted(plan.late, 'message')} named '{plan.old.name}' during the "
                    f"switch, and may have overtaken earlier ones that wait in '{plan.new.name}'"
                )
        return self._routed

    async def _read(self, plan: MigrationPlan) -> tuple["Reading", int]:
        """Also return OLD's count of publishes. The API omits a counter that is still zero."""
        gateway, at = self._gateway, monotonic() - self._began
        listed = await (await gateway.api()).traffic(plan.vhost)
        old, new, tap = (
            [listed[name] for name in names if name in listed]
            for names in (plan.old.queues, plan.new.queues, [self._name])
        )
        to_old, to_new, to_tap = (sum(s.published or 0 for s in each) for each in (old, new, tap))
        ready = sum([(await gateway.sure_counts(queue)).ready for queue in plan.old.queues])
        still_in_tap = (await gateway.sure_counts(self._name)).ready
        await self._channel.set_prefetch(0)  # The reply comes after all deliveries in flight.
        reading = Reading(
            at,
            self._sample.count + still_in_tap,
            tap[0].revision if tap else None,
            max(ready, sum(each.listed for each in old)),
            sum(each.finished or 0 for each in old),
            to_old + to_new - to_tap,
        )
        return reading, to_old


@dataclass(frozen=True)
class Reading:
    """The figures of OLD and the tap at one moment.

    AMQP 1.0 publishers and dead letters count in no publish rate, so OLD's depth, and what its
    consumers finish, are compared with the tap too.
    """

    at: float
    """Seconds since the tap was bound."""
    tapped: int
    """How many messages the tap has got, counted live and after the other figures."""
    tap_revision: int | None
    depth: int
    """The larger of the live ready count and the statistics' ready plus unacked."""
    finished: int
    published_beyond_tap: int
    """Publishes to OLD and NEW, less those to the tap. Exact, as a channel reports all at once."""


class Inflow:
    """Works out from a series of readings how many messages were sent to OLD by name."""

    def __init__(self) -> None:
        self.baseline: Reading | None = None
        """The first reading whose statistics include everything from before the tap."""
        self._revisions: set[int | None] = set()
        self._deepest = 0
        self._surpluses: list[int] = []

    @property
    def by_name(self) -> int:
        """How many messages have surely been sent to the queue by name since the baseline."""
        latest = self._surpluses[-READINGS_THAT_AGREE:]
        return max(0, min(latest)) if len(latest) == READINGS_THAT_AGREE else 0

    def add(self, reading: Reading) -> None:
        if (base := self.baseline) is None:
            self._deepest = max(self._deepest, reading.depth)
            self._revisions.add(reading.tap_revision)
            # The tap's second report proves that a whole statistics interval has passed.
            if reading.at > TAG_LAG and len(self._revisions - {None}) > 1:
                self.baseline = reading
            return
        arrived = max(reading.depth, reading.finished - base.finished) - self._deepest
        published = reading.published_beyond_tap - base.published_beyond_tap
        self._surpluses.append(max(arrived - reading.tapped, published))
