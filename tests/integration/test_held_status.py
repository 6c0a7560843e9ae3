"""What an operator sees of held keys."""

import signal

import pytest

from tests.integration.harness import Accounts, eventually, no_api


@pytest.fixture
def accounts(lab):
    return Accounts(lab)


def once_held(lab, messages, *args, **options):
    def look():
        status = lab.status("q", *args, code=None, **options)
        is_counted = status["held"] and status["held"]["messages"] == messages
        return is_counted and status["unacked"] in (0, None) and status

    return eventually(look, 60)


def test_held_keys_are_shown_with_or_without_a_worker(lab, accounts, kind):
    lab.declare(kind)
    worker = accounts.worker("first")
    accounts.hold(worker)
    held = once_held(lab, 3)["held"]
    assert held["is_whole"] and [(k["key"], k["messages"]) for k in held["keys"]] == [("a", 3)]
    worker.signal(signal.SIGTERM)
    worker.ends()
    held = eventually(lambda: (seen := lab.status()["held"])["messages"] and seen, 60)
    assert (held["keys"], held["key_count"], held["is_whole"]) == ([], None, False)
    assert lab.status(env=no_api(), code=None)["held"]
    accounts.fix()
    accounts.worker("second").wait_for("resumed")
    eventually(lambda: lab.status()["held"] is None, 60)
