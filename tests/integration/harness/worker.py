"""A `sacctl consume` in the background, as its records and its `--events` show it."""

import json
from itertools import pairwise, takewhile
from pathlib import Path

from tests.integration.harness.commands import Process
from tests.integration.harness.waiting import eventually, lines_of


class Worker(Process):
    name: str
    log: Path

    def __init__(self, command, env, stem, stdout=None):
        """`command` may name an `--events` file of its own."""
        options = list(takewhile(lambda word: word != "--", command))
        file = dict(pairwise(options)).get("--events", f"{stem}.events")
        if "--events" not in options:
            command = *command[:2], "--events", file, *command[2:]
        super().__init__(command, env, stem, stdout)
        self.events_file = self.err if file == "-" else self.out.parent / file

    @property
    def records(self):
        return [json.loads(line) for line in lines_of(self.log)]

    def events(self, name=None):
        """Its events so far, or those of that name."""
        events = (json.loads(line) for line in lines_of(self.events_file) if line.startswith("{"))
        return [event for event in events if name in (None, event["event"])]

    def wait_for(self, *names, times=1, timeout=60, **fields):
        """Wait until it has had so many events, since its start, of these names and fields."""

        def have_come(events):
            named = (event for event in events if event["event"] in names)
            return sum(event.items() >= fields.items() for event in named) >= times

        return self.wait_until(have_come, f"{times} of {names} with {fields}", timeout)

    def wait_until(self, condition, what, timeout=60):
        """Wait for a condition on the list of its events."""

        def holds():
            has_ended = self.popen.poll() is not None
            found = condition(self.events())
            assert found or not has_ended, f"it ended before {what}:\n{self.err.read_text()}"
            return found

        try:
            eventually(holds, timeout)
        except AssertionError as error:
            error.add_note(f"Awaited: {what}. The last events: {self.events()[-10:]}")
            raise
        return self

    def handles(self, number=1):
        """Wait until it has handled so many more."""
        start = self.log.stat().st_size

        def enough():
            with self.log.open("rb") as log:
                log.seek(start)
                return log.read().count(b"\n") >= number

        eventually(enough)
        return self

    # These states have no event of their own, so this is the one place that knows their words.

    def begins_to_stop(self):
        return self.said("stopping after")

    def begins_to_step_aside(self, times=1):
        return self.said("stepping aside", times=times)

    def begins_to_reconnect(self):
        return self.said("reconnecting")

    def waits_for_a_migration(self):
        return self.said("is closed until")
