"""What every destination promises the state machine, and the stream protocol, with no broker."""

import asyncio
import json
import tempfile

import pytest

from sacctl.worker.destinations import stream as stream_module
from sacctl.worker.logic.events import AttemptEnded, Outcome
from tests.integration.harness import is_gone, lines_of
from tests.service import Service, http_answer
from tests.unit.rig import TAG, Rig, run_scene, until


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


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return run_scene


@pytest.fixture(params=[*KEEPERS, "post"])
def keeper(request, tmp_path):
    def keep(posted):
        with (tmp_path / "log").open("a") as log:
            print(json.dumps({"body": posted.body.decode()}), file=log)
        return http_answer(200)

    with Service(keep) as service:
        yield KEEPERS.get(request.param, {"post": service.url})


def test_what_is_reported_done_has_been_taken(play, tmp_path, keeper):
    async def scene(rig):
        for number in range(5):
            assert await rig.outcome(b"%d" % number) == (Outcome.DONE, "")
            assert json.loads(lines_of(tmp_path / "log")[number])["body"] == str(number)

    play(keeper, scene)


@pytest.mark.parametrize("at_once", [False, True])
def test_it_can_be_stopped_at_any_time_and_then_takes_more(play, keeper, at_once):
    async def scene(rig):
        for _ in range(2):
            await rig.stop(at_once)
            assert await rig.outcome() == (Outcome.DONE, "")

    play(keeper, scene)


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


def test_a_warm_handlers_time_to_answer_counts_from_its_first_message(play, monkeypatch):
    async def scene(rig):
        loop = asyncio.get_running_loop()
        real_time, skipped = loop.time, 0
        monkeypatch.setattr(loop, "time", lambda: real_time() + skipped)
        await rig.destination.warm_up(("q",))
        skipped += 15
        rig.give()
        skipped += 15
        await asyncio.sleep(0.01)  # The timers that are overdue come first.
        assert not rig.said
        skipped += 6
        await until(lambda: rig.said)
        assert "flush stdout" in rig.said[0]

    monkeypatch.setattr(stream_module, "SLOW", 20)
    play(stream("echo ready; sleep 999") | {"warm": True}, scene)
