"""How a queue behaves on each version of RabbitMQ."""

from typing import Any, Final

from msgspec import Struct

from sacctl.base.errors import CannotTell, Unknown
from sacctl.rabbit.queues import (
    DISCONNECTED_TIMEOUT,
    NEVER_REACHED,
    QUORUM_ARGUMENTS,
    Queue,
    Version,
)

NEWEST = (4, 3)
"""The version assumed where none is known, since the newest has the most hazards."""
_DEFAULT_DELIVERY_LIMIT = 20
DEFAULT_CONSUMER_TIMEOUT = 1800.0
SPLIT_HORIZON = 30.0
"""A cluster keeps a silent node's consumers for 45 s at least, at the default `net_ticktime`."""
_UNCONFIRMED_ACKS = 16
"""With over 32 commands in flight to a quorum queue, a channel buffers acks. A close drops them."""
_MOST_ORDERED_NACKS = 32
"""3.x keeps the messages of one nack in a map, which is in order only while it is this small."""
_USUAL_PRIORITY = 4
"""The priority that a quorum queue assumes for a message that has none."""
_ONLY_CLASSIC = "x-max-priority", "x-queue-mode", "x-queue-version", "x-queue-master-locator"
UNKNOWN: Final = Unknown(CannotTell("the queue's policy cannot be read"))


def breaks_on_late_bindings(version: Version) -> bool:
    """Whether a binding that arrives just after its exchange was deleted can do lasting harm.

    On 4.3.6 it leaves an entry in Khepri that no client can remove, and with which no node boots.
    Before 4.3, removing the binding removes the entry.
    """
    return version >= (4, 3)


def passive_declare_needs_configure(version: Version) -> bool:
    """Earlier releases check no permission, and later ones accept configure, write or read."""
    return version in ((4, 2, 6), (4, 3, 0))


def crashes_on_missing(version: Version, name: str) -> bool:
    """Whether the broker closes the connection instead of reporting this name as not found."""
    return (3, 12) <= version < (4, 0, 5) and max(name, default="") > "\xff"


