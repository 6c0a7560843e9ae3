"""Plan which partitions move to which workers, and move them by asking workers to step aside."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sacctl.broker.control_exchange import Asker
from sacctl.rabbit.protocol import Answer, StepAside, first_in_line
from sacctl.rabbit.queues import Target


@dataclass(frozen=True)
class Move:
    queue: str
    source: Answer | None
    successor: Answer


def members_of(target: Target, answers: Sequence[Answer]) -> list[Answer]:
    """The workers that serve the whole group and are in line on it now."""
    return [a for a in answers if a.report.group == target.name and a.report.seats]


def is_steady(target: Target, members: Sequence[Answer]) -> bool:
    """Whether all workers are subscribed to all partitions. Otherwise a plan would be wrong."""
    return all(len(member.report.seats) == len(target.queues) for member in members)


def plan(target: Target, members: Sequence[Answer]) -> list[Move]:
    by_id = {member.report.worker.id: member for member in members}
    # Partitions that are busy with a slow message sort first, and so stay. The others move faster.
    queues = sorted(
        target.queues,
        key=lambda q: (not _is_changing_hands(q, members), -int(_time_in_hand(q, members))),
    )
    owners = {queue: owner_of(queue, members) for queue in queues}
    return [
        Move(queue, by_id.get(owners[queue] or ""), by_id[to])
        for queue, to in plan_moves(owners, takers(members)).items()
        if not (_is_changing_hands(queue, members) or _may_expire(queue, members))
    ]


def owner_of(queue: str, answers: Sequence[Answer]) -> str | None:
    """The worker that has a partition: the one it last delivered to, else the first in line.

    On an idle partition this is a guess. That will do for balancing, where a mistake costs only
    speed, but it is never shown as the active consumer.
    """
    seated = [(a, seat) for a in answers if (seat := a.seat(queue)) and not seat.leaving]
    served = [
        (seat.delivered_ago, answer.report.worker.id)
        for answer, seat in seated
        if seat.delivered_ago is not None
    ]
    if served:
        return min(served)[1]
    first = first_in_line(seated)
    return first.report.worker.id if first else None


def _is_changing_hands(queue: str, answers: Sequence[Answer]) -> bool:
    """Whether the queue's owner has been asked to step aside, and is still finishing."""
    return any(seat.leaving for answer in answers if (seat := answer.seat(queue)))


def _time_in_hand(queue: str, answers: Sequence[Answer]) -> float:
    seats = (answer.seat(queue) for answer in answers)
    return max((seat.in_hand.age for seat in seats if seat and seat.in_hand), default=0.0)


def takers(answers: Sequence[Answer]) -> list[str]:
    """The workers that should have partitions: standbys only when no other is left."""
    best = min((answer.report.rank for answer in answers), default=0)
    return sorted(answer.report.worker.id for answer in answers if answer.report.rank == best)


def plan_moves(owners: Mapping[str, str | None], workers: Sequence[str]) -> dict[str, str]:
    """The fewest moves that leave the workers' shares within one of each other.

    Of one worker's partitions, those that come first in `owners` stay.
    """
    if not workers:
        return {}
    load = Counter(owner for owner in owners.values() if owner in workers)
    share, spare = divmod(len(owners), len(workers))
    # The larger shares go to the workers that already have the most partitions.
    ranked = sorted(workers, key=lambda worker: (-load[worker], worker))
    room = {worker: share + (rank < spare) for rank, worker in enumerate(ranked)}
    homeless = []
    for queue, owner in owners.items():
        if owner is not None and room.get(owner):
            room[owner] -= 1
        else:
            homeless.append(queue)
    places = [worker for worker in ranked for _ in range(room[worker])]
    return dict(zip(homeless, places, strict=True))


def _standbys_ahead(queue: str, owner: str | None, answers: Sequence[Answer]) -> list[Answer]:
    """The `--standby` workers that would take over a partition before a regular one."""
    waiting = [
        (answer.joined(seat), answer)
        for answer in answers
        if (seat := answer.seat(queue)) and answer.report.worker.id != owner and not seat.leaving
    ]
    return [
        answer
        for joined, answer in waiting
        if any(
            other.report.rank < answer.report.rank and joined[1] < at[0] for at, other in waiting
        )
    ]


def _may_expire(queue: str, members: Sequence[Answer]) -> bool:
    """Whether the partition has held messages that a move would return, and so let expire."""
    seats = (member.seat(queue) for member in members)
    return any(seat and seat.held_keys and seat.held_keys.may_expire for seat in seats)


async def carry_out(
    asker: Asker, target: Target, members: Sequence[Answer], moves: list[Move], timeout: float
) -> bool:
    """Send the other standbys to the back first, so that the successor follows the owner."""
    bystanders = {
        move.queue: [m for m in members if m is not move.source and m is not move.successor]
        for move in moves
    }
    owners = {move.queue: [move.source] for move in moves if move.source}
    topics = [target.name]
    if not await send_to_back(asker, topics, bystanders, timeout):
        return False
    return await send_to_back(asker, topics, owners, timeout)


async def keep_standbys_last(
    asker: Asker, target: Target, members: Sequence[Answer], timeout: float
) -> None:
    ahead = {q: _standbys_ahead(q, owner_of(q, members), members) for q in target.queues}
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
