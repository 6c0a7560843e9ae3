"""What the exporter serves. The watcher replaces it whole, so a scrape waits for nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from sacctl.status.logic.chronicle import Key, Story
from sacctl.status.logic.metrics import (
    STAMP,
    STATUS_HELP,
    Sample,
    labels_of,
    queue_labels,
    render,
    status_samples,
)
from sacctl.status.logic.status import Status

_COUNTER_HELP = {"sacctl_failovers_total": "Times that another consumer was seen to take over."}
_VIEW_HELP = STATUS_HELP | {
    "sacctl_active_since_timestamp_seconds": "When the active consumer was seen to take over.",
    "sacctl_active_seen_timestamp_seconds": "It has been active at least since then.",
    "sacctl_queue_missing": "1 for a name that was given, and that the broker does not have.",
    "sacctl_source_up": "1 if that source answered for every queue.",
    "sacctl_queues": "Queues, and groups of streams, that are watched.",
}
_OWN_HELP = {
    "sacctl_up": "1 while the exporter has a current view of the broker.",
    STAMP: "When the last successful poll of the broker began.",
    "sacctl_status_age_seconds": "The age of the last successful poll.",
    "sacctl_look_seconds": "How long the last successful poll took.",
    "sacctl_looks_total": "Polls of the broker that have succeeded.",
}


@dataclass(frozen=True)
class Look:
    number: int
    timestamp: float
    began: float
    """A `core.clock` time, as is `Page.expires`."""
    seconds: float


@dataclass(frozen=True)
class Page:
    expires: float
    """When the next look is overdue."""
    view: bytes | None = None
    """None while the broker cannot be seen."""
    counters: bytes = b""
    """The counters stay true without a view, so they are served even then."""
    last_look: Look | None = None

    def respond(self, path: str, now: float, grace: float) -> tuple[int, bytes]:
        """Answer a request. /live fails `grace` after expiry, as every look renews the page."""
        view = self.view if now <= self.expires else None
        if path == "/metrics":
            own = render(_OWN_HELP, self._own_samples(view is not None, now)).encode()
            return 200, b"".join([view or b"", self.counters, own])
        if path == "/ready" and view is None:
            return 503, b"no current view of the broker\n"
        if now > self.expires + grace:
            return 503, b"the exporter has stopped looking\n"
        return 200, b"ok\n"

    def _own_samples(self, is_up: bool, now: float) -> Iterator[Sample]:
        yield "sacctl_up", "", int(is_up)
        if look := self.last_look:
            yield STAMP, "", round(look.timestamp)
            yield "sacctl_status_age_seconds", "", round(now - look.began, 3)
            yield "sacctl_look_seconds", "", round(look.seconds, 3)
            yield "sacctl_looks_total", "", look.number


def counters_text(stories: dict[Key, Story]) -> bytes:
    (name,) = _COUNTER_HELP
    samples = ((name, queue_labels(*key), story.failovers) for key, story in stories.items())
    return render(_COUNTER_HELP, samples).encode()


def view_text(
    statuses: list[Status],
    stories: dict[Key, Story],
    missing: list[tuple[str, str]],
    sources: dict[str, bool],
) -> bytes:
    def more() -> Iterator[Sample]:
        for key, story in stories.items():
            for kind, moment in ("since", story.since), ("seen", story.first_seen):
                if moment is not None:
                    name = f"sacctl_active_{kind}_timestamp_seconds"
                    yield name, queue_labels(*key), round(moment, 3)
        yield from (("sacctl_queue_missing", queue_labels(*where), 1) for where in missing)
        for source, is_up in sources.items():
            yield "sacctl_source_up", labels_of(source=source), int(is_up)
        yield "sacctl_queues", "", len(statuses)

    return render(_VIEW_HELP, chain(*map(status_samples, statuses), more())).encode()
