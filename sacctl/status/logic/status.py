"""A queue's status, as `status --json` shows it."""

import re
from typing import Literal

import msgspec

from sacctl.base.text import counted
from sacctl.rabbit.findings import Finding
from sacctl.rabbit.markers import Pause
from sacctl.rabbit.protocol import OUR_TAGS, PAUSE_TAG, HeldKey, InHand, Loss
from sacctl.rabbit.statistics import Channelless

QueueState = Literal["active", "no-consumers", "no-active", "unconfirmed", "not-sac"]

UNSERVED = "no-consumers", "no-active"
"""The states in which it is known that no consumer is active."""
BLOCKED = "retrying", "stuck", "crash-loop"
"""The codes of the findings which mean that a queue's first message blocks the rest."""
_MADE_UP_TAG = re.compile(r"amq\.ctag-.+|ctag[0-9]+\.[0-9a-f]{32}")
"""The random tags of RabbitMQ itself, and of pika and aio-pika, which tell a person nothing."""


class Consumer(msgspec.Struct, frozen=True):
    name: str
    tag: str
    host: str | None
    pid: int | None
    peer: str | None
    prefetch: int | None
    priority: int = 0
    auto_ack: bool = False
    connection: str | None = None
    connection_name: str | None = None
    worker_id: str | None = None
    """Set for a sacctl worker."""
    answers: bool | None = None
    """Whether the consumer answered. None unless it is a sacctl worker and was asked."""
    in_hand: InHand | None = None
    standing: Literal["regular", "standby", "aside"] | None = None
    """The worker's rank. Set only for a worker that answers."""
    channel: str | None = None
    kind: Channelless | None = None
    trouble: str | None = None
    """Why a worker's own handler or service cannot take messages."""
    holds: bool | None = None
    """Whether a worker has `--hold`. None unless it is a worker that answers."""
    timed_out: bool | None = False
    """Whether a standby has passed the consumer timeout, and still hangs. None if not known."""

    @property
    def has_no_channel(self) -> bool:
        """Whether the consumer never has a channel, unlike one too new to have it listed."""
        return self.kind is not None

    @property
    def is_fit(self) -> bool:
        """Whether nothing is known that would keep this standby from taking over."""
        return self.answers is not False and not (self.trouble or self.timed_out)

    @property
    def identity(self) -> str | None:
        """An id that lasts as long as the consumer does. None if the API shows too little.

        Many libraries give every process the same tags, so a tag alone says nothing.
        """
        place = self.channel or self.connection
        return self.worker_id or (place and f"{place} {self.tag}")

    @property
    def process_label(self) -> str:
        """The process's name for people. The address tells apart those that share a name."""
        if self.worker_id:
            return self.name
        if self.tag == PAUSE_TAG:
            return self.tag
        if self.kind == "amqp-1.0":
            return f"AMQP 1.0 link {self.tag}"
        if self.peer and not self.connection_name and _MADE_UP_TAG.fullmatch(self.tag):
            return self.peer
        return (self.connection_name or self.name) + (f"@{self.peer}" if self.peer else "")

    @property
    def label(self) -> str:
        """The consumer's name for people, with its channel's number unless that is 1."""
        number = None if self.worker_id else re.search(r" \((?!1\))([0-9]+)\)$", self.channel or "")
        return self.process_label + (f"/{number[1]}" if number else "")

    def is_on(self, host: str) -> bool:
        """`host` is a worker's host name, or an address with or without its port."""
        address = (self.peer or "").rpartition(":")[0]
        return host in (self.host, self.peer, address, address.strip("[]"))

    def is_called(self, name: str) -> bool:
        others = () if self.worker_id else (self.connection_name, self.process_label, self.label)
        return name == self.name or name in others or name == f"{self.tag}@{self.peer}"


class Held(msgspec.Struct, frozen=True):
    """The messages that wait in `QUEUE.held`, or may. Only a worker can tell their keys."""

    keys: list[HeldKey] = []
    """The held keys that are known, oldest first. A long key is shortened."""
    is_whole: bool = False
    """Whether `keys` lists every held key, and each in full."""
    key_count: int | None = None
    messages: int | None = None
    """The count is approximate while `key_count` is None."""
    size: int | None = None
    oldest_age: float | None = None
    doubt: str | None = None
    """Why it is not sure that anything is held."""
    causes: dict[str, int] | None = None
    """How many keys are held for each cause."""
    loss: Loss | None = None

    @property
    def amount(self) -> str:
        if self.messages is None:
            return "an unknown number of messages"
        if self.key_count is None:
            return f"about {counted(self.messages, 'message')} of unknown keys"
        return f"{counted(self.messages, 'message')} of {counted(self.key_count, 'key')}"


