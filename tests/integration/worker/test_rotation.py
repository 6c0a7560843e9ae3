"""A log that holds a message's only copy, under logrotate."""

import json
import os
import shlex

import pytest

from tests.integration.harness import eventually, lines_of, sh

pytestmark = pytest.mark.any_version


@pytest.mark.parametrize("how", ["create", "nocreate", "copytruncate"])
@pytest.mark.parametrize("destination", ["--log a.jsonl >/dev/null", "> a.jsonl"])
def test_no_message_is_lost_to_a_rotation(lab, how, destination):
    lab.declare()
    log = lab.folder / "a.jsonl"
    (lab.folder / "rules").write_text(f'"{log}" {{\n{how}\ncompress\nrotate 999\nmissingok\n}}\n')
    (lab.folder / "rules").chmod(0o600)
    (lab.folder / "lines").write_text("".join(f'{{"n": {n}}}\n' for n in range(1, 1501)))
    consume = f"exec sacctl consume q --count 1500 {destination}"
    worker = lab.start("-c", consume, program="sh").said("waiting on")
    lab.start("publish", "q", "--lines", "lines", "--rate", 500)
    eventually(lambda: lines_of(log))
    for _ in range(4):
        lab.run(*shlex.split("--force --state state rules"), program="/usr/sbin/logrotate")
        eventually(lambda: len(lines_of(log)) > 20 or worker.popen.poll() is not None)
    worker.ends()
    verdict = lab.json("verify", *lab.folder.glob("a.jsonl*"), "--seq", "n", "--strict")
    assert verdict["messages"] == 1500


def test_what_a_truncation_drops_after_its_copy_is_written_again(lab):
    lab.declare()
    worker = lab.worker("a")
    lab.send(b"precious")
    eventually(lambda: worker.records)
    os.truncate(worker.log, 0)
    (record,) = eventually(lambda: worker.records, 10)
    assert (record["body"], record["rewritten"]) == ("precious", True)


def test_a_log_that_cannot_be_made_again_leaves_the_message_queued(lab):
    lab.declare()
    (lab.folder / "logs").mkdir()
    worker = lab.start("consume", "q", "--count", 1, "--log", "logs/a").said("waiting on")
    lab.shell("rm -r logs")
    lab.send(b"precious")
    worker.said("cannot write to logs/a").ends(2)
    eventually(lambda: lab.ready() == 1)


def test_a_handlers_log_follows_its_name_too(lab):
    lab.declare()
    worker = lab.worker("a", "--count", 1, *sh("true"))
    worker.log.unlink()
    lab.run("publish", "q", "--count", 1)
    worker.ends()
    assert json.loads(worker.log.read_text())["seq"] == 1
