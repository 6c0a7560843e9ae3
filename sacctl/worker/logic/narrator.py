"""Builds a turn's reports about its jobs, for the terminal and for `--events`."""

from sacctl.base.text import shorten
from sacctl.rabbit.messages import KEY
from sacctl.worker.logic.actions import Tell, TurnId
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.job import Job


class Narrator:
    def __init__(self, context: Context, origin: TurnId) -> None:
        self._context, self._origin = context, origin
        self._about: dict[str, object] = {"queue": origin.queue, "turn": origin.turn}

    def subject(self, job: Job) -> str:
        subject, key = job.delivery.label, job.delivery.key
        if len(job.deliveries) > 1:
            subject = f"a batch of {len(job.deliveries):,} that starts with {subject}"
        elif key is not None and job.delivery.headers.get(KEY) != key:  # A test label has the key.
            subject += f" of the key '{shorten(key, 80)}'"
        return subject + (f" on '{self._origin.queue}'" if self._origin.group else "")

    def problem(self, job: Job) -> str:
        return f"attempt {job.attempt} of {self.subject(job)} failed: {job.last_error}"

    def line_for(self, job: Job, text: str) -> str:
        """The line to print for this failure. In an outage, it is empty for most failures."""
        return self._context.outage.line_for(job, text, self._context.now)

    def warn(self, text: str) -> None:
        self._context.do(Tell(text, "warning", self._about))

    def tell(self, job: Job, event: str, text: str, cause: str | None) -> None:
        details: dict[str, object] = {"attempt": job.attempt, "cause": cause}
        details |= {"message": job.delivery.label, "message_id": job.message_id}
        details |= {"identity": job.delivery.identity, "key": job.delivery.key}
        if len(job.deliveries) > 1:
            details["batch"] = len(job.deliveries)
        self._context.do(Tell(text, event, self._about | details))
