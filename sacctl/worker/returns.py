"""Leaving a quorum queue with part of its returned messages in hand, and keeping their order."""

from collections.abc import Callable

from sacctl.broker.arrivals import Arrivals
from sacctl.broker.link import Channel, Link
from sacctl.core.clock import clock
from sacctl.core.working.events import Proved
from sacctl.core.working.returns import LARGEST_PREFETCH, Rotation
from sacctl.core.working.turn import Turn

PATIENCE = 0.5


async def rotate_back(
    link: Link, own: Channel, turn: Turn, tag: str, on_proved: Callable[[Proved], None]
) -> None:
    """Close `own`, and go round the list until its head is in front again.

    Each subscription is in line before the one that it follows leaves. A standby gets in
    between, and that ends it. `x-priority` is no way past one: on 4.3, a consumer that closes while
    it is being pre-empted stays in line as a ghost, and wedges the queue.
    """
    rotation, holder = Rotation(list(turn.window.held.values())), own
    try:
        while 0 < rotation.wanted <= LARGEST_PREFETCH:
            began, leaving = clock(), holder
            holder = await link.channel()
            asked, batch = clock(), Arrivals(link)
            holder.receive(batch.add)
            try:
                await holder.commit_subscription(turn.queue, tag, rotation.wanted)
            finally:
                await leaving.close()
            on_proved(Proved(turn, asked, asked - began))
            if not await batch.reaches(rotation.wanted, PATIENCE + 2 * (asked - began)):
                return
            rotation.take(batch.deliveries)
    finally:
        await holder.close()
