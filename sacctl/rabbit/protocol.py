"""How workers are named, what they are asked, and what they answer and tell each other."""

import re
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from sacctl.base.text import counted, shorten
from sacctl.rabbit.behaviour import SPLIT_HORIZON
from sacctl.rabbit.records import Record

_LABEL = re.compile(r"sacctl:(.+)@([^@:]*):([0-9]{1,10}):([0-9a-f]{8})(?:\.[0-9]+)?", re.DOTALL)
VISITOR_TAG = "sacctl-look"
"""The consumer tag of the brief subscriptions of `peek`, `park`, `replay` and `handover`."""
PAUSE_TAG = "sacctl-pause"
"""The consumer tag with which `pause` holds the active role."""
OUR_TAGS = VISITOR_TAG, PAUSE_TAG
LONGEST_NAME = 120
LONGEST_HOST = 64
EXCHANGE = "sacctl.control"
WORKER_PREFIX = "sacctl.worker."
REPLY_PREFIX = "sacctl.reply."
LARGEST_MESSAGE = 1024 * 1024
MOST_DEPARTURES = 100

REGULAR, STANDBY, ASIDE, UNFIT = range(4)
"""A worker's rank. Partitions go to the workers of the lowest rank that is present."""
HoldCause = Literal["failing", "throttled", "slow", "resuming", "untried", "missing"]
PauseStage = Literal["none", "finishing", "paused"]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=SPLIT_HORIZON)]
_WorkerId = Annotated[str, msgspec.Meta(max_length=8)]
_Prefetch = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Identity(msgspec.Struct, frozen=True):
    name: str
    host: str
    pid: int
    id: str
    """Eight random hex digits. Names may repeat, and so may pids in containers."""

    @property
    def label(self) -> str:
        return f"sacctl:{self.name}@{self.host}:{self.pid}:{self.id}"

    def tag(self, turn: int) -> str:
        """A new tag for each subscription, so that a stale one in the API is recognisable."""
        return f"{self.label}.{turn}"

    @property
    def proof_tag(self) -> str:
        """The tag of the brief subscriptions that renew a lease. Real ones count from 1."""
        return self.tag(0)


def is_proof_tag(tag: str) -> bool:
    return tag.endswith(".0") and parse_identity(tag) is not None


def parse_identity(label_or_tag: str) -> Identity | None:
    found = _LABEL.fullmatch(label_or_tag)
    return Identity(found[1], found[2], int(found[3]), found[4]) if found else None


class Ask(msgspec.Struct, tag="ask"):
    balancer: str | None = None
    """The id of the worker that asks in order to balance its group."""
    tries_service: bool = False
    """Whether a standby should first see that its service answers, and not only accepts."""
    rereads_pause: bool = False
    """Whether the worker should first look for the marker of a pause again."""


class StepAside(msgspec.Struct, tag="step-aside"):
    """Asks a worker to finish its current message, and resubscribe behind the standbys.

    It names subscriptions by tag, so a request that comes twice or late does nothing.
    """

    worker: str
    tags: list[str]
    stay_aside: bool = False
    come_back: bool = False


class NoteParked(msgspec.Struct, tag="note-parked"):
    """Note in the log that `park` has a confirmed copy of this message. One worker is asked."""

    worker: str
    id: str
    """A request that comes twice is noted once."""
    label: str
    record: Record
    """It has no body, since not every reader of the control channel may see messages."""
    body_digest: str
    held_key: str | None


class AcceptLoss(msgspec.Struct, tag="accept-loss"):
    """Go on although held messages are missing. A late request does not cover another loss."""

    worker: str
    tag: str


def digest_of(body: bytes) -> str:
    return sha256(body).hexdigest()


class Hello(msgspec.Struct, tag="hello"):
    """The sender has just opened its control channel, and needs to hear who is active."""

    newcomer: _WorkerId | None = None
    """The sender's id, if it wants a `Present` in reply."""


class Present(msgspec.Struct, tag="present"):
    """Tells a newcomer that its `Hello` has reached a live worker, not just a leftover queue."""


class Working(msgspec.Struct, tag="working"):
    """The sender is the active consumer of this queue, and may be handling messages."""

    queue: str
    tag: str
    worker: _WorkerId
    term: _Seconds
    """The sender's lease: how long it may go on after the broker last confirmed it as active."""
    round_trip: _Seconds


