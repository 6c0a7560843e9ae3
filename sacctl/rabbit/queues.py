"""Queues and groups: their names, arguments and policies, selecting them, and errors about them."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from sacctl.base.errors import BadUsage, NoSuchQueue, Unknown, WrongKind
from sacctl.base.text import counted, shell_line, suggestion

DEFAULT_QUEUE = "ordered-tasks"
SAC = "x-single-active-consumer"
TYPE = "x-queue-type"
DELIVERY_LIMIT = "x-delivery-limit"
DISCONNECTED_TIMEOUT = "x-consumer-disconnected-timeout"
PARTITIONS = "x-sacctl-partitions"
HASH_EXCHANGE = "x-modulus-hash"
PARKED_SUFFIX = ".parked"
HELD_SUFFIX, HOLDS_KEYS = ".held", "x-sacctl-holds-keys"
DRILL_PREFIX = "sacctl.drill."
REPLAY_PREFIX = "sacctl.replay."
MOST_PARTITIONS = 512

NEVER_REACHED = 2**31 - 1
"""A delivery limit that means "unlimited" everywhere: on 3.10, -1 drops at the first return."""
QUORUM_ARGUMENTS = {
    DELIVERY_LIMIT: NEVER_REACHED,
    # 4.3 otherwise waits a minute for a dead node. Workers fence themselves within 3/4 of this.
    DISCONNECTED_TIMEOUT: 10_000,
}

Version = tuple[int, ...]


@dataclass(frozen=True)
class Policy:
    name: str
    priority: int
    definition: dict[str, Any]
    pattern: str = field(default="", compare=False)


class Queue(Struct, frozen=True):
    name: str
    vhost: str
    type: str | None = None
    arguments: dict[str, Any] = {}
    policy: Policy | None = None
    operator_policy: Policy | None = None
    durable: bool = True
    auto_delete: bool = False
    policy_is_known: bool = True
    is_read_over_amqp: bool = False
    """If set, `arguments` may be incomplete: AMQP shows only those that the broker understands."""
    original: Policy | Unknown | None = None
    """Where `policy` is a copy that `fix` made, the user's policy that it outranks."""

    @property
    def is_stream(self) -> bool:
        return self.type == "stream"

    @property
    def is_sac(self) -> bool:
        """False for a stream, where the consumers themselves ask to form a SAC group."""
        return self.arguments.get(SAC) is True and not self.is_stream

    @property
    def group(self) -> str | None:
        """The name of the partitioned group that this queue belongs to."""
        group, dot, index = self.name.rpartition(".")
        count = self.arguments.get(PARTITIONS)
        marked = type(count) is int and 0 < count <= MOST_PARTITIONS
        return group if marked and dot and index.isascii() and index.isdigit() else None

    @property
    def is_for_parked(self) -> bool:
        return self.name.endswith(PARKED_SUFFIX)

    @property
    def holds_for(self) -> str | None:
        """The queue whose held keys wait in this one. A `.held` name alone does not show that."""
        is_ours = self.name.endswith(HELD_SUFFIX) and self.arguments.get(HOLDS_KEYS) is True
        return self.name.removesuffix(HELD_SUFFIX) if is_ours else None

    @property
    def topics(self) -> list[str]:
        """The names under which this queue's workers may listen for questions."""
        return [self.name, self.group] if self.group else [self.name]

    def by_policies(self, name: str) -> list[Any]:
        """The operator policy's value, and then the policy's."""
        policies = filter(None, (self.operator_policy, self.policy))
        return [policy.definition[name] for policy in policies if name in policy.definition]

    def values_of(self, name: str) -> list[int]:
        values = self.arguments.get(f"x-{name}"), *self.by_policies(name)
        return [value for value in values if isinstance(value, int)]


