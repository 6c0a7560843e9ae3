"""Writes a worker's records to its log and stdout. With no handler, that is the destination."""

import asyncio
from collections.abc import Callable
from functools import partial

from sacctl.base.errors import BadUsage, SacctlError, Unreachable
from sacctl.host.output import Output
from sacctl.rabbit.records import Record
from sacctl.worker.destinations.destination import Destination, Work
from sacctl.worker.logic import events


class RecordWriter:
    def __init__(self, output: Output, report: Callable[[events.Event], None]) -> None:
        self._output, self._report = output, report

    def write(
        self, records: list[Record], done: events.OfSubscription, only_copy: bool, may_block: bool
    ) -> events.Event | None:
        """Write records, then report `done` or OutputFailed, or return it if known at once.

        `only_copy` means that the records must survive a crash. `may_block` means that a slow disk
        would delay nothing else, so the writer thread is not worth its cost.
        """
        output = self._output
        try:
            if may_block and output.write_now(records):
                return done
            return done if output.write(records, only_copy, partial(self._written, done)) else None
        except OSError as error:
            return events.OutputFailed(done.tag, write_failure(error))

    async def note(self, record: Record) -> None:
        """Write a record on which no ack waits. Raises OSError."""
        written: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()
        is_done = self._output.write([record], False, written.set_result)
        if not is_done and (error := await asyncio.shield(written)):
            raise error

    def _written(self, done: events.OfSubscription, error: OSError | None) -> None:
        self._report(events.OutputFailed(done.tag, write_failure(error)) if error else done)


def write_failure(error: OSError) -> SacctlError | None:
    """Return the error to exit with, or None if the reader has merely closed the pipe."""
    if isinstance(error, BrokenPipeError):
        return None
    cause = f"cannot write to {error.filename or 'the log'}: {error.strerror}"
    return BadUsage(cause, "The message is still queued.")


class Log(Destination):
    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer

    def take(self, work: Work) -> events.Event | None:
        records = work.records(work.started, "done")
        only_copy = any(record.run is None for record in records)
        return self._writer.write(
            records, work.ended(events.Outcome.DONE), only_copy, not only_copy
        )

    def interrupt(self, tag: str, job: int, reason: str) -> events.Event:
        """A write cannot be cancelled and retried, so the queue is left to a standby."""
        return events.Lost(tag, Unreachable(f"a write {reason}"))

    def stop(self, tag: str, at_once: bool) -> events.Event:
        return events.DestinationStopped(tag)
