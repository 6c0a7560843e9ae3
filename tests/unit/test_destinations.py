"""What every destination promises the state machine, and the stream protocol, with no broker."""

import asyncio
import json
import tempfile
from contextlib import asynccontextmanager

import pytest

from sacctl.core.identity import Identity
from sacctl.core.messages import Delivery
from sacctl.core.working.actions import Attempt, Origin
from sacctl.core.working.events import AttemptEnded, DestinationStopped, Outcome, Starting
from sacctl.host.output import Output
from sacctl.host.sinks import open_log
from sacctl.worker.destinations.choice import open_destination
from sacctl.worker.destinations.destination import Work
from sacctl.worker.options import Options
from sacctl.worker.records import RecordWriter
from tests.integration.harness import is_gone, lines_of

TAG = "ours"


def command(script):
    return {"command": ("sh", "-c", script)}


def stream(script):
    return command(script) | {"stream": True}


KEEPERS = {
    "log": {},
    "command": command('printf \'{"body": "%s"}\\n\' "$(cat)" >> log'),
    "stream": stream('while read -r record; do printf "%s\\n" "$record" >> log; echo ok; done'),
}
"""Each destination, set up to write what it takes into the file `log`."""
HANGING = "sleep 999 & echo $! >> pids; wait"


class Rig:
    def __init__(self, settings):
        self._events, self._jobs = asyncio.Queue(), iter(range(1, 1000))
        self._output = Output([] if settings else [open_log("log")])
        self._output.open(pytest.fail)
        options, report = Options("q", Identity("w", "h", 1, "0" * 8), **settings), self._report
        self.destination = open_destination(
            options, RecordWriter(self._output, report), report, print
        )

    def _report(self, event):
        self._events.put_nowait(event)

    def call(self, method, *args):
        waiting, event = self._events.qsize(), getattr(self.destination, method)(*args)
        assert self._events.qsize() == waiting, "it reported before it had returned"
        if event:
            self._report(event)

    def give(self, body=b"x", headers=None):
        job = next(self._jobs)
        delivery = Delivery(job, False, "", "q", headers or {}, {}, b"", body, 0)
        self.call("take", Work(Attempt(Origin(TAG, "q", None, "t"), job, [delivery], 1), "w", 1.0))
        return job

    async def next_event(self):
        while isinstance(event := await self._events.get(), Starting):
            pass
        return event

    async def outcome(self, body=b"x", headers=None):
        job, event = self.give(body, headers), await self.next_event()
        assert isinstance(event, AttemptEnded) and (event.tag, event.job) == (TAG, job)
        return event.outcome, event.reason

    async def stop(self, at_once):
        self.call("stop", TAG, at_once)
        assert await self.next_event() == DestinationStopped(TAG)


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @asynccontextmanager
    async def rigged(settings):
        rig = Rig(settings)
        try:
            async with asyncio.timeout(60):
                yield rig
        finally:
            await rig.destination.close()

    async def main(settings, scene):
        async with rigged(settings) as rig:
            return await scene(rig)

    return lambda settings, scene: asyncio.run(main(settings, scene))


async def until(reached):
    while not reached():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("kind", KEEPERS)
def test_what_is_reported_done_has_been_taken(play, tmp_path, kind):
    async def scene(rig):
        for number in range(5):
            assert await rig.outcome(b"%d" % number) == (Outcome.DONE, "")
            assert json.loads(lines_of(tmp_path / "log")[number])["body"] == str(number)

    play(KEEPERS[kind], scene)


@pytest.mark.parametrize("kind", KEEPERS)
@pytest.mark.parametrize("at_once", [False, True])
def test_it_can_be_stopped_at_any_time_and_then_takes_more(play, kind, at_once):
    async def scene(rig):
        for _ in range(2):
            await rig.stop(at_once)
            assert await rig.outcome() == (Outcome.DONE, "")

    play(KEEPERS[kind], scene)


@pytest.mark.parametrize("style", [command, stream])
@pytest.mark.parametrize("end", ["stop", "interrupt"])
def test_an_end_is_reported_only_when_all_its_processes_are_killed(play, tmp_path, style, end):
    async def scene(rig):
        job = rig.give()
        await until(lambda: lines_of(tmp_path / "pids"))
        if end == "stop":
            await rig.stop(at_once=True)
        else:
            rig.call("interrupt", TAG, job, "too slow")
            assert await rig.next_event() == AttemptEnded(TAG, job, Outcome.FAILED, "too slow")
        await until(lambda: is_gone(int(lines_of(tmp_path / "pids")[0])))

    play(style(HANGING), scene)


def test_a_command_needs_no_writable_file_system(play, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    body, headers = bytes(range(256)) * 100, {"big": "x" * 120_000}
    script = 'cat > body; cat "$SACCTL_HEADERS_FILE" > headers'
    assert play(command(script), lambda rig: rig.outcome(body, headers)) == (Outcome.DONE, "")
    assert (tmp_path / "body").read_bytes() == body
    assert json.loads((tmp_path / "headers").read_text()) == headers


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (r"ok\r\n", (Outcome.DONE, "")),
        (r"retry\n", (Outcome.FAILED, "asked for a retry")),
        (r"retry  not yet\n", (Outcome.FAILED, "not yet")),
        (r"park bad currency\n", (Outcome.REJECTED, "bad currency")),
    ],
)
def test_a_stream_handlers_answer_is_its_outcome(play, answer, outcome):
    assert play(stream(f"read -r _; printf '{answer}'; sleep 999"), Rig.outcome) == outcome


@pytest.mark.parametrize(
    "script",
    [
        "yes ok",
        "cat /dev/zero",
        "head -n 1 > /dev/null",
        "head -n 1 > /dev/null; echo okay; sleep 999",
        "head -n 1 > /dev/null; printf 'ok\\nok\\n'; sleep 999",
        "exec >&-; sleep 999",
        "exec <&-; sleep 999",
    ],
)
def test_a_misbehaving_stream_handler_fails_each_time(play, script):
    async def scene(rig):
        return [(await rig.outcome(b"x" * 300_000))[0] for _ in range(2)]

    first, second = play(stream(script), scene)
    assert {first, second} <= {Outcome.FAILED, Outcome.NOT_STARTED}
    assert "head" not in script or first == second == Outcome.FAILED
