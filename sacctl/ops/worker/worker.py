"""A worker's whole life: connect, serve, reconnect, and stop."""

import asyncio
import signal
from contextlib import suppress
from itertools import count
from time import monotonic

from sacctl.broker.link import Link, connect
from sacctl.core.control import ASIDE, REGULAR, STANDBY, Ask, Report, StepAside
from sacctl.core.durations import format_duration, reconnect_pause
from sacctl.core.endpoints import Broker
from sacctl.core.errors import SacctlError, Unreachable
from sacctl.core.text import Say
from sacctl.core.turn import Quota, Rules
from sacctl.host.loop import on_stop_signal, start, unless
from sacctl.host.output import Output
from sacctl.host.processes import Processes
from sacctl.ops.worker import preflight
from sacctl.ops.worker.balancer import Balancer
from sacctl.ops.worker.desk import Desk
from sacctl.ops.worker.options import Options
from sacctl.ops.worker.session import Session
from sacctl.ops.worker.subscription import Workplace

LARGEST_BATCH = 500
STEADY_AFTER = 5.0


async def consume(broker: Broker, options: Options, output: Output, say: Say) -> int:
    """Work until told to stop, and return how many messages were finished."""
    processes = Processes() if options.command else None
    try:
        return await Worker(broker, options, output, processes, say).run()
    finally:
        if processes:
            await processes.close()


class Worker:
    def __init__(
        self,
        broker: Broker,
        options: Options,
        output: Output,
        processes: Processes | None,
        say: Say,
    ) -> None:
        rules = Rules(
            has_handler=bool(options.command),
            takes_any_message=bool(options.command) or options.drain or output.keeps_messages,
            batch=1 if output.has_pipe else LARGEST_BATCH,
            max_attempts=options.max_attempts,
            park=options.park,
            takeover_delay=options.takeover_delay,
        )
        quota = Quota(options.count)
        self._place = Workplace(broker, options, rules, quota, output, processes, say, self._stop)
        self._broker, self._options, self._say = broker, options, say
        self._desk = Desk(broker, options, self._respond, say)
        self._balancer = Balancer(options.identity.id, lambda: self._desk.asker, say)
        self._rank = STANDBY if options.standby else REGULAR
        self._numbers = count(1)
        self._job: preflight.Job | None = None
        self._prefetch: int | None = None
        self._session: Session | None = None
        self._stopping = asyncio.Event()
        self._signalled = False
        self._failure: SacctlError | None = None
        self._chores: list[asyncio.Task[None]] = []

    async def run(self) -> int:
        on_stop_signal(self._on_signal)
        # Not through the loop: this has to run before the message that was about to start.
        signal.signal(signal.SIGCONT, lambda *_: self._on_wake())
        try:
            await self._stay_connected()
        finally:
            for chore in self._chores:
                chore.cancel()
            await self._desk.close()
        if self._failure:
            raise self._failure
        return self._place.quota.finished

    async def _stay_connected(self) -> None:
        options, node, failures = self._options, 0, 0
        while not self._stopping.is_set():
            link, began = None, monotonic()
            try:
                opening = connect(self._broker, options.identity.label, options.heartbeat, node)
                link = await unless(self._stopping, opening)
                session = await unless(self._stopping, self._prepare(link)) if link else None
                if session and not self._stopping.is_set():
                    self._session = session
                    await session.run()
            except Unreachable as failure:
                if self._prefetch is None and not options.retry_connect:
                    raise
                served = self._session and monotonic() - began > STEADY_AFTER
                failures = 1 if served else failures + 1
                node = link.index + 1 if link else node + 1
                self._say(f"{failure.cause}; reconnecting")
            finally:
                self._session = None
                if link:
                    await link.close()
            await unless(self._stopping, asyncio.sleep(reconnect_pause(failures)))

    async def _prepare(self, link: Link) -> Session:
        broker, options, say = self._broker, self._options, self._say
        job = await preflight.inspect(broker, link, options, self._job)
        if self._job is None:
            preflight.check_safety(job, link, options, say)
        self._job = job
        await self._desk.open(link.index)
        if self._rank != REGULAR and not await preflight.wait_for_primary(link, job.target):
            say(f"no primary came within {preflight.PRIMARY_GRACE:g} s; taking the queue")
        if self._prefetch is None:
            asker = self._desk.asker
            self._prefetch = await preflight.choose_prefetch(broker, link, job, options, asker, say)
            if job.target.is_group:
                self._chores.append(start(self._balancer.run(job.target)))
            if options.idle_timeout is not None:
                self._chores.append(start(self._stop_when_idle(options.idle_timeout)))
        return Session(self._place, link, job, self._prefetch, self._numbers)

    async def _stop_when_idle(self, timeout: float) -> None:
        """Time without a connection is not idleness: messages may be waiting."""
        busy = monotonic()
        while monotonic() - busy < timeout or not self._session:
            await asyncio.sleep(min(0.05, timeout))
            session = self._session
            busy = max(busy, session.last_busy() if session and session.seats() else monotonic())
        self._say(f"no message for {format_duration(timeout)}")
        self._stop(None)

    def _stop(self, failure: SacctlError | None) -> None:
        self._failure = self._failure or failure
        if not self._stopping.is_set():
            self._stopping.set()
            asyncio.get_running_loop().call_later(self._options.stop_timeout, self._abandon)
            if self._session:
                self._session.stop()

    def _abandon(self) -> None:
        if session := self._session:
            self._say("stopping now; an unfinished message stays queued")
            session.abandon()
            give_up = Unreachable("the broker did not see us out")
            asyncio.get_running_loop().call_later(2, session.link.abort, give_up)

    def _on_signal(self, _: int) -> None:
        if self._signalled:
            self._abandon()
            return
        self._signalled = True
        if self._session and any(seat.in_hand for seat in self._session.seats()):
            self._say("stopping after the current message; signal again to stop now")
        self._stop(None)

    def _on_wake(self) -> None:
        if self._session:
            self._session.fence.lease.doubt(monotonic())

    async def _respond(self, request: Ask | StepAside) -> Report | None:
        session, identity = self._session, self._options.identity
        if isinstance(request, Ask):
            self._balancer.heard(request)
            if session and session.seats():
                # What we say of our role has to be newer than the question.
                with suppress(SacctlError):
                    await session.fence.ping()
        elif request.worker != identity.id:
            return None
        else:
            if request.stay_aside:
                self._rank = ASIDE
                self._say("standing aside until restarted")
            if session:
                await session.step_aside(request.tags)
        session = self._session
        in_group = (
            self._job is not None and self._job.target.is_group and not self._stopping.is_set()
        )
        return Report(
            worker=identity,
            rank=self._rank,
            group=self._options.name if in_group else None,
            prefetch=self._prefetch,
            peer=session.link.address if session else None,
            seats=session.seats() if session else [],
        )
