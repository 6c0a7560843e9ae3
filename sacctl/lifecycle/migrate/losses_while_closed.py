"""What NEW would lose while it is closed, though OLD's consumers keep up."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sacctl.base.durations import format_duration
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery

LONGEST_PAUSE = 300.0
"""The time allowed for OLD to fall quiet, and then for somebody to start NEW's consumers."""


@dataclass
class Sample:
    """A sample of the traffic that the migration will move to NEW."""

    seconds: float = 0.0
    count: int = 0
    size: int = 0
    shortest_expiration: float | None = None
    priorities: set[int | None] = field(default_factory=set)

    def add(self, deliveries: list[Delivery]) -> None:
        self.count += len(deliveries)
        for each in deliveries:
            self.size += len(each.body)
            self.priorities.add(each.properties.get("priority"))
            if (expiration := each.properties.get("expiration", "")).isdecimal():
                seconds, shortest = int(expiration) / 1000, self.shortest_expiration
                self.shortest_expiration = seconds if shortest is None else min(shortest, seconds)


def losses(new: Behaviour, sample: Sample) -> Iterator[str]:
    ttl = new.setting("message-ttl")
    if ttl is not None and 0 <= ttl / 1000 < LONGEST_PAUSE:
        yield f"Its message-ttl is {format_duration(ttl / 1000)}."
    if sample.shortest_expiration is not None and sample.shortest_expiration < LONGEST_PAUSE:
        yield f"Messages come with an expiration of {format_duration(sample.shortest_expiration)}."
    for setting, amount in ("max-length", sample.count), ("max-length-bytes", sample.size):
        limit = new.setting(setting)
        if limit is not None and amount * LONGEST_PAUSE > limit * sample.seconds:
            lasts = format_duration(limit * sample.seconds / amount)
            yield f"Its {setting} of {limit:,} is reached after {lasts}."
