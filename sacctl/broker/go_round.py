"""Going round a quorum queue's returned messages, so that leaving keeps their order."""

import asyncio
from collections import deque
from collections.abc import Callable

from sacctl.broker.arrivals import Arrivals
from sacctl.broker.link import Channel, Link
from sacctl.host.clock import clock
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.returns import Circuit, Lap

PATIENCE_IN_LINE, PATIENCE_WITH_ROLE = 0.5, 2.0
"""A new subscription may be behind a standby, and then gets nothing."""
STANDBYS_MOVE = 0.2


async def go_round(
    channel: Channel,
    queue: str,
    tag: str,
    circuit: Circuit,
    on_step: Callable[[float], None] = lambda _: None,
    on_longer: Callable[[int], None] | None = None,
    may_stay: bool = False,
) -> list[Delivery] | None:
    """Return and retake messages until the list's end is held, and then close `channel`.

    `channel` must hold the circuit's messages at the start. If nacks show that those are the whole
    list, and it `may_stay`, it stays open, and their new deliveries are returned.

    `on_step` gets the start time of each step that the queue has committed. `on_longer` gets the
    list's length if that is more than was held, and standbys then have a moment to act on it.

    New subscriptions get `tag`, and no `x-priority`: on 4.3, a consumer that closes
    while it is being pre-empted stays in line as a ghost, and wedges the queue.
    """
    link, lap, hand = channel.link, Lap(circuit.held), deque(circuit.held)
    patience = PATIENCE_WITH_ROLE if circuit.by_nack else PATIENCE_IN_LINE
    stays = False
    try:
        while lap.wanted:
            asked, arrivals = clock(), Arrivals(link)
            if circuit.by_nack:
                channel.receive(arrivals.add)
                channel.give_back([hand.popleft() for _ in range(lap.wanted)][-1].tag)
            else:
                leaving, channel = channel, await link.channel()
                channel.receive(arrivals.add)
                try:  # The new subscription is in line before the old one leaves.
                    await channel.commit_subscription(queue, tag, lap.wanted)
                finally:
                    await leaving.close()
                on_step(asked)
            if not await arrivals.reaches(lap.wanted, patience + 2 * link.round_trip):
                break
            on_step(asked)
            hand += arrivals.deliveries if circuit.by_nack else ()
            lap.take(arrivals.deliveries)
        if on_longer and lap.length and lap.length > len(circuit.held):
            on_longer(lap.length)
            await let_standbys_move(link)
        if may_stay and circuit.by_nack and lap.length == len(circuit.held):
            stays = [each.fingerprint for each in hand] == [e.fingerprint for e in circuit.held]
    finally:
        if not stays:
            await channel.close()
    return list(hand) if stays else None


async def let_standbys_move(link: Link) -> None:
    """Keep the role while the standbys act on a notice, by leaving the line or rejoining it."""
    await asyncio.sleep(STANDBYS_MOVE + 8 * link.round_trip)
