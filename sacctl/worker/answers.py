"""What a worker answers to `status`, `handover`, `park`, `resume` and the balancer."""

import asyncio
from collections import deque

from sacctl.base.text import Say
from sacctl.host.clock import clock
from sacctl.host.loop import start
from sacctl.rabbit import protocol
from sacctl.worker.balancer import Balancer
from sacctl.worker.control_channel import Reply
from sacctl.worker.dispatcher import Dispatcher
from sacctl.worker.logic.events import AskedAside, LossAccepted, PauseChanged
from sacctl.worker.logic.worker import Worker

MOST_OPEN_REQUESTS = 200


class Answers:
    def __init__(
        self, worker: Worker, dispatcher: Dispatcher, balancer: Balancer, say: Say
    ) -> None:
        self.rank = self._usual_rank = (
            protocol.STANDBY if worker.options.standby else protocol.REGULAR
        )
        self.group: str | None = None
        self._peer: str | None = None
        self._connected = 0.0
        self._worker, self._dispatcher, self._balancer = worker, dispatcher, balancer
        self._say = say
        self._open: deque[asyncio.Task[None]] = deque()
        self._notes: dict[str, tuple[str, asyncio.Task[bool]]] = {}
        """The id of each queue's last `NoteParked`, and the task that writes it."""

    def note_connection(self, peer: str | None) -> None:
        self._peer, self._connected = peer, clock()

    def on_request(self, request: protocol.WorkerRequest, reply: Reply) -> None:
        if isinstance(request, protocol.Ask):
            self._balancer.heard(request)
            if request.rereads_pause:
                self._dispatcher.report(PauseChanged())
            task = start(self._describe(reply, request.tries_service))
        elif request.worker != self._worker.options.identity.id:
            return
        elif isinstance(request, protocol.StepAside):
            task = start(self._step_aside(request, reply))
        elif isinstance(request, protocol.AcceptLoss):
            self._dispatcher.report(LossAccepted(request.tag))
            task = start(self._describe(reply))
        else:
            task = start(self._note_parked(request, reply))
        self._open.append(task)
        task.add_done_callback(self._open.remove)
        # Whoever sent the oldest request has given up by now. It still takes effect, unanswered.
        if len(self._open) > MOST_OPEN_REQUESTS:
            self._open[-MOST_OPEN_REQUESTS - 1].cancel()

    async def _describe(self, reply: Reply, tries_service: bool = False) -> None:
        trouble = await self._dispatcher.destination.try_out() if tries_service else None
        if self._worker.subscriptions:
            # Check the connection first, so that the role we report is newer than the question.
            await self._dispatcher.ping()
        report = self.report()
        report.trouble = report.trouble or trouble
        reply(report)

    async def _step_aside(self, request: protocol.StepAside, reply: Reply) -> None:
        """Reply once the named subscriptions have left, and new ones are at the back in line."""
        if request.stay_aside:
            self.rank = protocol.ASIDE
            self._say("standing aside until restarted or included again")
        elif request.come_back:
            self.rank = self._usual_rank
            self._say("no longer standing aside")
        worker, tags = self._worker, frozenset(request.tags)
        queues = [each.queue for each in worker.subscriptions.values() if each.tag in tags]
        self._dispatcher.report(AskedAside(tags))
        await self._dispatcher.until(lambda: worker.has_rejoined(queues, tags))
        reply(self.report())

    async def _note_parked(self, note: protocol.NoteParked, reply: Reply) -> None:
        """Reply once the parked message's record is in the log."""
        queue = note.record.queue
        if queue not in self._worker.tally.queues:
            return
        if queue not in self._notes or self._notes[queue][0] != note.id:
            self._notes[queue] = note.id, start(self._dispatcher.note_parked(note))
        if await asyncio.shield(self._notes[queue][1]):
            reply(self.report())

    def report(self) -> protocol.Report:
        worker, options = self._worker, self._worker.options
        return protocol.Report(
            worker=options.identity,
            rank=protocol.UNFIT if worker.lasting_trouble(clock()) else self.rank,
            group=None if worker.stopping else self.group,
            prefetch=worker.prefetch.current,
            peer=self._peer,
            seats=worker.seats(clock()),
            finished=dict(+worker.tally.heads),
            assumes_sac=options.assume_sac,
            own_prefetch=options.own_prefetch,
            key=",".join(options.key),
            at_limit=worker.at_limit,
            trouble=worker.trouble,
            holds=options.hold,
            kept_out=worker.kept_out,
            priorities=worker.tally.priorities(clock()),
            split_keys=worker.context.spread.split_keys(clock()),
            departures=list(self._dispatcher.control.departures.values()),
            service=self._dispatcher.destination.service,
            logs_parked=self._dispatcher.logs_parked,
            connected_ago=clock() - self._connected if self._peer else None,
        )
