"""The commands of the how-to pages print what the pages show. test_sandbox.py has the first run."""

import json
import os

import pytest

from tests.integration.harness import ROOT, SAC, eventually
from tests.integration.harness.manual import Reader

pytestmark = [pytest.mark.any_version, pytest.mark.long]
PAGES = sorted((ROOT / "docs/how-to").glob("*.md"))


def own_consumers(lab, kind="classic"):
    lab.theirs(kind, "orders")
    for tag in "billing-1", "billing-2":
        lab.plain(tag, "orders")


def two_queues(lab):
    own_consumers(lab)
    lab.theirs("classic", "invoices")


def limited_queue(lab):
    """As a 4.x quorum queue is by default."""
    limit = {"delivery-limit": 20}
    lab.api("PUT", "policies", lab.vhost, "default", pattern="^orders$", definition=limit)
    own_consumers(lab, "quorum")


def workers(lab):
    """Their handler fails on an unknown currency, until there is a file named `fixed`."""
    lab.declare(queue="orders")
    (lab.folder / "handle-order").write_text("#!/bin/sh\n[ -e fixed ] || ! grep -q XXX\n")
    (lab.folder / "handle-order").chmod(0o700)
    for name in "a", "b":
        command = "--", "./handle-order"
        lab.worker(name, *command, queue="orders", env={"SACCTL_HOST_NAME": f"host-{name}"})


def blocked_queue(lab):
    workers(lab)
    lab.send('{"order": 7, "currency": "XXX"}', queue="orders", message_id="4711")
    lab.send(*['{"currency": "EUR"}'] * 5, queue="orders")
    lab.workers[0].wait_for("failed", attempt=2)


def dead_letters(lab):
    route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders.dead"}
    with lab.channel() as channel:
        channel.queue_declare("orders.dead", durable=True)
        channel.queue_declare("orders", durable=True, arguments=SAC | route)
        for number in 4711, 4712, 4713:
            lab.send(json.dumps({"order": number}), queue="orders", message_id=str(number))
            channel.basic_reject(channel.basic_get("orders")[0].delivery_tag, requeue=False)
    eventually(lambda: lab.ready("orders.dead") == 3)
    lab.plain("billing-1", "orders")


def plain_queue(lab):
    with lab.channel() as channel:
        channel.exchange_declare("shop", "topic", durable=True)
        channel.queue_declare("orders", durable=True)
        channel.queue_bind("orders", "shop", "order.*")


def application_logs(lab):
    for name, versions in ("app-1", (1, 2, 3)), ("app-2", (3, 4, 5)):
        start = 1798000000 + 10 * versions[0]
        lines = ({"ts": start + v, "msg": "handled", "order": 7, "version": v} for v in versions)
        (lab.folder / f"{name}.log").write_text("".join(json.dumps(e) + "\n" for e in lines))


WHAT_THE_READER_HAS = {
    "check-your-queues": two_queues,
    "lift-a-delivery-limit": limited_queue,
    "migrate-a-queue": plain_queue,
    "move-the-active-role": workers,
    "runbook": blocked_queue,
    "send-back-dead-letters": dead_letters,
    "set-up-alerts": own_consumers,
    "unblock-a-queue": blocked_queue,
    "verify-your-logs": application_logs,
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_how_to_prints_what_it_shows(lab, page):
    assert "```console" in page.read_text()
    if page.stem in WHAT_THE_READER_HAS:
        WHAT_THE_READER_HAS[page.stem](lab)
    lab.keep(Reader(lab.env, lab.folder, lab.vhost)).follow(page.read_text())


@pytest.mark.parametrize("line", ["sacctl status", "sacctl status orders", "sacctl check"])
def test_the_reader_waits_for_the_statistics_of_a_new_queue(tmp_path, line):
    """A real broker has them at the first look nearly always, so a script plays the late one."""
    lagging = tmp_path / "sacctl"
    lagging.write_text("#!/bin/sh\n[ -e seen ] && echo 0 unacked || echo ? unacked | tee seen\n")
    lagging.chmod(0o700)
    reader = Reader({"PATH": f"{tmp_path}:{os.defpath}"}, tmp_path)
    try:
        reader.follow(f"```console\n$ {line}\n0 unacked\n```\n")
        assert "? unacked" in reader.shown_since(0)
    finally:
        reader.kill()