class Behaviour(Struct, frozen=True):
    """A queue of unknown type counts as a quorum queue wherever that is the more careful guess."""

    queue: Queue
    version: Version

    @property
    def may_be_quorum(self) -> bool:
        return self.queue.type not in ("classic", "stream")

    @property
    def has_priorities(self) -> bool:
        """Whether a consumer with a higher `x-priority` goes first, and pre-empts."""
        return self.may_be_quorum and self.version >= (4,)

    def priority_class(self, priority: int | None) -> int:
        """Messages of one class keep their order, whatever their `priority` properties."""
        most = self.queue.arguments.get("x-max-priority")
        if not self.version or self.queue.type is None:
            return -1 if priority is None else priority  # Any two may differ.
        if type(most) is int:
            return min(priority or 0, max(most, 1) if self.version >= (3, 13, 4) else most)
        if not self.may_be_quorum or self.version < (4,):
            return 0
        priority = _USUAL_PRIORITY if priority is None else priority
        return min(priority, 31) if self.version >= (4, 3) else int(priority > _USUAL_PRIORITY)

    @property
    def leaves_ghosts(self) -> bool:
        """Whether a pre-empted consumer stays registered if it closes with a message unacked."""
        return self.has_priorities and self.version >= (4, 3)

    @property
    def khepri_moves_keys(self) -> bool:
        """Before 4.3 a group's exchange trusts the order of its bindings, which Khepri loses."""
        return (3, 13) <= self.version < (4, 3)

    @property
    def is_mirrored(self) -> bool:
        """Whether a policy gives a classic queue more than one copy. 4.0 removed mirroring."""
        if self.queue.type != "classic" or self.version >= (4,):
            return False
        # `ha-params` is a number of copies or a list of nodes.
        sizes = [len(n) if isinstance(n, list) else n for n in self.queue.by_policies("ha-params")]
        return "all" in self.queue.by_policies("ha-mode") or any(size != 1 for size in sizes)

    @property
    def delays_returns(self) -> bool:
        """Whether delayed retry makes a returned message wait while later ones are delivered."""
        is_on = self.setting("delayed-retry-type") not in (None, "disabled")
        return is_on and (bool(self.setting("delayed-retry-min")) or not self.queue.policy_is_known)

    def refuses(self, argument: str) -> bool:
        """Whether the broker refuses this argument on a new queue of this type."""
        if self.may_be_quorum:
            return argument in _ONLY_CLASSIC
        if argument in ("x-consumer-timeout", "x-queue-master-locator"):
            return self.version >= (4, 3)
        return argument == "x-queue-leader-locator" and self.version < (4,)

    def refuses_in_policy(self, key: str) -> bool:
        """Whether a new policy cannot have this key, though one from before an upgrade can."""
        if key.startswith("ha-"):
            return self.version >= (4,)
        return key == "queue-master-locator" and self.version >= (4, 3)

    def setting(self, name: str) -> Any:
        """The value in force among argument, policy and operator policy, by RabbitMQ's rules."""
        if self._ignores(name):
            return None
        argument, policies = self.queue.arguments.get(f"x-{name}"), self.queue.by_policies(name)
        if name in ("overflow", "delayed-retry-type") and self.may_be_quorum:
            return next(iter(policies), argument)
        if name == "overflow" or name.startswith("dead-letter-"):
            return next(iter(policies), None) if argument is None else argument
        if name == "expires" and policies and self.may_be_quorum and self.version < (4,):
            return min(policies)
        return min(self.queue.values_of(name), default=None)

    def _ignores(self, name: str) -> bool:
        if name.startswith("delayed-retry-"):
            return not self.may_be_quorum or self.version < (4, 3)
        return name == "consumer-timeout" and self.version < (3, 12)

    @property
    def drops_head(self) -> bool | Unknown:
        """Whether a length limit makes room by taking the oldest message out."""
        queue = self.queue
        # A quorum queue ignores reject-publish-dlx.
        refusing = ["reject-publish", *([] if self.may_be_quorum else ["reject-publish-dlx"])]
        if not queue.policy_is_known and (
            self.may_be_quorum or "x-overflow" not in queue.arguments
        ):
            return UNKNOWN
        is_limited = bool(queue.values_of("max-length") + queue.values_of("max-length-bytes"))
        return is_limited and self.setting("overflow") not in refusing

    @property
    def delivery_limit(self) -> int | Unknown | None:
        """How many returns a message survives. None if it is never dropped."""
        if self.may_be_quorum and not self.queue.policy_is_known:
            return UNKNOWN
        return self.visible_delivery_limit

    @property
    def visible_delivery_limit(self) -> int | None:
        """The delivery limit, going only by the settings that could be read."""
        if not self.may_be_quorum:
            return None
        limits = self.queue.values_of("delivery-limit")
        if self.version >= (4,):
            limits = [n for n in limits if n >= 0] if limits else [_DEFAULT_DELIVERY_LIMIT]
        limit = min(limits, default=NEVER_REACHED)
        return max(limit, 0) if limit < NEVER_REACHED // 2 else None

    def nacks_keep_order(self, count: int) -> bool:
        """Whether one nack of `count` messages puts them on the list of returns, in order.

        With no delivery limit at all, a quorum queue puts them behind all other messages. Before
        4.0.5, a queue from 3.x may not have been given the default limit yet.
        """
        if self.delays_returns or (self.version < (4,) and count > _MOST_ORDERED_NACKS):
            return False
        if limits := self.queue.values_of("delivery-limit"):
            return any(limit > 0 for limit in limits)
        return self.delivery_limit == _DEFAULT_DELIVERY_LIMIT and self.version >= (4, 0, 5)

    def is_nearly_full(self, ready: int | None, size: int | None) -> bool:
        """Whether one more message may push the oldest out. The size in bytes may be old."""
        most, largest = self.setting("max-length"), self.setting("max-length-bytes")
        return self.drops_head is True and (
            (most is not None and (ready is None or ready >= most))
            or (largest is not None and (size is None or 2 * size >= largest))
        )

    @property
    def queue_keeps_timeout(self) -> bool:
        """Whether the queue applies the consumer timeout, and lets a subscription choose its own.

        It then returns only the expired messages, and lets later ones overtake the rest. Before
        4.3, the consumer's channel applies it, and closes.
        """
        return self.may_be_quorum and self.version >= (4, 3)

    @property
    def without_timeout(self) -> dict[str, Any]:
        """A subscription's arguments that turn the timeout off, where it would reorder."""
        return {"x-consumer-timeout": NEVER_REACHED} if self.queue_keeps_timeout else {}

    @property
    def counts_nacks(self) -> bool:
        """Whether a nack counts towards the delivery limit."""
        return self.version < (4, 3)

    @property
    def sets_consumer_timeout(self) -> bool:
        return self.setting("consumer-timeout") is not None

    @property
    def consumer_timeout(self) -> float | None:
        """In seconds. The broker's configuration may set another, which no client can read."""
        if self.version >= (4, 3) and not self.may_be_quorum:
            return None
        milliseconds = self.setting("consumer-timeout")
        return DEFAULT_CONSUMER_TIMEOUT if milliseconds is None else milliseconds / 1000

    def may_drop_acks(self, prefetch: int) -> bool:
        return self.may_be_quorum and not 0 < prefetch <= _UNCONFIRMED_ACKS

    def lease_term(self, heartbeat: int) -> float:
        """How long a worker may trust that it is active: less than the broker takes to replace it.

        RabbitMQ drops a silent client after two to three heartbeats. A quorum queue also gives up a
        consumer whose node it has lost, after its disconnected timeout.
        """
        timeouts = self.queue.values_of("consumer-disconnected-timeout")
        if self.may_be_quorum and not self.queue.policy_is_known:
            timeouts.append(QUORUM_ARGUMENTS[DISCONNECTED_TIMEOUT])
        return min(1.5 * heartbeat, SPLIT_HORIZON, *(0.75 * ms / 1000 for ms in timeouts))
