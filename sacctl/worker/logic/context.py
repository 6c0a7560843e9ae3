"""What all parts of one worker share."""

from dataclasses import dataclass, field
from math import inf

from sacctl.rabbit.identity import Identity
from sacctl.worker.logic.actions import Action
from sacctl.worker.logic.options import Options
from sacctl.worker.logic.outage import Outage
from sacctl.worker.logic.spread import Spread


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


@dataclass(slots=True)
class Context:
    identity: Identity
    options: Options
    quota: Quota
    outage: Outage = field(default_factory=Outage)
    spread: Spread = field(default_factory=Spread)
    room_for_headers: float = inf
    """How large a message's properties can be on this connection."""
    now: float = 0.0
    """The time of the event that is being handled."""
    actions: list[Action] = field(default_factory=list)
    """What has been decided for that event so far."""

    def do(self, action: Action) -> None:
        self.actions.append(action)
