"""What an operator sees of held keys."""

import signal

import pytest

from sacctl.status.api_source import FEW_NAMES
from tests.integration.harness import Accounts, eventually, no_api
from tests.integration.harness.accounts import HANDLER
from tests.integration.status.test_exporter import Exporter


@pytest.fixture
def accounts(lab):
    return Accounts(lab)


def once(lab, condition, queue="q", *args, **options):
    def look():
        status = lab.status(queue, *args, code=None, **options)
        return condition(status) and status

    return eventually(look, 60)


def told(status):
    return [(key["key"], key["messages"]) for key in (status["held"] or {}).get("keys", [])]


def problems(status):
    return {each["code"]: each for each in status["findings"] if each["severity"] != "note"}


def stop(worker):
    worker.signal(signal.SIGTERM)
    worker.ends()


def test_held_keys_show_with_no_worker_and_under_a_successor_on_an_idle_queue(lab, accounts, kind):
    lab.declare(kind)
    first = accounts.worker("first")
    accounts.hold(first)
    once(lab, lambda status: told(status) == [("a", 3)] and not status["unacked"])
    stop(first)
    status = once(lab, lambda status: status["state"] == "no-consumers")
    assert (told(status), status["held"]["key_count"]) == ([], None)
    assert status["held"]["messages"] >= 3 and "--hold" in problems(status)["no-consumer"]["fix"]
    assert "held" in problems(lab.status(env=no_api(), code=None))
    assert not problems(lab.status("q.held", env=no_api(), code=None)).keys() - {"held"}
    assert "held" in lab.run("wait", "q", "--drained", "--timeout", "1s", code=1).stderr

    accounts.worker("second").wait_for("failed", key="a")
    accounts.worker("third")
    hasty = "--stuck-after", "1ms"
    status = once(lab, lambda status: status["active"] and status["next"], "q", *hasty)
    assert (status["active"]["name"], told(status)) == ("second", [("a", 3)])
    assert status["held"]["is_whole"] and status["held"]["keys"][0]["last_error"]
    assert problems(status).keys() == {"held"}
    assert problems(lab.status("q.held", *hasty, code=None)).keys() == {"held"}
    assert "q: held: " in lab.run("check", *hasty, code=1).stdout
    assert [each["name"] for each in lab.json("status", "--no-wait", code=None)["queues"]] == ["q"]
    accounts.fix()
    lab.run("wait", "q", "--drained")
    assert accounts.ledger["a"][-1] == 3 and lab.status()["held"] is None


@pytest.mark.any_version
def test_what_endangers_held_keys_is_found(lab, accounts):
    lab.declare()
    holder = accounts.worker("holder")
    accounts.hold(holder)
    plain = lab.worker("plain", "--key", "account", "--parallel", 2, *HANDLER)
    lab.api("PUT", "policies", lab.vhost, "p", pattern="held", definition={"expires": 10**9})
    found = problems(once(lab, lambda status: "mixed-hold" in problems(status)))
    lab.fix(found["held-unsafe"])
    stop(holder)
    accounts.send("b")
    plain.wait_for("left")
    found = problems(once(lab, lambda status: status["state"] == "no-consumers"))
    assert found.keys() == {"no-consumer", "held", "mixed-hold"}
    lab.plain("theirs")
    once(lab, lambda status: problems(status).get("passes-held", {}).get("severity") == "critical")


@pytest.mark.any_version
def test_the_exporter_shows_a_groups_held_keys_also_when_its_workers_have_gone(lab):
    lab.declare("classic", "--partitions", FEW_NAMES + 1)
    accounts = Accounts(lab, "q.1")
    worker = Accounts(lab).worker("w")
    accounts.hold(worker)
    exporter = Exporter(lab)
    shown = exporter.shows({"sacctl_held_key_messages q.1": 3, "sacctl_held q.0": 0})
    assert shown["sacctl_queues"] == FEW_NAMES + 1
    stop(worker)
    shown = exporter.shows({"sacctl_finding q.1 no-consumer": 1, "sacctl_held q.1": 1})
    assert "sacctl_held_keys q.1" not in shown
    assert [each["name"] for each in lab.json("status", "q")["queues"] if each["held"]] == ["q.1"]
