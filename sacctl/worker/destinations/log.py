"""With no handler, a message is taken once its record is written."""

from sacctl.base.errors import Unreachable
from sacctl.worker.destinations.destination import Destination, Work
from sacctl.worker.destinations.records import RecordWriter
from sacctl.worker.logic.events import DestinationStopped, Event, Lost, Outcome


class Log(Destination):
    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer

    def take(self, work: Work) -> Event | None:
        records = work.records(work.started, "done")
        only_copy = any(record.run is None for record in records)
        return self._writer.write(records, work.ended(Outcome.DONE), only_copy, not only_copy)

    def interrupt(self, tag: str, job: int, reason: str) -> Event:
        """A write cannot be called back and tried again, so the queue is left to a standby."""
        return Lost(tag, Unreachable(f"a write {reason}"))

    def stop(self, tag: str, at_once: bool) -> Event:
        return DestinationStopped(tag)
