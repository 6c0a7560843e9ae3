"""Deliveries that are taken one by one, in bounded memory however many the broker sends."""

from sacctl.broker.arrivals import Arrivals
from sacctl.broker.link import Channel
from sacctl.rabbit.messages import Delivery

MOST_BYTES = 4 * 2**20
OVERHEAD = 2000
"""Roughly what a message's decoded properties take, so that tiny ones count too."""


class Intake(Arrivals):
    """Pauses reading while too much is buffered, so it needs a connection of its own."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel.link)
        self._channel, self._transport = channel, channel.link.wire.transport
        self._bytes = 0

    def add(self, deliveries: list[Delivery]) -> None:
        super().add(deliveries)
        self._bytes += sum(map(_weight, deliveries))
        if self._bytes > MOST_BYTES:
            self._transport.pause_reading()

    async def next(self, patience: float) -> Delivery | None:
        """The next delivery, or None once nothing at all has arrived for `patience` seconds."""
        has_come = await self.reaches(1, patience)
        # The queue has taken our deliveries back, so copying one now would duplicate it.
        if self._channel.failure:
            raise self._channel.failure
        if not has_come:
            return None
        delivery = self.deliveries.pop(0)
        self._bytes -= _weight(delivery)
        if self._bytes <= MOST_BYTES:
            self._transport.resume_reading()
        return delivery

    def discard_rest(self) -> None:
        self._channel.receive(lambda _: None)
        self.deliveries.clear()
        self._transport.resume_reading()


def _weight(delivery: Delivery) -> int:
    return len(delivery.body) + 2 * len(delivery.wire_properties) + OVERHEAD
