"""Which partitions should move to which workers."""

from collections import Counter
from collections.abc import Mapping, Sequence

from sacctl.rabbit.protocol import Answer, first_in_line


def owner_of(queue: str, answers: Sequence[Answer]) -> str | None:
    """The worker that holds a partition: the one it last delivered to, else the first in line.

    On an idle partition this is an inference. It is fit for balancing, where a mistake costs
    only speed, and is never shown as the active consumer.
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


def is_changing_hands(queue: str, answers: Sequence[Answer]) -> bool:
    """Whether the queue's owner has been asked to step aside, and is still finishing."""
    return any(seat.leaving for answer in answers if (seat := answer.seat(queue)))


def time_in_hand(queue: str, answers: Sequence[Answer]) -> float:
    seats = (answer.seat(queue) for answer in answers)
    return max((seat.in_hand.age for seat in seats if seat and seat.in_hand), default=0.0)


def takers(answers: Sequence[Answer]) -> list[str]:
    """The workers that should hold partitions: standbys only when no other is left."""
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
    # The larger shares go to the workers that already hold the most partitions.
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


def standbys_ahead(queue: str, owner: str | None, answers: Sequence[Answer]) -> list[Answer]:
    """The `--standby` workers that would succeed to a partition before a regular one."""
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
