import json
import re

import pytest

from sacctl.rabbit.migration import MARK, REGISTRY, RETIRED, helper_name
from sacctl.rabbit.protocol import REPLY_PREFIX
from tests.simulation.rabbit.line import V40, V43
from tests.simulation.rabbit.node import Binding, User

UNFINISHED = "migrate old new --watch-for 0 --timeout 1s --yes"


def busy_queue(lab, **options):
    lab.queue("old", bind=("shop", "#"))
    lab.application("old")
    return lab.keep_sending(0.2, "key", exchange="shop", **options)


def findings(lab, queue):
    (status,) = lab.run(f"status {queue} --json", code=None).json["queues"]
    return {each["code"]: each for each in status["findings"]}


@pytest.mark.parametrize(
    ("new_type", "priorities"), [("quorum", (1, 9)), ("quorum", (9, 9)), ("classic", (1, 9))]
)
def test_priorities_that_the_new_queue_would_act_on_are_refused(lab, new_type, priorities):
    """C13."""
    busy_queue(lab, priority=priorities[0])
    lab.keep_sending(1, "key", exchange="shop", priority=priorities[1])
    reorders = new_type == "quorum" and lab.node.version >= V40 and len(set(priorities)) > 1
    done = lab.run(f"migrate old new --type {new_type} --watch-for 1s --yes", code=int(reorders))
    assert ("priorities, which differ: 1, 9" in done.stderr) == reorders
    assert ("new" in lab.node.queues) != reorders


def send_by_name_after_the_switch(lab, seconds):
    def watch():
        if lab.bodies("new"):
            lab.node.later(seconds, lab.send, "old")
        else:
            lab.node.later(0.1, watch)

    watch()


@pytest.mark.parametrize("seconds", [0, 3, 6, 9, 12])
def test_a_message_that_names_the_old_queue_after_the_switch_is_reported(new_lab, seconds):
    """C14."""
    lab = new_lab(V43, seconds)
    busy_queue(lab)
    send_by_name_after_the_switch(lab, seconds)
    done = lab.run("migrate old new --watch-for 1s --yes --json")
    lab.wait(20)
    assert "has received 1 message" in findings(lab, "new")["old-queue"]["message"]
    if seconds <= 3:
        assert done.json["late"] == 1 and "may have overtaken" in done.stderr


@pytest.mark.parametrize("seed", range(8))
def test_what_came_by_a_binding_is_never_taken_for_that(new_lab, seed):
    lab = new_lab(V43, seed)
    busy_queue(lab)
    done = lab.run("migrate old new --watch-for 1s --yes --json")
    lab.wait(20)
    assert (done.json["late"], done.json["unchecked"]) == (0, [])
    assert findings(lab, "new")["old-queue"]["severity"] == "note"


def test_without_the_watch_it_says_what_it_could_not_check(lab):
    """C14."""
    busy_queue(lab)
    said = lab.run("migrate old new --watch-for 0 --yes").stderr
    assert "could not check for messages sent to 'old' by name" in said


def test_an_abort_sends_no_expiring_message_to_a_queue_that_nobody_consumes(lab):
    """C14."""
    lab.queue("old", bind=("shop", "#"))
    lab.run(UNFINISHED, code=1)
    lab.send("key", 3, exchange="shop", expiration="600000")
    assert "has an expiration" in lab.run("migrate old new --abort --yes", code=1).stderr
    assert lab.bodies("new") == lab.sent
    lab.application("old")
    lab.run("migrate old new --abort --yes")
    assert lab.handled["old"] == lab.sent


def test_an_abort_does_not_guess_at_the_old_queues_ttl(lab, failing):
    """C14."""
    lab.queue("old", bind=("shop", "#"))
    lab.run(UNFINISHED, code=1)
    lab.send("key", exchange="shop")
    lab.policy("^old$", message_ttl=1000)
    assert lab.run("migrate old new --abort --yes", None, failing("policies")).code
    lab.wait(2)
    assert not lab.lost


def test_an_export_imports_at_every_moment_of_a_migration(lab):
    """C15."""
    busy_queue(lab)
    lab.worker("a", "old")
    dangling = []
    lab.node.every(0.05, lambda: dangling.extend(lab.node.dangling_bindings()))
    lab.run("migrate old new --watch-for 1s --yes")
    lab.wait(1)
    assert not dangling


