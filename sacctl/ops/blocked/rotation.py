"""Giving back what may be only the front of a quorum queue's returned messages, in order.

Each nack sends one to the back of that list and brings the next. Going round it like this shows its
length, and the role stays ours throughout, so no standby can get in between.
"""

from collections import deque

from sacctl.broker.arrivals import Arrivals
from sacctl.broker.link import Channel
from sacctl.core.messages import Delivery
from sacctl.core.working.returns import times_returned

PATIENCE = 2.0


async def turn_until_the_end_is_held(
    channel: Channel, batch: Arrivals, held: list[Delivery]
) -> None:
    """Closing the channel then puts the list's end behind its front again."""
    hand, given_back = deque(held), set[tuple[int, int]]()

    async def step() -> Delivery | None:
        oldest = hand.popleft()
        given_back.add((oldest.fingerprint, times_returned(oldest) or 0))
        batch.deliveries.clear()
        channel.give_back(oldest.tag)
        if not await batch.reaches(1, PATIENCE) or times_returned(batch.deliveries[0]) is None:
            return None  # It has expired, with all before it.
        hand.append(batch.deliveries[0])
        return hand[-1]

    length = len(held)
    while came := await step():
        # No later message can pass for the first to come round, as none was returned more often.
        if (came.fingerprint, (times_returned(came) or 0) - 1) in given_back:
            for _ in range(length - 1):
                if not await step():
                    break
            return
        length += 1
