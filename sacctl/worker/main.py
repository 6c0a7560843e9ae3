"""A worker's whole life: connect, serve, reconnect, and stop."""

import asyncio
import signal

from sacctl.base.durations import reconnect_pause
from sacctl.base.errors import Forbidden, Unknown, Unreachable
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Channel, Link, connect
from sacctl.host.clock import clock, monotonic
from sacctl.host.journal import Journal
from sacctl.host.loop import on_stop_signal, start, together, unless
from sacctl.host.output import Output
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.protocol import REGULAR
from sacctl.rabbit.returns import covers
from sacctl.rabbit.statistics import Counts
from sacctl.worker import preflight
from sacctl.worker.answers import Answers
from sacctl.worker.balancer import Balancer, give_way_while_unfit
from sacctl.worker.dispatcher import Dispatcher
from sacctl.worker.health import keep_serving
from sacctl.worker.logic.events import Connected, StopRequested
from sacctl.worker.logic.options import Options
from sacctl.worker.logic.worker import Worker
from sacctl.worker.prefetch import choose_prefetch, plan_lowering, warn_if_too_small

LOWERING_ROUND = 5.0
STEADY_AFTER = 5.0


async def consume(broker: Broker, options: Options, output: Output, journal: Journal) -> int:
    """Work until told to stop, and return how many messages were finished."""
    worker = Worker(options)
    await _Life(worker, broker, output, journal).run()
    return worker.context.quota.finished


