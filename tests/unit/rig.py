"""Drives a destination as the state machine does, with no broker."""

import asyncio
from math import inf

import pytest

from sacctl.host import loop
from sacctl.host.output import Output, open_log
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import Identity
from sacctl.worker.destinations.destination import Work
from sacctl.worker.destinations.log import RecordWriter
from sacctl.worker.dispatcher import open_destination
from sacctl.worker.logic.actions import Attempt, TurnId
from sacctl.worker.logic.events import AttemptEnded, DestinationStopped, Starting
from sacctl.worker.logic.options import Options

TAG = "ours"


class Rig:
    def __init__(self, settings):
        self._events, self._jobs = asyncio.Queue(), iter(range(1, 1000))
        self.said = []
        self._output = Output([] if settings else [open_log("log")])
        self._output.open(pytest.fail)
        options, report = Options("q", Identity("w", "h", 1, "0" * 8), **settings), self._report
        self.destination = open_destination(
            options, RecordWriter(self._output, report), report, self.said.append
        )
        if options.post:
            self.destination.set_deadline(inf)

    def _report(self, event):
        self._events.put_nowait(event)

    def call(self, method, *args):
        waiting, event = self._events.qsize(), getattr(self.destination, method)(*args)
        assert self._events.qsize() == waiting, "it reported before it had returned"
        if event:
            self._report(event)

    def give(self, body=b"x", headers=None, job=None, attempt=1):
        job = job or next(self._jobs)
        delivery = Delivery(job, False, "", "q", headers or {}, {}, b"", body, 0)
        self.give_all([delivery], job, attempt)
        return job

    def give_all(self, deliveries, job, attempt=1):
        origin = TurnId(TAG, "q", None, "t")
        self.call("take", Work(Attempt(origin, job, deliveries, attempt), "w", float(attempt)))

    async def next_event(self):
        while isinstance(event := await self._events.get(), Starting):
            pass
        return event

    async def outcome(self, body=b"x", headers=None, **again):
        job, event = self.give(body, headers, **again), await self.next_event()
        assert isinstance(event, AttemptEnded) and (event.tag, event.job) == (TAG, job)
        return event.outcome, event.reason

    async def stop(self, at_once):
        self.call("stop", TAG, at_once)
        assert await self.next_event() == DestinationStopped(TAG)


def run_scene(settings, scene):
    async def main():
        rig = Rig(settings)
        try:
            async with asyncio.timeout(60):
                return await scene(rig)
        finally:
            await rig.destination.close()

    return loop.run(main())


async def until(reached):
    while not reached():
        await asyncio.sleep(0.01)
