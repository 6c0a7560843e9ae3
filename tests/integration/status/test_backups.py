"""Definitions that are exported beside workers, and what an import of them leaves behind."""

import signal
from contextlib import closing

import pytest

from tests.integration.harness import Sandbox, eventually
from tests.integration.harness.lab import dangling
from tests.integration.traffic import UNWATCHED, plain_queue

pytestmark = [
    pytest.mark.each_version,
    pytest.mark.broker(config="management_agent.disable_metrics_collector = true"),
]
"""Without statistics, only the control channel says who is in line, so a leftover would show."""


def exports(lab):
    """By rabbitmqctl and by the API, beside workers, a command that asks them, and migrations."""
    lab.declare()
    for name in "ab":
        lab.worker(name, "--", "true")
    plain_queue(lab)
    lab.run("migrate", "old", "new", "--yes", *UNWATCHED)
    lab.send(b"waits", queue="new")
    lab.run("migrate", "new", "newest", "--yes", *UNWATCHED, "--timeout", 1, code=1)

    def reply_queues():
        bound = lab.api("GET", "exchanges", lab.vhost, "sacctl.control", "bindings", "source")
        return sum(each["destination"].startswith("sacctl.reply.") for each in bound)

    before = reply_queues()
    asking = lab.start("wait", "q", "--standbys", 9)
    eventually(lambda: reply_queues() > before)
    both = lab.export(), lab.api("GET", "definitions")
    for each in asking, *lab.workers:
        each.signal(signal.SIGKILL)
    return both


def assert_only_a_new_worker_is_seen(lab):
    status = lab.status()
    assert (status["state"], status["standbys"]) == ("no-consumers", [])
    worker = lab.worker("c", "--", "true")
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: len(worker.records) == 3)
    status = lab.status()
    assert (status["active"]["name"], status["standbys"]) == ("c", [])


@pytest.mark.quick
def test_an_export_beside_workers_imports_and_leaves_no_ghost(lab):
    """C15."""
    for export in exports(lab):
        assert dangling(export) == []
        if not (3, 11) <= lab.version < (4,):  # 4.3 refuses a queue that has this argument.
            assert "x-queue-master-locator" not in str(export["queues"])
        lab.api("DELETE", "vhosts", lab.vhost)
        lab.api("POST", "definitions", **export)
        assert "sacctl.worker." in str(lab.api("GET", "bindings", lab.vhost))
    assert_only_a_new_worker_is_seen(lab)
    # Each further look at a leftover would put off its expiry.
    bound = lab.api("GET", "exchanges", lab.vhost, "sacctl.control", "bindings", "source")
    assert sum(each["routing_key"] == "q" for each in bound) == 1


@pytest.mark.long
def test_a_new_node_boots_from_it(lab):
    """C15."""
    exports(lab)
    with closing(Sandbox(config=f"load_definitions = {lab.folder / 'export.json'}")) as booted:
        assert "sacctl.worker." in str(booted.api("GET", "bindings", lab.vhost))
        restored = booted.env | {"SACCTL_VHOST": lab.vhost}
        assert lab.status(env=restored)["state"] == "no-consumers"
