"""The options of `consume`. Each is declared here, for the parser and for the worker."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from sacctl.base.options import option
from sacctl.rabbit.protocol import Identity
from sacctl.rabbit.returns import LARGEST_PREFETCH

PREFETCH_PER_HANDLER = 8
"""Generous, as one key's messages come in bursts, and a failing key's fill the prefetch."""
HOLDING_PREFETCH = 128
"""Leaves room for a held key's new messages while its earlier ones are being moved."""
MOST_PARALLEL = 512
LARGEST_BATCH = 10_000
BATCH_BYTES = 4 * 1024 * 1024
"""A batch ends before its bodies and headers pass this. A larger message goes alone."""
LARGEST_WRITE = 500
"""How many records a worker with no handler writes at once."""
LONGEST_RETRY = 30.0

_JOINING = "Joining the queue"
_HANDLING = "Handling messages"
_SPEED = "Going faster"
_FAILING = "When a message fails"
_STOPPING = "Stopping and failing over"
_WATCHING = "Logs and metrics"


@dataclass(frozen=True)
class Options:
    queue: str
    """The queue or group."""
    identity: Identity
    command: tuple[str, ...] = ()
    output_keeps_messages: bool = False
    """Whether the worker's records go to a file, and not only to a terminal or a pipe."""
    output_has_pipe: bool = False

    name: str | None = option(
        None,
        "The worker's name, which status shows.  [default: HOST-PID]",
        _JOINING,
        metavar="NAME",
    )
    standby: bool = option(
        False, "If the queue has no consumer, wait 3 s so that a primary can join first.", _JOINING
    )
    retry_connect: bool = option(False, "Keep trying if the broker is not up yet.", _JOINING)
    assume_sac: bool = option(
        False, "Start even if this user cannot check that it is a SAC queue.", _JOINING
    )
    host_name: str | None = option(
        None,
        "The host name that status shows.",
        _JOINING,
        metavar="NAME",
        envvar="SACCTL_HOST_NAME",
    )

    stream: bool = option(
        False,
        "Keep COMMAND running. It reads a JSON record on each line, and answers ok, retry or park.",
        _HANDLING,
    )
    warm: bool = option(
        False, "With --stream, start COMMAND while the worker is still a standby.", _HANDLING
    )
    post: str | None = option(
        None,
        "Post each message to this address, and ack it after a 2xx answer.",
        _HANDLING,
        metavar="URL",
        envvar="SACCTL_POST",
    )
    post_header: tuple[str, ...] = option(
        (),
        "Add this header to each request. Repeat it for several.  [env var: "
        "SACCTL_POST_HEADER, one on each line]",
        _HANDLING,
        metavar="'NAME: VALUE'",
    )
    drain: bool = option(
        False,
        "With no handler, ack real messages once they are written to a terminal or a pipe.",
        _HANDLING,
    )

    key: tuple[str, ...] = option(
        (),
        "Keep order only among messages with the same value of this header, "
        "JSON field or property, or of routing_key. Repeat it for several.",
        _SPEED,
        metavar="FIELD",
    )
    parallel: int | None = option(
        None, "Handle up to this many keys at once.", _SPEED, min=1, max=MOST_PARALLEL
    )
    batch: int | None = option(
        None,
        "Give the handler up to this many messages at once, as a JSON array.",
        _SPEED,
        min=1,
        max=LARGEST_BATCH,
    )
    batch_wait: float = option(
        0, "Let a message wait this long for its batch to fill.", _SPEED, seconds=True
    )
    prefetch: int | None = option(
        None,
        "Take up to this many unacked messages. On a quorum queue, "
        "a worker may take more to keep order.  [default: 1, or as other options need]",
        _SPEED,
        min=1,
        max=LARGEST_PREFETCH,
    )

    hold: bool = option(
        False,
        "Move the messages of a key that fails, is throttled or is slow to QUEUE.held, "
        "so that the other keys go on.",
        _FAILING,
    )
    timeout: float | None = option(
        None,
        "Fail an attempt after this long.  [default: the consumer timeout]",
        _FAILING,
        seconds=True,
        positive=True,
    )
    retry_max: float = option(
        LONGEST_RETRY,
        "The longest pause between two attempts.",
        _FAILING,
        seconds=True,
        positive=True,
    )
    max_attempts: int | None = option(
        None, "Give up on a message after this many attempts.  [default: never]", _FAILING, min=1
    )
    on_failure: Literal["stop", "park"] = option(
        "stop",
        "After --max-attempts, stop the worker, or move the message to QUEUE.parked.",
        _FAILING,
    )
    park_on_exit: tuple[int, ...] = option(
        (),
        "Park a message at once if COMMAND exits with this code. Repeat it for several.",
        _FAILING,
        metavar="CODE",
        min=1,
        max=255,
    )
    park_on_status: tuple[int, ...] = option(
        (),
        "Park a message at once if the service answers with this status. Repeat it for several.",
        _FAILING,
        metavar="CODE",
        min=300,
        max=599,
    )
    max_parked: int | None = option(
        None,
        "After parking this many messages in a row, retry the next in place of parking it.",
        _FAILING,
        min=1,
    )

    count: int | None = option(None, "Stop after this many messages.", _STOPPING, min=1)
    idle_timeout: float | None = option(
        None, "Stop when no message has come for this long.", _STOPPING, seconds=True, positive=True
    )
    stop_timeout: float = option(
        25, "After SIGTERM, give the handler this long to finish.", _STOPPING, seconds=True
    )
    heartbeat: int = option(
        5,
        "The AMQP heartbeat, which sets how soon a silent worker is replaced.  [default: 5]",
        _STOPPING,
        metavar="SECONDS",
        min=1,
        max=3600,
        computed=True,
    )
    takeover_delay: float = option(
        0.0,
        "After a predecessor has crashed, wait this long before starting.  [default: "
        "100ms with a handler, else 0]",
        _STOPPING,
        seconds=True,
        computed=True,
    )

    log: str | None = option(
        None,
        "Append a JSON record of each handled message to this file. - is stdout.",
        _WATCHING,
        metavar="FILE",
    )
    no_body: bool = option(
        False, "Leave the bodies out of that log. This needs a handler.", _WATCHING
    )
    events: str | None = option(
        None,
        "Append failures and changes of role to this file, as JSON. "
        "- writes them to stderr, in place of the text.",
        _WATCHING,
        metavar="FILE|-",
    )
    listen: str | None = option(
        None, "Serve /live, /ready and /metrics at this address.", _WATCHING, metavar="[HOST:]PORT"
    )

    @cached_property
    def has_handler(self) -> bool:
        """Whether the user's code does the work, which has to end before a successor's begins."""
        return bool(self.command or self.post)

    @cached_property
    def logs_attempts(self) -> bool:
        """Whether a handler's finished messages are recorded before they are acked."""
        return self.has_handler and self.log is not None

    @cached_property
    def takes_any_message(self) -> bool:
        """If not, only test messages are taken."""
        return self.has_handler or self.drain or self.output_keeps_messages

    @cached_property
    def largest_job(self) -> int:
        """How many messages one attempt may take."""
        return self.batch or (1 if self.has_handler or self.output_has_pipe else LARGEST_WRITE)

    @property
    def own_prefetch(self) -> int:
        """The prefetch that the worker uses when no other consumer calls for more."""
        return self.prefetch or usual_prefetch(self.parallel, self.batch, self.hold)

    @property
    def park(self) -> bool:
        return self.on_failure == "park"


def usual_prefetch(parallel: int | None, batch: int | None = None, hold: bool = False) -> int:
    """The default prefetch. With batches, it covers those under way and the next one."""
    for_batches = ((parallel or 1) + 1) * batch if batch else 1
    for_handlers = max(PREFETCH_PER_HANDLER * (parallel or 0), HOLDING_PREFETCH * hold)
    return min(max(for_handlers, for_batches), LARGEST_PREFETCH)
