"""What `verify` makes of the workers' logs after a `park`."""

import json

import pytest

from tests.integration.harness import Accounts, eventually, sh

pytestmark = pytest.mark.any_version


def judged(lab, done, *options):
    """The verdict, once so many messages are done."""
    eventually(lambda: sum(r["outcome"] == "done" for w in lab.workers for r in w.records) == done)
    verdict = lab.verify("--strict", *options, code=None)
    return [verdict[name] for name in ("verdict", "messages", "parked", "lost")]


@pytest.mark.parametrize(("third", "how"), [("exit 1", []), ("exec sleep 999", ["--force"])])
def test_one_of_several_workers_notes_it_and_is_sent_no_body(lab, third, how):
    """C17."""
    lab.declare()
    for name in "ab":
        lab.worker(name, *sh(f"if grep -q 3; then touch met; {third}; fi"))
    with lab.channel() as channel:
        channel.queue_declare("overheard", durable=True)
        for binding in lab.api(
            "GET", "exchanges", lab.vhost, "sacctl.control", "bindings", "source"
        ):
            channel.queue_bind("overheard", "sacctl.control", binding["routing_key"])
    lab.send(*(json.dumps({"who": "private", "n": n}) for n in range(1, 6)))
    eventually((lab.folder / "met").exists)
    lab.run("park", "q", "--yes", *how)
    assert judged(lab, 4, "--seq", "n", "--key", "who") == ["ok", 5, 1, 0]
    get = {"count": 1000, "ackmode": "ack_requeue_false", "encoding": "auto"}
    overheard = str(lab.api("POST", "queues", lab.vhost, "overheard", "get", **get))
    assert "note-parked" in overheard and "private" not in overheard


def test_a_held_message_is_noted(lab):
    """C17."""
    lab.declare()
    accounts = Accounts(lab)
    first, _ = accounts.worker("first"), accounts.worker("second")
    accounts.send("a")
    accounts.hold(first)
    lab.run("park", "q", "--held", "a", "--yes")
    sent = accounts.sent.total()
    assert judged(lab, sent - 1, "--seq", "version", "--key", "account") == ["ok", sent, 1, 0]


def test_a_worker_that_never_had_the_message_notes_all_but_its_body(lab):
    """C17."""
    lab.declare()
    for n in 1, 2, 3:
        lab.send(json.dumps({"in_body": n}), message_id=str(n), headers={"in_header": n})
    lab.worker("a", "--count", 1, "--", "true", wait=False).ends()
    hung = lab.plain("hung", reply=None)
    eventually(lambda: hung.bodies)
    lab.worker("b")
    lab.run("park", "q", "--id", 2, "--force", "--yes")
    assert judged(lab, 2, "--seq", "in_header") == ["ok", 3, 1, 0]
    assert judged(lab, 2, "--seq", "in_body")[0] == "unknown"