class Stopped(msgspec.Struct, tag="stopped"):
    """No handler is running for this subscription any more."""

    queue: str
    tag: str
    other: Working | None = None
    """Another worker that may still be handling messages, in case the wrong one was asked."""


class Takeover(msgspec.Struct, tag="takeover"):
    """Tells a predecessor that it has been replaced. It stops, and answers `Stopped`."""

    queue: str
    tag: str


class Promoted(msgspec.Struct, tag="promoted"):
    """A `Takeover` from a worker that does not know its predecessor. Any at work stops."""

    queue: str
    successor: str


class PrefetchInUse(msgspec.Struct, tag="holding"):
    """Up to `prefetch` messages may be returned at once, so standbys need that prefetch too."""

    queue: str
    prefetch: _Prefetch


class Lower(msgspec.Struct, tag="lower"):
    """No consumer needs a larger prefetch than this any more. Rejoin with it, in this order."""

    prefetch: _Prefetch
    line: list[str]


class AtLimit(msgspec.Struct, tag="at-limit"):
    """A message has few returns left, so standbys have to unsubscribe."""

    queue: str
    worker: str
    limit: int


class Departures(msgspec.Struct, tag="departures"):
    """By worker id, how long ago workers stopped as they were told to, which is no crash."""

    ages: Annotated[dict[_WorkerId, float], msgspec.Meta(max_length=MOST_DEPARTURES)]


WorkerRequest = Ask | StepAside | NoteParked | AcceptLoss
Notice = Hello | Present | Working | Stopped | Takeover | Promoted | PrefetchInUse | Lower | AtLimit


def address_of(worker_id: str) -> str:
    """The topic that reaches one worker alone."""
    return WORKER_PREFIX + worker_id


class Addressee(Identity, frozen=True):
    """A worker, known by the name of its control queue (`mailbox`), which may have outlived it."""

    mailbox: str


def addressee_of(queue: str) -> Addressee | None:
    label = queue.removeprefix(WORKER_PREFIX)
    worker = parse_identity(label) if label != queue else None
    return Addressee(worker.name, worker.host, worker.pid, worker.id, queue) if worker else None


class InHand(msgspec.Struct):
    """The message that a worker has been handling for the longest."""

    message: str
    age: float
    attempt: int
    last_error: str | None
    message_id: str | None = None
    expires: bool = False
    """Whether any of the worker's unacked messages has an expiration."""
    count: int = 1
    """How many messages are being handled, this one included."""
    is_head: bool = True
    failing: "InHand | None" = None
    """The first message in queue order that has failed, unless that is this one."""
    identity: str | None = None
    """What `park --id` takes."""
    batch: int | None = None
    """The size of the batch, if this message is the first of several."""
    failures: int | None = None
    """How many of the current jobs have failed."""
    fails_alone: bool = False
    """Whether another message has been handled between two failures of this one."""
    key: str | None = None

    @property
    def label(self) -> str:
        if self.batch:
            return f"a batch of {self.batch:,} from {self.message} on"
        is_named = self.key is None or self.message.endswith(f" of {self.key}")
        return self.message if is_named else f"{self.message} of the key '{self.key}'"


class Loss(msgspec.Struct):
    """Held messages that are gone. The count can include some that were handled just before."""

    keys: dict[str, int] | None
    """How many of each key are missing. None if the keys are not known."""
    messages: int | None

    def describe(self, place: str) -> str:
        amount = f"up to {counted(self.messages, 'message')}" if self.messages else "messages"
        if self.keys is None:
            return f"'{place}' has lost {amount} of unknown keys, so all messages wait"
        named = [f"{n:,} of '{shorten(key, 80)}'" for key, n in list(self.keys.items())[:5]]
        listed = ", ".join(named + ["and more"] * (len(self.keys) > len(named)))
        return f"'{place}' has lost {amount} ({listed}), so the later ones of those keys wait"


class HeldKey(msgspec.Struct):
    key: str
    """A long key is shortened."""
    messages: int
    age: float
    """The age of the key's first message."""
    last_error: str | None
    """None unless the key's first message has failed by itself under this subscription."""
    identity: str
    cause: str | None = None
    """A `HoldCause`. 0.3.0 does not send it."""


