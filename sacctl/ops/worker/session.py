"""A worker's time on one connection: it stays in line on each of its queues."""

import asyncio
from collections.abc import Iterator
from time import monotonic

from sacctl.broker.link import Link
from sacctl.core.control import Seat
from sacctl.core.durations import reconnect_pause
from sacctl.core.errors import Conflict, Missing, SacctlError, Unreachable
from sacctl.core.lease import lease_term
from sacctl.core.queues import Queue, target_of
from sacctl.core.turn import Phase
from sacctl.host.loop import unless
from sacctl.ops.worker.fence import Fence
from sacctl.ops.worker.preflight import Job, inspect
from sacctl.ops.worker.subscription import Subscription, Workplace


class Session:
    def __init__(
        self, place: Workplace, link: Link, job: Job, prefetch: int, numbers: Iterator[int]
    ) -> None:
        self.link = link
        self._place = place
        self._job = job
        self._prefetch = prefetch
        self._numbers = numbers
        self._subscriptions: dict[str, Subscription] = {}
        self._unannounced = len(job.queues)
        self._ending = asyncio.Event()
        self._joined = asyncio.Event()
        term = lease_term(place.options.heartbeat, job.disconnected_timeout)
        self.fence = Fence(link, term, self._is_working, self._on_renewed)

    async def run(self) -> None:
        """Until the worker has stopped and left, or the connection is lost."""
        await self.fence.open()
        await asyncio.gather(*(self._stay_in_line(queue) for queue in self._job.queues))
        if self.link.failure and not self._ending.is_set():
            raise self.link.failure

    def stop(self) -> None:
        self._ending.set()
        for subscription in list(self._subscriptions.values()):
            subscription.stop()

    def abandon(self) -> None:
        self._ending.set()
        for subscription in list(self._subscriptions.values()):
            subscription.abandon()

    def seats(self) -> list[Seat]:
        return [seat for each in self._subscriptions.values() if (seat := each.seat())]

    def last_busy(self) -> float:
        now, subscriptions = monotonic(), self._subscriptions.values()
        times = [now if s.turn.in_hand or s.turn.waiting else s.last_busy for s in subscriptions]
        return max(times, default=0.0)

    async def step_aside(self, tags: list[str]) -> None:
        """Returns once those subscriptions have left and new ones stand at the back."""
        leaving = [each for each in self._subscriptions.values() if each.tag in tags]
        for subscription in leaving:
            if subscription.is_active:
                self._place.say(f"stepping aside on '{subscription.queue.name}'")
            subscription.stop()

        def has_rejoined(old: Subscription) -> bool:
            new = self._subscriptions[old.queue.name]
            return new is not old and new.seat() is not None

        while not all(map(has_rejoined, leaving)) and not self.link.failure:
            self._joined.clear()
            await unless(self.link.ended, self._joined.wait())

    async def _stay_in_line(self, queue: Queue) -> None:
        place, link, failures = self._place, self.link, 0
        while not self._ending.is_set() and not link.failure:
            subscription = Subscription(place, self.fence, queue, next(self._numbers))
            self._subscriptions[queue.name] = subscription
            try:
                await subscription.serve(link, self._prefetch, self._on_joined)
                failures = 0
                if subscription.lost_to and not link.failure:
                    await self._check_after_loss(queue, subscription.lost_to)
            except Missing:
                cause = f"the queue '{queue.name}' was deleted"
                place.stop(Missing(cause, "Make it again with `sacctl declare`."))
            except Unreachable as failure:
                if not link.failure:
                    failures += 1
                    place.say(f"cannot subscribe yet: {failure.cause}")
                    await unless(self._ending, asyncio.sleep(reconnect_pause(failures)))
            except SacctlError as failure:
                place.stop(failure)

    async def _check_after_loss(self, queue: Queue, loss: SacctlError) -> None:
        # A consumer timeout is a 406 before 4.3, and a cancel since.
        if not isinstance(loss, Unreachable | Conflict):
            raise loss
        self._place.say(f"lost '{queue.name}', and will rejoin: {loss.cause}")
        await self.link.counts(queue.name)
        # It may have been deleted and declared again as another kind.
        alone = Job(target_of(queue.name, None), [queue])
        await inspect(self._place.broker, self.link, self._place.options, alone)

    def _on_joined(self) -> None:
        self._joined.set()
        self._unannounced -= 1
        if not self._unannounced and not any(s.is_active for s in self._subscriptions.values()):
            self._place.say(f"waiting on '{self._job.target.name}' (prefetch {self._prefetch})")

    def _is_working(self) -> bool:
        return bool(self._place.processes) and any(
            each.is_active and each.turn.phase is not Phase.OVER
            for each in self._subscriptions.values()
        )

    def _on_renewed(self, expires: float) -> None:
        if self._place.processes:
            self._place.processes.kill_at(expires)
        for subscription in list(self._subscriptions.values()):
            subscription.resume()
