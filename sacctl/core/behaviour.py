"""What one queue does on one version of RabbitMQ, as far as that is known."""

from dataclasses import dataclass
from enum import Enum
from typing import Final

from sacctl.core.queues import DISCONNECTED_TIMEOUT, NEVER_REACHED, QUORUM_ARGUMENTS, Queue, Version

DEFAULT_DELIVERY_LIMIT = 20
DEFAULT_CONSUMER_TIMEOUT = 1800.0
SPLIT_HORIZON = 30.0
"""A cluster keeps a silent node's consumers for 45 s at least, at the default `net_ticktime`."""
UNCONFIRMED_ACKS = 16
"""A channel holds back its acks to a quorum queue beyond 32 in flight, and drops them on close."""


class Unknown(Enum):
    UNKNOWN = "unknown"


UNKNOWN: Final = Unknown.UNKNOWN


@dataclass(frozen=True)
class Behaviour:
    """A queue of unknown type counts as a quorum queue wherever that is the more careful guess."""

    queue: Queue
    version: Version

    @property
    def may_be_quorum(self) -> bool:
        return self.queue.type != "classic"

    @property
    def has_priorities(self) -> bool:
        """Whether a consumer with a higher `x-priority` goes first, and pre-empts."""
        return self.queue.type == "quorum" and self.version >= (4,)

    @property
    def delivery_limit(self) -> int | Unknown | None:
        """How many returns a message survives. None if it is never dropped."""
        if self.may_be_quorum and not self.queue.policy_is_known:
            return UNKNOWN
        return self.visible_delivery_limit

    @property
    def visible_delivery_limit(self) -> int | None:
        """The same, by those settings that could be read."""
        if not self.may_be_quorum:
            return None
        limits = self.queue.values_of("delivery-limit")
        if self.version >= (4,):
            limits = [n for n in limits if n >= 0] if limits else [DEFAULT_DELIVERY_LIMIT]
        limit = min(limits, default=NEVER_REACHED)
        return max(limit, 0) if limit < NEVER_REACHED // 2 else None

    def own_timeout(self, prefetch: int) -> float | None:
        """The consumer timeout, where a worker has to apply it in the broker's place.

        4.3 returns only the expired messages, and lets later ones overtake the rest.
        """
        if self.version < (4, 3) or not self.may_be_quorum or prefetch == 1:
            return None
        milliseconds = self.queue.setting("consumer-timeout")
        return DEFAULT_CONSUMER_TIMEOUT if milliseconds is None else milliseconds / 1000

    def may_drop_acks(self, prefetch: int) -> bool:
        return self.may_be_quorum and not 0 < prefetch <= UNCONFIRMED_ACKS

    def lease_term(self, heartbeat: int) -> float:
        """Shorter than each of the times after which the broker replaces a consumer.

        It drops a silent client after two to three heartbeats. A quorum queue also gives up a
        consumer whose node it has lost, after its disconnected timeout.
        """
        timeouts = self.queue.values_of("consumer-disconnected-timeout")
        if self.may_be_quorum and not self.queue.policy_is_known:
            timeouts.append(QUORUM_ARGUMENTS[DISCONNECTED_TIMEOUT])
        return min(1.5 * heartbeat, SPLIT_HORIZON, *(0.75 * ms / 1000 for ms in timeouts))
