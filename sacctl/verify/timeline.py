"""When each consumer was at work, in equal slices of time."""

from dataclasses import dataclass

from sacctl.verify.history import History


@dataclass(frozen=True)
class Timeline:
    start: float
    end: float
    slices: int
    busy: dict[str, set[int]]

    def slice_of(self, moment: float) -> int:
        share = (moment - self.start) / max(self.end - self.start, 1e-9)
        return max(0, min(self.slices - 1, int(share * self.slices)))


def timeline_of(history: History, slices: int) -> Timeline | None:
    lanes = sorted(history.lanes, key=lambda lane: lane.started[0])
    if not lanes:
        return None
    start = min(min(lane.started) for lane in lanes)
    end = max(max(lane.finished) for lane in lanes)
    timeline = Timeline(start, end, slices, {})
    for lane in lanes:
        busy = timeline.busy.setdefault(lane.consumer, set())
        for started, finished in zip(lane.started, lane.finished, strict=True):
            busy.update(range(timeline.slice_of(started), timeline.slice_of(finished) + 1))
    return timeline
