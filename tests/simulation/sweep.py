"""Runs a command once for each of its requests and each way in which that request can go wrong.

A first run lists the requests. A second one forks at each, so that what came before is not
repeated. To follow one failure, give its step and fault to `run_with_fault`.
"""

import asyncio
import gc
import os
import re
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from sacctl.rabbit.protocol import EXCHANGE
from tests.simulation.lab import Lab
from tests.simulation.rabbit.api import refusal
from tests.simulation.rabbit.node import Refusal
from tests.simulation.world import Interference

SLOW_LEADER, SLOW_CHANNEL, SLOW_API = 2.5, 3.0, 40.0
_NEEDS_NO_PERMISSION = "Channel", "Confirm", "Basic.Qos", "Basic.Ack", "Basic.Nack", "Basic.Cancel"


@dataclass
class Job:
    """A command, and what has to hold after it. A scenario sets the scene and returns one."""

    command: str
    claim: Callable = None
    """Asserts what an exit code of 0 says has happened. None if the command has to refuse."""
    homes: dict = field(default_factory=dict)
    """For each prefix of messages' names, the only queues in which they may be, or be handled."""
    at_question: Callable = lambda: None
    afterwards: Callable = lambda: None
    """Asserts what has to hold however the command ended."""


class Faulty(Interference):
    """Names each request, and lets `choose` pick a fault for it."""

    def __init__(self, job, choose):
        self.has_struck = False
        self._job, self._choose, self._changes, self._seen = job, choose, 0, Counter()
        self._lasting = {}
        """A refusal, or a failing API, is the same when the request is made again."""

    def on_question(self):
        self._changes += 1
        self._job.at_question()

    def on_method(self, process, channel, method, carry_out):
        names = (
            getattr(method, key, None) for key in ("queue", "exchange", "source", "destination")
        )
        request = " ".join([method.NAME, *filter(None, names)])
        is_read = getattr(method, "passive", False) or method.NAME in ("Channel.Open", "Basic.Qos")
        request += " (passive)" * getattr(method, "passive", False)
        faults = ["fail", "delay", *["refuse"] * (not request.startswith(_NEEDS_NO_PERMISSION))]
        fault = self._fault_for(request, is_read, faults)
        queue = channel.node.queues.get(getattr(method, "queue", None))
        if fault == "fail":
            channel.connection.close("a fault")
        elif fault == "refuse":
            self._lasting[request] = fault
            kind, name = ("queue", queue.name) if queue else ("exchange", request.split()[1:2])
            channel.refuse(Refusal(403, f"access to {kind} '{name}' in vhost '/' refused"))
        elif fault == "delay" and not (queue and queue.is_quorum):
            channel.pause(SLOW_CHANNEL, carry_out)
        else:
            if fault == "delay":
                queue.slow_until = channel.node.now + SLOW_LEADER
            if fault == "kill":
                process.kill()
            carry_out()
            if fault == "no answer":
                channel.connection.close("a fault")

    async def on_http(self, process, method, path, carry_out):
        request = f"{method} {' '.join(path)}"
        fault = self._fault_for(request, method == "GET", ["fail", "delay", "refuse"])
        if fault in ("fail", "refuse"):
            self._lasting[request] = fault
            return (500, None) if fault == "fail" else refusal("Not administrator user")
        if fault == "delay":
            await asyncio.sleep(SLOW_API)
        answer = carry_out()
        if fault == "kill":
            process.kill()
        return (500, None) if fault == "no answer" else answer

    def _fault_for(self, request, is_read, faults):
        if self.has_struck:
            return self._lasting.get(request)
        # Workers are asked at every look, so that begins no new stage.
        self._changes += not is_read and request != f"Basic.Publish {EXCHANGE}"
        self._seen[self._changes, request] += 1
        step = self._changes, request, self._seen[self._changes, request]
        fault = self._choose(step, faults if is_read else [*faults, "no answer", "kill"])
        self.has_struck = fault is not None
        return fault


def run_with_fault(scenario, version, seed, step=None, fault=None):
    _run(scenario, version, seed, lambda this, _: fault if this == step else None)


def sweep(scenario, version, seed, is_wanted, most_failures):
    """Returns how many faults were tried, and what went wrong under which.

    A request that is repeated between two changes, as in a wait, is hit the first and last time.
    """
    repeats = defaultdict(list)
    _run(scenario, version, seed, lambda step, _: repeats[step[:2]].append(step))
    chosen = {step for steps in repeats.values() for step in (steps[0], steps[-1])}
    offered, tried, failures, report = 0, 0, [], None

    def fork_for_each(step, faults):
        nonlocal offered, tried, report
        for fault in faults if step in chosen else ():
            offered += 1
            if not is_wanted(offered) or len(failures) == most_failures:
                continue
            tried += 1
            reading, writing = os.pipe()
            loop = asyncio.get_running_loop()
            if (child := os.fork()) == 0:
                asyncio._set_running_loop(loop)  # A fork forgets it.
                gc.disable()  # A collection would copy every page.
                report = writing
                return fault
            os.close(writing)
            with open(reading) as pipe:
                said = pipe.read()
            if os.waitpid(child, 0)[1] or said:
                failures.append(f"{fault} at {step}: {said}")
        return None

    try:
        _run(scenario, version, seed, fork_for_each)
    except BaseException:
        if report is None:
            raise
        os.write(report, traceback.format_exc(-3)[-3000:].encode())
    finally:
        if report is not None:
            os._exit(0)
    return tried, failures


def _run(scenario, version, seed, choose):
    with closing(Lab(version, seed)) as lab:
        job = scenario(lab)
        faulty, before = Faulty(job, choose), _topology(lab)
        result = lab.run(job.command, code=None, interference=faulty)
        try:
            _judge(lab, job, result, before)
            assert faulty.has_struck or result.code == 0 or not job.claim, "it fails by itself"
        except AssertionError as error:
            error.add_note(f"It exited with {result.code}:\n{result.stderr[-900:]}")
            raise


def _judge(lab, job, result, before):
    assert not lab.node.dangling_bindings(), "a definitions export would not import"
    if result.code == 0 and job.claim:
        job.claim(result)
    if result.code and re.search("[Nn]othing was (changed|deleted)", result.stderr):
        assert _topology(lab) == before, "it says that nothing was changed"
    job.afterwards()
    assert not lab.lost, f"lost: {lab.lost}"
    assert result.code or job.claim, "it had to refuse"
    for queue in {*lab.node.queues, *lab.handled}:
        for name in *lab.bodies(queue), *lab.handled[queue]:
            homes = job.homes.get(name.rstrip("0123456789"), [queue])
            assert queue in homes or queue.startswith("sacctl."), f"{name} has gone to {queue}"


def _topology(lab):
    """The queues and bindings that are the user's."""
    queues = {name for name in lab.node.queues if not name.startswith("sacctl.")}
    return queues, [each for each in lab.node.bindings if not each.source.startswith("sacctl.")]