@dataclass(frozen=True)
class Selection:
    """Which queues to look at. With no names and no patterns, every SAC queue."""

    names: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    all_vhosts: bool = False

    def __post_init__(self) -> None:
        if self.names and self.all_vhosts:
            cause = "--all-vhosts lists queues, so it takes no QUEUE"
            raise BadUsage(cause, "Use --vhost instead.")

    @property
    def needs_list(self) -> bool:
        return bool(self.patterns) or not self.names

    @property
    def only_name(self) -> str | None:
        return self.names[0] if len(self.names) == 1 and not self.patterns else None

    def has_name_of(self, queue: Queue) -> bool:
        patterns = self.patterns or (() if self.names else ("*",))
        return any(
            n in self.names or any(fnmatchcase(n, p) for p in patterns) for n in queue.topics
        )


class Target(Struct, frozen=True):
    """What a name on the command line stands for: one queue, or a group's partitions."""

    name: str
    queues: tuple[str, ...]

    @property
    def is_group(self) -> bool:
        return self.queues != (self.name,)


def target_of(name: str, partitions: int | None) -> Target:
    if partitions is None:
        return Target(name, (name,))
    return Target(name, tuple(f"{name}.{index}" for index in range(partitions)))


def parked_name(queue: str) -> str:
    return check_name(queue + PARKED_SUFFIX)


def held_name(queue: str) -> str:
    return queue + HELD_SUFFIX


def short_digest(name: str) -> str:
    """Stands for a name of any length inside the name of one of sacctl's queues or exchanges."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def replay_name(queue: str) -> str:
    """The name of the exchange through which messages are sent back to that queue."""
    return f"{REPLAY_PREFIX}{short_digest(queue)}.local"


def check_name(name: str) -> str:
    """Refuse the names that RabbitMQ would change, or that its API cannot address."""
    if not name:
        problem = "is empty"
    elif len(name.encode()) > 255:
        problem = "is longer than 255 bytes"
    elif "\n" in name or "\r" in name:
        problem = "has a line break, which RabbitMQ would drop"
    elif name in (".", ".."):
        problem = "cannot be addressed in the management API"
    else:
        return name
    raise BadUsage(f"the queue name '{name}' {problem}", "Choose another name.")


def migration_advice(name: str, *options: str) -> str:
    names = name, f"{name}-v2"
    words = (*options, "--", *names) if name.startswith("-") else (*names, *options)
    return f"To move it without losing order: {shell_line('sacctl', 'migrate', *words)}"


def not_sac_error(name: str, consumers: int) -> WrongKind:
    competing = f" ({counted(consumers, 'consumer')} on it now)" if consumers else ""
    return WrongKind(
        f"queue '{name}' exists, but is not a single-active-consumer queue{competing}",
        "RabbitMQ cannot add that to an existing queue. Nothing was changed.",
        migration_advice(name),
    )


def stream_error(name: str, what: str = "stream") -> WrongKind:
    return WrongKind(
        f"'{name}' is a {what}, and this command does not work on streams",
        "Nothing was changed. `status`, `check`, `wait` and `exporter` show a stream's groups.",
    )


def refuse_stream(queue: Queue) -> None:
    if queue.is_stream:
        raise stream_error(queue.name)


def parse_version(text: str) -> Version:
    return tuple(int(part) for part in re.findall(r"[0-9]+", text)[:3])


def missing_error(name: str, vhost: str, known: Collection[str] = ()) -> NoSuchQueue:
    if numbered := sorted(each for each in known if re.fullmatch(rf"{re.escape(name)}\.\d+", each)):
        advice = (
            f"'{numbered[0]}' and its like are no group, as `sacctl declare --partitions` has not "
            "made them. Name each of those queues by itself."
        )
        return NoSuchQueue(name, vhost, advice)
    advice = "Check the name and the vhost, or make the queue with `sacctl declare`."
    return NoSuchQueue(name, vhost, suggestion(name, known) or advice)


def as_option(key: str, value: Any) -> list[str]:
    """A queue argument, as `declare` takes it."""
    return ["--arg", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]


def full_arguments(kind: str | None, extra: dict[str, Any]) -> dict[str, Any]:
    """All the arguments that a new queue of that type gets, including sacctl's defaults."""
    return ({TYPE: kind} if kind else {}) | (QUORUM_ARGUMENTS if kind == "quorum" else {}) | extra