class _Life:
    def __init__(self, worker: Worker, broker: Broker, output: Output, journal: Journal) -> None:
        options, say = worker.options, journal.say
        self._worker, self._broker, self._options, self._say = worker, broker, options, say
        self._dispatcher = dispatcher = Dispatcher(worker, broker, output, journal)
        self._balancer = Balancer(options.identity.id, lambda: dispatcher.control.asker, say)
        self._answers = Answers(worker, dispatcher, self._balancer, say)
        dispatcher.control.on_request = self._answers.on_request
        self._queues: preflight.Queues | None = None
        self._link: Link | None = None
        self._signalled = False
        self._chores: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        on_stop_signal(self._on_signal)
        # Not an asyncio handler: after a freeze, this has to run before the next message starts.
        signal.signal(signal.SIGCONT, lambda *_: self._dispatcher.note_resumed())
        if self._options.listen is not None:
            from sacctl.host.http_server import listen_on  # It takes a while to load.

            server = listen_on(self._options.listen)
            name, worker = self._options.queue, self._worker
            serving = keep_serving(server, name, lambda: worker.vitals(clock()), self._say)
            self._chores.append(start(serving))
        self._chores.append(start(self._enforce_stop_timeout()))
        try:
            await self._stay_connected()
        finally:
            for chore in self._chores:
                chore.cancel()
            await self._dispatcher.close()
        if self._dispatcher.failure:
            raise self._dispatcher.failure

    async def _stay_connected(self) -> None:
        options, stopping, node, failures = self._options, self._dispatcher.stopping, 0, 0
        while not stopping.is_set():
            link, began = None, monotonic()
            try:
                opening = connect(self._broker, options.identity.label, options.heartbeat, node)
                link = await unless(stopping, opening)
                prepared = await unless(stopping, self._prepare(link)) if link else None
                if link and prepared and not stopping.is_set():
                    self._link = link
                    self._answers.note_connection(link.address)
                    await self._dispatcher.serve(link, *prepared)
                    if not stopping.is_set():
                        await link.ended.wait()
                        raise link.failure or AssertionError("an ended link has a failure")
            except (Unreachable, Forbidden) as failure:
                # If the worker once had the permission, it may be in the middle of being replaced.
                may_pass = isinstance(failure, Unreachable) or self._worker.has_been_in_line
                if not may_pass or (self._queues is None and not options.retry_connect):
                    raise
                served = self._link and monotonic() - began > STEADY_AFTER
                failures = 1 if served else failures + 1
                node = link.index + 1 if link else node + 1
                self._say(f"{failure.cause}; reconnecting")
            finally:
                self._link = None
                self._answers.note_connection(None)
                if link:
                    await link.close()
            await unless(stopping, asyncio.sleep(reconnect_pause(failures)))

    async def _prepare(self, link: Link) -> tuple[Channel, Connected]:
        """Get ready to subscribe. Steps overlap where they can, as each costs a round trip."""
        gateway, options, say = Gateway.over(link), self._options, self._say
        control, prefetch = self._dispatcher.control, self._worker.prefetch.current
        await control.connect(link.index)
        inspecting = preflight.inspect(gateway, options, self._queues)
        queues, pings = await together(inspecting, link.channel())
        if self._queues is None:
            preflight.check_safety(queues, options, say)
            if options.hold:
                await preflight.check_held_queues(gateway, queues.target)
        self._queues = queues
        if await self._dispatcher.destination.warm_up(queues.target.queues):
            queues = self._queues = await preflight.inspect(gateway, options, queues)
        if queues.may_be_closed:
            is_trusted = options.assume_sac or prefetch is not None
            await preflight.wait_until_open(gateway, queues.target, is_trusted, say)
        _, (live, inspections) = await together(
            control.open(queues, link.round_trip),
            together(self._wait_to_join(gateway, queues), preflight.with_marks(gateway, queues)),
        )
        if prefetch is None:
            prefetch = await choose_prefetch(gateway, queues, live, options, control.asker, say)
            warn_if_too_small(prefetch, queues, options, say)
            self._start_chores(queues)
        term = queues.lease_term(options.heartbeat)
        room = link.wire.room_for_properties
        return pings, Connected(inspections, prefetch, term, queues.listed_active, room)

    async def _wait_to_join(self, gateway: Gateway, queues: preflight.Queues) -> Counts | Unknown:
        target = queues.target
        if self._answers.rank != REGULAR and not await preflight.wait_for_primary(gateway, target):
            self._say(f"no primary came within {preflight.PRIMARY_GRACE:g} s; taking the queue")
        return await gateway.counts(target.queues[0])

    def _start_chores(self, queues: preflight.Queues) -> None:
        if queues.target.is_group:
            self._answers.group = queues.target.name
            self._chores.append(start(self._balancer.run(queues.target)))
        elif self._options.has_handler:
            giving_way = give_way_while_unfit(self._worker, self._dispatcher, self._say)
            self._chores.append(start(giving_way))
        self._chores.append(start(self._keep_prefetch_down()))

    async def _keep_prefetch_down(self) -> None:
        control, needed = self._dispatcher.control, self._options.own_prefetch
        while True:
            await asyncio.sleep(LOWERING_ROUND)
            link, queues, prefetch = self._link, self._queues, self._worker.prefetch.current
            if link and queues and prefetch is not None and not covers(needed, prefetch):
                me = self._answers.report()
                if notice := await plan_lowering(Gateway.over(link), queues, me, control.asker):
                    control.send(notice, [queues.target.name])
                    self._dispatcher.report(notice)

    async def _enforce_stop_timeout(self) -> None:
        await self._dispatcher.stopping.wait()
        await asyncio.sleep(self._options.stop_timeout)
        self._abandon()

    def _abandon(self) -> None:
        if self._link:
            self._say("stopping now; an unfinished message stays queued")
            self._dispatcher.report(StopRequested(at_once=True))
            give_up = Unreachable("the broker did not confirm that this worker had left")
            asyncio.get_running_loop().call_later(2, self._link.abort, give_up)

    def _on_signal(self, _: int) -> None:
        if self._signalled:
            self._abandon()
            return
        self._signalled = True
        if any(each.turn and each.turn.jobs for each in self._worker.subscriptions.values()):
            self._say("stopping after the current message; signal again to stop now")
        self._dispatcher.report(StopRequested())
