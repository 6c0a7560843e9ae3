"""Moving partitions between workers, by graceful handover."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sacctl.broker.asker import Asker
from sacctl.rabbit.protocol import Answer, StepAside
from sacctl.rabbit.queues import Target
from sacctl.roles.balance import (
    is_changing_hands,
    owner_of,
    plan_moves,
    standbys_ahead,
    takers,
    time_in_hand,
)


@dataclass(frozen=True)
class Move:
    queue: str
    source: Answer | None
    successor: Answer


def members_of(target: Target, answers: Sequence[Answer]) -> list[Answer]:
    """The workers that serve the whole group and are in line on it now."""
    return [a for a in answers if a.report.group == target.name and a.report.seats]


def is_steady(target: Target, members: Sequence[Answer]) -> bool:
    """A worker that is between two subscriptions would make the plan wrong."""
    return all(len(member.report.seats) == len(target.queues) for member in members)


def plan(target: Target, members: Sequence[Answer]) -> list[Move]:
    by_id = {member.report.worker.id: member for member in members}
    # A long message cannot be hurried, so the other partitions move first, and do not wait.
    queues = sorted(
        target.queues,
        key=lambda q: (not is_changing_hands(q, members), -int(time_in_hand(q, members))),
    )
    owners = {queue: owner_of(queue, members) for queue in queues}
    return [
        Move(queue, by_id.get(owners[queue] or ""), by_id[to])
        for queue, to in plan_moves(owners, takers(members)).items()
        if not (is_changing_hands(queue, members) or _may_expire(queue, members))
    ]


def _may_expire(queue: str, members: Sequence[Answer]) -> bool:
    """Whether the partition has held messages that a move would return, and so let expire."""
    seats = (member.seat(queue) for member in members)
    return any(seat and seat.held_keys and seat.held_keys.may_expire for seat in seats)


async def carry_out(
    asker: Asker, target: Target, members: Sequence[Answer], moves: list[Move], timeout: float
) -> bool:
    """Bystanders go to the back first, so that the successor is next when the owner leaves."""
    bystanders = {
        move.queue: [m for m in members if m is not move.source and m is not move.successor]
        for move in moves
    }
    owners = {move.queue: [move.source] for move in moves if move.source}
    topics = [target.name]
    return await send_to_back(asker, topics, bystanders, timeout) and await send_to_back(
        asker, topics, owners, timeout
    )


async def keep_standbys_last(
    asker: Asker, target: Target, members: Sequence[Answer], timeout: float
) -> None:
    ahead = {q: standbys_ahead(q, owner_of(q, members), members) for q in target.queues}
    await send_to_back(asker, [target.name], ahead, timeout)


async def send_to_back(
    asker: Asker, topics: list[str], workers: Mapping[str, Sequence[Answer]], timeout: float
) -> bool:
    """Have these workers of each queue step aside. True if all did so in time."""
    requests: dict[str, StepAside] = {}
    for queue, answers in workers.items():
        for answer in answers:
            worker = answer.report.worker.id
            if seat := answer.seat(queue):
                requests.setdefault(worker, StepAside(worker, [])).tags.append(seat.tag)
    return all(
        await asyncio.gather(*(asker.step_aside(topics, r, timeout) for r in requests.values()))
    )
