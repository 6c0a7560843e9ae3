"""Proof that a queue still takes orders from our node. A node that is cut off answers all else."""

from collections.abc import Callable

from sacctl.broker.link import Link
from sacctl.core.clock import clock
from sacctl.core.working.events import Proved
from sacctl.core.working.turn import Turn


async def prove(
    link: Link,
    turn: Turn,
    tag: str,
    urgent: bool,
    is_wanted: Callable[[], bool],
    on_proved: Callable[[Proved], None],
) -> None:
    """A classic queue counts for itself. On a quorum queue, a majority commits a subscription.

    That one stands behind the turn's own, with the same prefetch, and leaves without a cancel. So
    even if it were promoted, it would do no more than a standby that leaves at once.
    """
    began = clock()
    async with link.borrowed() as channel:
        asked = clock()
        round_trip = asked - began
        if not turn.behaviour.may_be_quorum:
            await channel.counts(turn.queue)
        # With no leader it counts none, and a subscription would then cost us the connection.
        elif (urgent or (await channel.counts(turn.queue)).consumers) and is_wanted():
            asked = clock()
            await channel.commit_subscription(turn.queue, tag, turn.prefetch)
        else:
            return
        on_proved(Proved(turn, asked, round_trip))