def left_by_0_3_0(lab, is_switching):
    """One migration that is done, and one that was killed."""
    for name in "first", "old", "new":
        lab.queue(name)
    lab.exchange("shop")
    lab.exchange(RETIRED, "direct", internal=True)
    lab.node.bind(Binding(RETIRED, "first", False, "old", {"published": 0, "finished": 0}))
    note = {"old": "old", "type": "classic", "arguments": {}, "partitions": None, "declares": True}
    lab.exchange("new", "fanout", arguments={MARK: json.dumps(note)}, internal=True)
    lab.exchange(REGISTRY, "direct", auto_delete=True)
    for arguments in {"to": "new"}, {"to": "new", "copies": True}:
        lab.node.bind(Binding(REGISTRY, "new", True, "old", arguments))
    if not is_switching:
        return lab.bind("new", "shop", "#")
    switch, ahead = helper_name("old", "switch"), helper_name("old", "ahead")
    lab.exchange(ahead, "fanout", internal=True)
    lab.exchange(switch, "fanout", arguments={"alternate-exchange": ahead}, internal=True)
    lab.bind("new", ahead)
    lab.bind("old", switch)
    return lab.node.bind(Binding("shop", switch, True, "#"))


@pytest.mark.parametrize("command", ["status old", "migrate old new --dry-run", "delete old"])
def test_any_command_converts_what_0_3_0_left(lab, command):
    """C15."""
    left_by_0_3_0(lab, is_switching=False)
    reader = lab.user()
    before = lab.run("status old --json", code=None, user=reader).json["queues"][0]["findings"]
    assert len(lab.node.dangling_bindings()) == 3
    lab.run(command, code=None)
    assert not lab.node.dangling_bindings()
    assert list(findings(lab, "old").values()) == before
    assert "gone to both" in findings(lab, "old")["migrating"]["message"]


@pytest.mark.parametrize("option", ["", "--abort"])
def test_a_switch_that_0_3_0_began_is_finished_or_undone(lab, option):
    """C15."""
    left_by_0_3_0(lab, is_switching=True)
    lab.run(f"migrate old new --yes {option}")
    assert not lab.node.dangling_bindings() and REGISTRY not in lab.node.exchanges
    lab.send("key", exchange="shop")
    assert (lab.bodies("old"), lab.bodies("new")) == ((["m1"], []) if option else ([], ["m1"]))
    assert "'first'" in str(findings(lab, "old" if option else "new"))


def test_entries_that_outlast_their_migration_count_for_nothing(lab):
    lab.queue("old", bind=("shop", "#"))
    lab.exchange(REGISTRY, "direct", auto_delete=True)
    lab.node.bind(Binding(REGISTRY, REGISTRY, True, "old", {"to": "new", "aborting": True}))
    assert "migrating" not in findings(lab, "old")
    lab.run(UNFINISHED, code=1)
    lab.run("migrate old new --yes")


@pytest.mark.parametrize("option", ["", "--abort"])
def test_a_rerun_removes_the_entries_that_a_kill_has_left(lab, option):
    lab.queue("old", bind=("shop", "#"))
    if not option:
        lab.run("migrate old new --watch-for 0 --yes")
    lab.exchange(REGISTRY, "direct", auto_delete=True)
    lab.node.bind(Binding(REGISTRY, REGISTRY, True, "old", {"to": "new"}))
    lab.run(f"migrate old new --yes {option}")
    assert REGISTRY not in lab.node.exchanges


def test_any_permission_that_is_missing_is_found_before_the_first_change(new_lab, monkeypatch):
    def migrate_without(**rights):
        lab = new_lab(V43, 0)
        lab.queue("old", bind=("shop", "#"))
        user = lab.user(**dict.fromkeys(("configure", "write", "read"), ".*") | rights)
        done = lab.run("migrate old new --watch-for 0 --yes", code=None, user=user)
        return done.code == 0, "new" in lab.node.queues or "new" in lab.node.exchanges

    asked = set()
    with monkeypatch.context() as patch:
        patch.setattr(User, "require", lambda _, right, kind, name: asked.add((right, name)))
        assert migrate_without() == (True, True)
    # Names with a random part cannot be refused one by one.
    needed = sorted(each for each in asked if not each[1].startswith(REPLY_PREFIX))
    assert ("write", "new") in needed
    for right, name in needed:
        has_succeeded, has_changed = migrate_without(**{right: f"^(?!{re.escape(name)}$)"})
        assert has_succeeded == has_changed, f"without {right} on {name}"