class Status(msgspec.Struct, frozen=True):
    name: str
    vhost: str
    type: str | None
    state: QueueState
    ready: int | None = None
    unacked: int | None = None
    active: Consumer | None = None
    standbys: list[Consumer] = []
    """Every known consumer that is not shown to be active."""
    findings: list[Finding] = []
    next: str | None = None
    unlisted: int | None = 0
    """How many consumers the broker counts but no source names. None if they are not counted."""
    evidence: list[str] = []
    waiting_for: str | None = None
    not_asked: str | None = None
    """Why the queue's workers could not be asked."""
    unknown: list[str] = []
    """What could not be learnt, and why."""
    parked: int | None = None
    group: str | None = None
    publish_rate: float | None = None
    ack_rate: float | None = None
    likely: Consumer | None = None
    """Who seems to be active, while the state is `unconfirmed`."""
    doubt: str | None = None
    """Why the queue cannot be called healthy, even if it has no finding."""
    oldest_age: float | None = None
    """The age of the oldest message that is not acked, in seconds."""
    consumer_group: str | None = None
    """A stream has a status for each of its groups."""
    lag: int | None = None
    """How many of a stream's messages have not been sent to the group's active consumer."""
    held: Held | None = None
    """None if surely nothing is held. No other field counts held messages."""
    holds_for: str | None = None
    """For a `QUEUE.held`, the queue whose keys it holds."""
    as_of: float | None = None
    """The Unix time at which, or after which, `state` and `active` are known to have held."""
    counts_as_of: float | None = None
    """The same for `ready` and `unacked`. None if their age is not known."""
    dead_letters: int | None = None
    """How many messages wait in the `dead_letter_queues`, which other queues may share."""
    dead_letter_queues: list[str] | None = None
    delivery_limit: int | None = None
    paused: Pause | None = None

    @property
    def key(self) -> tuple[str, str, str | None]:
        return self.vhost, self.name, self.consumer_group

    @property
    def topics(self) -> list[str]:
        return [self.name, self.group] if self.group else [self.name]

    @property
    def title(self) -> str:
        return self.name if self.consumer_group is None else f"{self.name} ({self.consumer_group})"

    @property
    def backlog(self) -> int | None:
        return self.lag if self.type == "stream" else self.ready

    @property
    def is_undecided(self) -> bool:
        return self.state == "unconfirmed" or self.doubt is not None

    @property
    def consumers(self) -> list[Consumer]:
        return [self.active, *self.standbys] if self.active else self.standbys

    @property
    def regulars(self) -> list[Consumer]:
        """The user's own consumers, without the subscriptions of sacctl's commands."""
        return [each for each in self.consumers if each.tag not in OUR_TAGS]

    @property
    def is_holding(self) -> bool:
        """Whether messages are known to be held."""
        return self.held is not None and self.held.doubt is None

    @property
    def live_standbys(self) -> int:
        """A lower bound on the number of standbys that could take over."""
        willing = (each for each in self.standbys if not (self.is_holding and each.holds is False))
        fit = sum(each.is_fit and each.tag not in OUR_TAGS for each in willing)
        # The first of those behind a pause is no standby, as it gets the role afterwards.
        return max(0, fit + (self.unlisted or 0) - self.is_role_paused)

    @property
    def is_role_paused(self) -> bool:
        """Whether `sacctl pause` has the active role."""
        return self.active is not None and self.active.tag == PAUSE_TAG

    @property
    def has_only_a_pause(self) -> bool:
        return self.is_role_paused and not self.regulars and self.unlisted == 0

    @property
    def gravity(self) -> int:
        """0 with nothing worse than a note, 1 with a warning, 2 with a critical finding."""
        return max((finding.gravity for finding in self.findings), default=0)


def worst_first(statuses: list[Status]) -> list[Status]:
    return sorted(
        statuses, key=lambda s: (-s.gravity, not s.is_undecided, s.vhost, by_number(s.title))
    )


def by_number(name: str) -> str:
    """A key that sorts g.2 before g.10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
