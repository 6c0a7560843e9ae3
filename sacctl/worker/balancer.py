"""Balances a group's partitions, and makes a worker that cannot work give way to a standby.

The worker with the lowest id balances, with the same requests as `sacctl rebalance`. If two do it
at once, they only repeat each other's moves, and the broker still allows only one active consumer.
"""

import asyncio
from collections.abc import Callable

from sacctl.base.text import Say, counted
from sacctl.broker.control_exchange import Asker
from sacctl.host.clock import clock, monotonic
from sacctl.rabbit.protocol import Ask
from sacctl.rabbit.queues import Target
from sacctl.roles.moves import carry_out, is_steady, keep_standbys_last, members_of, plan
from sacctl.worker.dispatcher import Dispatcher
from sacctl.worker.logic.events import AskedAside
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.worker import Worker

ROUND = 0.5
ANSWER_TIMEOUT = 0.5
TAKE_OVER_AFTER = 2.5
"""A worker starts balancing after this long without a question from one with a lower id."""
SILENCE_PATIENCES = 3
"""The wait for a worker that has missed a round, in answer timeouts."""
MOVE_PATIENCES = 6
"""The wait for a move, in answer timeouts. A slower worker still steps aside when it is done."""
FITNESS_ROUND = 1.0


class Balancer:
    def __init__(self, worker_id: str, get_asker: Callable[[], Asker | None], say: Say) -> None:
        self._id = worker_id
        self._get_asker = get_asker
        self._say = say
        self._quiet_until = 0.0

    def heard(self, question: Ask) -> None:
        if question.balancer is not None and question.balancer < self._id:
            self._quiet_until = monotonic() + TAKE_OVER_AFTER

    async def run(self, target: Target) -> None:
        before: set[str] = set()
        while True:
            await asyncio.sleep(ROUND)
            asker = self._get_asker()
            if not asker or not asker.usable or monotonic() < self._quiet_until:
                before = set()
                continue
            patience = asker.patience(ANSWER_TIMEOUT)
            answers = await asker.ask([target.name], Ask(self._id), None, patience)
            heard = {answer.report.worker.id for answer in answers}
            if before - heard:  # A worker on a busy host must not look like one that left.
                longer = SILENCE_PATIENCES * patience
                answers = await asker.ask([target.name], Ask(self._id), before | heard, longer)
            members = members_of(target, answers)
            present = {member.report.worker.id for member in members}
            unchanged, before = present == before, present
            if not unchanged or self._id != min(present, default=None):
                continue
            if not is_steady(target, members):
                continue
            if moves := plan(target, members):
                workers = counted(len(members), "worker")
                self._say(f"balancing: moving {counted(len(moves), 'partition')} among {workers}")
                await carry_out(asker, target, members, moves, MOVE_PATIENCES * patience)
            else:
                await keep_standbys_last(asker, target, members, MOVE_PATIENCES * patience)


async def give_way_while_unfit(worker: Worker, dispatcher: Dispatcher, say: Say) -> None:
    """Step aside while our handler or service is down. In a group, the balancer sees to that.

    Each rejoin returns the unacked messages, so when all workers are down, the active one stays.
    """
    has_tried_blindly = False
    while True:
        await asyncio.sleep(FITNESS_ROUND)
        if (trouble := worker.lasting_trouble(clock())) is None:
            has_tried_blindly = False
            continue
        for each in list(worker.subscriptions.values()):
            if (
                each.is_leaving
                or each.is_near_limit
                or each.pause.is_paused
                or not each.has_messages
            ):
                continue
            is_one_fit = await _is_a_standby_fit(dispatcher, each)
            # With no control channel nobody can be asked, so a standby gets one chance.
            if is_one_fit or (is_one_fit is None and not has_tried_blindly):
                has_tried_blindly = True
                say(f"letting a standby try, as this worker cannot work: {trouble}")
                dispatcher.report(AskedAside(frozenset([each.tag])))


async def _is_a_standby_fit(dispatcher: Dispatcher, ours: Subscription) -> bool | None:
    asker = dispatcher.control.asker
    if not (asker and asker.usable):
        return None
    answers = await asker.ask(ours.topics, Ask(), None, asker.patience(0.3))
    seats = (answer.seat(ours.queue) for answer in answers if answer.report.trouble is None)
    return any(seat and seat.tag != ours.tag and not seat.leaving for seat in seats)
