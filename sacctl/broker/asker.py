"""The asking end of the control channel: questions and requests to workers, and their answers."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

import msgspec

from sacctl.broker.control_exchange import Binder, decode, open_temporary_queue, publish
from sacctl.broker.link import Channel, Link
from sacctl.broker.wire import RETURNED
from sacctl.host.clock import monotonic
from sacctl.host.loop import within
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import REPLY_PREFIX, Answer, Ask, Report, Request, StepAside, address_of

SLOWEST_ANSWER = 4.0
"""A slower answer is from a worker that was frozen, and says nothing about its latency."""
BETWEEN_CHECKS = 0.25
MOST_REPEATS = 5
"""Workers that joined at the same moment never get a sure order, however often we ask."""
_REPORTS = msgspec.json.Decoder(Report)


class Asker:
    channel: Channel

    def __init__(self) -> None:
        self._queue = REPLY_PREFIX + secrets.token_hex(8)
        self._open: dict[str, Callable[[Report], None]] = {}
        self._has_come_back: dict[str, bool] = {}
        self._recent: dict[str, list[float]] = {}
        """When each recent question was asked, and how long its slowest answer took."""

    @classmethod
    async def open(cls, link: Link) -> "Asker":
        asker = cls()
        asker.channel, binder = await asyncio.gather(
            open_temporary_queue(link, asker._queue, asker._receive), Binder.open(link)
        )
        await binder.bind([(asker._queue, asker._queue)])
        await binder.close()
        return asker

    @property
    def usable(self) -> bool:
        return not (self.channel.failure or self.channel.is_cancelled or self.channel.link.blocked)

    def patience(self, least: float) -> float:
        """How long to wait for all answers, given our round trip and the slowest recent answer."""
        slowest = max((delay for _, delay in self._recent.values()), default=0.0)
        return max(least + 4 * self.channel.link.round_trip, 1.5 * slowest)

    async def ask(
        self,
        topics: Iterable[str],
        request: Request,
        expected: Collection[str] | None,
        timeout: float,
    ) -> list[Answer]:
        """Collect answers until the `expected` worker ids have all answered, or time is up."""
        question, asked = secrets.token_hex(8), monotonic()
        answers: dict[str, Answer] = {}
        awaited = set(expected or ())
        complete = asyncio.Event()

        def note(report: Report) -> None:
            answers[report.worker.id] = Answer(report, asked, monotonic())
            awaited.discard(report.worker.id)
            if expected is not None and not awaited:
                complete.set()

        self._open[question] = note
        if isinstance(request, Ask):
            self._recent = {q: times for q, times in self._recent.items() if times[0] > asked - 20}
            self._recent[question] = [asked, 0.0]
        publish(self.channel, topics, request, reply_to=self._queue, correlation_id=question)
        try:
            await within(timeout, complete.wait())
        finally:
            del self._open[question]
        return list(answers.values())

    async def in_line(
        self, topics: Collection[str], queue: str, answers: Iterable[Answer]
    ) -> list[Answer]:
        """Those that have a seat on the queue, in the order in which they took it.

        A slow answer blurs when that was, so while the order is in doubt we ask again.
        """
        seated = {seat.tag: (each, seat) for each in answers if (seat := each.seat(queue))}
        windows = {tag: answer.joined(seat) for tag, (answer, seat) in seated.items()}
        workers = {answer.report.worker.id for answer, _ in seated.values()}
        for _ in range(MOST_REPEATS):
            if all(one[1] < other[0] for one, other in pairwise(sorted(windows.values()))):
                break
            again = await self.ask(topics, Ask(), workers, self.patience(1))
            for answer in again:
                if (seat := answer.seat(queue)) and (known := windows.get(seat.tag)):
                    earliest, latest = answer.joined(seat)
                    windows[seat.tag] = max(known[0], earliest), min(known[1], latest)
            if not workers <= {answer.report.worker.id for answer in again}:
                break  # Each further question would wait for the silent worker as well.
        return [seated[tag][0] for tag in sorted(windows, key=windows.__getitem__)]

    async def step_aside(self, topics: Iterable[str], request: StepAside, timeout: float) -> bool:
        """True once the worker has left those subscriptions and rejoined, or has gone for good."""
        answered = asyncio.ensure_future(self.ask(topics, request, [request.worker], timeout))
        address, check = address_of(request.worker), secrets.token_hex(8)
        self._has_come_back[check] = False
        try:
            while not (await asyncio.wait([answered], timeout=BETWEEN_CHECKS))[0]:
                if self._has_come_back[check]:
                    return True
                # A worker ignores this, and the broker returns it if the worker is not there.
                publish(self.channel, [address], None, mandatory=True, correlation_id=check)
            return bool(answered.result())
        finally:
            answered.cancel()
            del self._has_come_back[check]

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            question = delivery.properties.get("correlation_id", "")
            if delivery.tag == RETURNED and question in self._has_come_back:
                self._has_come_back[question] = True
            if (times := self._recent.get(question)) and monotonic() - times[0] < SLOWEST_ANSWER:
                times[1] = monotonic() - times[0]
            note = self._open.get(question)
            if note and (report := decode(_REPORTS, delivery)):
                note(report)
