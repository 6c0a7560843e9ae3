"""What all parts of one worker share."""

from dataclasses import dataclass, field
from math import inf

from sacctl.rabbit.identity import Identity
from sacctl.worker.logic.actions import Action
from sacctl.worker.logic.outage import Outage
from sacctl.worker.logic.rules import Quota, Rules
from sacctl.worker.logic.spread import Spread


@dataclass(slots=True)
class Context:
    identity: Identity
    rules: Rules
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
