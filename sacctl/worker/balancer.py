"""Workers spread a group's partitions among themselves.

The worker with the lowest id does it, with the same questions and orders as `sacctl rebalance`.
Two that do it at once only repeat each other, and SAC stays the only lock.
"""

import asyncio
from collections.abc import Callable

from sacctl.base.text import Say, counted
from sacctl.broker.asker import Asker
from sacctl.host.clock import monotonic
from sacctl.rabbit.protocol import Ask
from sacctl.rabbit.queues import Target
from sacctl.roles.moves import carry_out, is_steady, keep_standbys_last, members_of, plan

ROUND = 0.5
ANSWER_TIMEOUT = 0.5
SUCCESSION = 2.5
"""A worker starts balancing after this long without a question from one with a lower id."""
SILENCE_PATIENCES = 3
MOVE_PATIENCES = 6
"""The wait for a move, in answer timeouts. A slower worker still steps aside when it is done."""


class Balancer:
    def __init__(self, worker_id: str, get_asker: Callable[[], Asker | None], say: Say) -> None:
        self._id = worker_id
        self._get_asker = get_asker
        self._say = say
        self._quiet_until = 0.0

    def heard(self, question: Ask) -> None:
        if question.balancer is not None and question.balancer < self._id:
            self._quiet_until = monotonic() + SUCCESSION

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