class HeldKeys(msgspec.Struct):
    is_known: bool
    """Whether the worker has read `QUEUE.held`, unlike a standby. If not, ignore the counts."""
    keys: int
    messages: int
    size: int
    oldest: list[HeldKey]
    """The keys that have been held longest. The list is cut short if there are many."""
    obstacle: str | None
    """Why the worker cannot use `QUEUE.held`, or cannot hold more."""
    keyless: str | None = None
    """The identity of a message with no key, which waits for all held ones and stops the queue."""
    running_for: float = 0.0
    """The age of the oldest attempt at a held message that is still running."""
    causes: dict[str, int] | None = None
    """How many keys are held for each `HoldCause`."""
    loss: Loss | None = None
    returns: int | None = None
    """The most returns that any held message has had."""
    may_expire: bool = False
    """Whether some of them may have been written under a TTL, and expire once they are returned."""
    obstacle_is_setting: bool = False
    """Whether the obstacle is only a setting of `QUEUE.held`, which `status` can see for itself."""


class Seat(msgspec.Struct):
    """One subscription. Times are ages in seconds, so that clocks need not agree."""

    queue: str
    tag: str
    requested_ago: float
    confirmed_ago: float
    delivered_ago: float | None
    unacked: int = msgspec.field(name="held")
    """0.3.0 calls it `held`."""
    leaving: bool
    in_hand: InHand | None
    oldest_timestamp: int | None = None
    """The `timestamp` property of the subscription's oldest unacked message."""
    held_keys: HeldKeys | None = None
    """None without `--hold`. No other field counts held messages."""
    pause: PauseStage | None = None
    """None for a worker of 0.3.0, which does not obey a pause."""


class Report(msgspec.Struct):
    """A worker's answer to `Ask`. A worker of 0.3.0 omits the fields that have a default."""

    worker: Identity
    rank: int
    group: str | None
    prefetch: int | None
    peer: str | None
    seats: list[Seat]
    assumes_sac: bool
    finished: dict[str, int]
    """How often the worker has finished the head of each queue."""
    own_prefetch: int
    """The prefetch that the worker would use if no other consumer called for more."""
    key: str
    """The worker's `--key` fields, joined by commas. Empty if it has no `--key`."""
    at_limit: list[str]
    """The queues that the worker keeps out of, because their delivery limit is near."""
    connected_ago: float | None
    trouble: str | None
    """Why the worker's own handler or service cannot take messages."""
    holds: bool
    """Whether the worker has `--hold`."""
    kept_out: list[str]
    """The queues that the worker keeps out of, since it cannot resume their held keys."""
    logs_parked: bool | None = None
    """Whether `NoteParked` gives a record, and not only an event. 0.3.0 ignores that request."""
    priorities: dict[str, list[int | None]] = {}
    """By queue, the `priority` properties of recent messages. None stands for one that has none."""
    split_keys: dict[str, str] = {}
    """By partition, a key that the worker has lately met on another partition too."""
    departures: list[float] = []
    """The ages that the worker has heard of in `Departures`."""
    service: str | None = None
    """The host and port that the worker posts to."""


class Answer(msgspec.Struct, frozen=True, dict=True):
    report: Report
    asked: float
    received: float

    def seat(self, queue: str) -> Seat | None:
        return self._seats.get(queue)

    @cached_property
    def _seats(self) -> dict[str, Seat]:
        return {seat.queue: seat for seat in self.report.seats}

    def joined(self, seat: Seat) -> tuple[float, float]:
        """The earliest and latest moment, on our clock, at which the worker subscribed."""
        return self.asked - seat.requested_ago, self.received - seat.confirmed_ago


def first_in_line(seated: list[tuple[Answer, Seat]]) -> Answer | None:
    """The worker that surely subscribed before all the others. Succession follows that order."""
    line = sorted(seated, key=lambda pair: pair[0].joined(pair[1]))
    if not line:
        return None
    windows = [answer.joined(seat) for answer, seat in line[:2]]
    return line[0][0] if len(windows) == 1 or windows[0][1] < windows[1][0] else None
