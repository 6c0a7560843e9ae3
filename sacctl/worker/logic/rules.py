"""A worker's settings, and what it counts over all its queues."""

from dataclasses import dataclass

from sacctl.rabbit.returns import LARGEST_PREFETCH

PREFETCH_PER_HANDLER = 8
"""Keys come in bursts, and a failing one takes up room for as long as it fails."""
HOLDING_PREFETCH = 128
"""Room for a held key's messages while those before them are being moved."""
MOST_PARALLEL = 512
LARGEST_BATCH = 10_000
BATCH_BYTES = 4 * 1024 * 1024
"""A batch ends before its bodies and headers pass this. A larger message goes alone."""
LONGEST_RETRY = 30.0


@dataclass(frozen=True, slots=True)
class Rules:
    name: str = ""
    """The name of the queue or group."""
    has_handler: bool = False
    """Whether the user's code does the work, which has to be over before a successor's begins."""
    logs_attempts: bool = False
    """Whether a handler's finished messages are recorded before they are acked."""
    takes_any_message: bool = True
    """If not, only test messages are taken."""
    batch: int = 1
    """How many messages one attempt may take."""
    batch_wait: float = 0.0
    """How long a message may wait for its batch to fill."""
    prefetch: int = 1
    """The prefetch that the worker uses when no other consumer calls for more."""
    key: tuple[str, ...] = ()
    """The fields of `--key`. With a key, messages of different keys may be handled at once."""
    hold: bool = False
    timeout: float | None = None
    retry_max: float = LONGEST_RETRY
    max_attempts: int | None = None
    park: bool = False
    max_parked: int | None = None
    takeover_delay: float = 0.0
    idle_timeout: float | None = None


class Quota:
    """Counts work across all queues, for `--count`, `--parallel` and `--max-parked`."""

    def __init__(self, limit: int | None = None, parallel: int | None = None) -> None:
        self.limit, self.parallel = limit, parallel
        self.started = self.finished = self.parked_in_a_row = 0
        self.at_work = 0
        """Jobs that are being handled or parked."""
        self.lagging = 0
        """With `--hold`, those of them that are held, or are being retried."""

    def room(self, wanted: int) -> int:
        return wanted if self.limit is None else min(wanted, self.limit - self.started)

    @property
    def is_full(self) -> bool:
        return self.parallel is not None and self.at_work >= self.parallel

    @property
    def may_lag(self) -> bool:
        """Lagging jobs never get the last handler, and only half while others are at work."""
        if self.parallel is None or not self.lagging:
            return True
        others_work = self.at_work > self.lagging
        return self.lagging < (self.parallel // 2 if others_work else self.parallel - 1)

    @property
    def met(self) -> bool:
        return self.limit is not None and self.finished >= self.limit


def usual_prefetch(parallel: int | None, batch: int | None = None, hold: bool = False) -> int:
    """The default prefetch. With batches, it covers those under way and the next one."""
    for_batches = ((parallel or 1) + 1) * batch if batch else 1
    for_handlers = max(PREFETCH_PER_HANDLER * (parallel or 0), HOLDING_PREFETCH * hold)
    return min(max(for_handlers, for_batches), LARGEST_PREFETCH)
