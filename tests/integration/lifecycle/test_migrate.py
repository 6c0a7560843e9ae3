"""`migrate` off its happy path, `delete`, and checks that change nothing."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from tests.integration.harness import ROOT, eventually, no_api
from tests.integration.traffic import UNWATCHED, Traffic, plain_queue, topology

MIGRATE = "migrate", "old", "q", "--yes", *UNWATCHED


def test_new_stays_closed_while_migrate_is_dead_and_old_is_not_drained(lab):
    matching = {"x-match": "all", "kind": "order", "n": 1}
    plain_queue(lab, "amq.headers", matching)
    with lab.channel() as channel:
        channel.queue_declare("bystander", durable=True)
        channel.queue_bind("bystander", "amq.headers", "", matching)
    traffic = Traffic(lab, "amq.headers")
    first = lab.start(*MIGRATE).said("nobody consumes 'old'")
    assert "another `sacctl migrate`" in lab.run(*MIGRATE, code=1).stderr
    assert lab.findings()["migrating"]["severity"] == "note"
    first.kill()
    least = lab.user("management", read="^q$")
    worker = lab.worker("a", env=least, wait=False).waits_for_a_migration()
    blind = lab.run("consume", "q", env=no_api(), code=5).stderr
    assert "migration" in blind and "closed" in lab.run("peek", "q", "--yes", code=1).stderr
    assert "being migrated" in lab.run("delete", "old", "--yes", "--force", code=1).stderr
    assert "timed out" in lab.run(*MIGRATE, "--timeout", 1, code=1).stderr
    found = lab.findings()
    assert found.keys() == {"migrating"} and worker.records == []
    traffic.consume_plainly("old")
    lab.fix(found["migrating"], "--yes")
    assert traffic.assert_exactly_once_and_in_order("q") == lab.ready("bystander")
    assert "open already" in lab.run(*MIGRATE).stdout
    assert topology(lab)[0] == {"old", "q", "bystander"}


def test_a_publisher_that_names_old_or_an_early_consumer_keeps_new_closed(lab):
    plain_queue(lab)
    lab.plain("fast", "old")
    direct = lab.start("publish", "old", "--count", 10**6, "--rate", 3)
    migration = lab.start(*MIGRATE).said("'old' still receives")
    early = lab.plain("early")
    migration.said("has a consumer too early").ends(1)
    early.kill()
    direct.kill()
    with lab.channel() as channel:
        channel.queue_bind("old", "amq.topic", "order.*")
    assert "was bound again" in lab.run(*MIGRATE, code=1).stderr
    assert lab.findings()["migrating"]["severity"] == "warning"


def test_the_plan(lab):
    plain_queue(lab, **{"x-dead-letter-exchange": "d", "x-max-priority": 3})
    lab.api("PUT", "policies", lab.vhost, "was", pattern="^old$", definition={"max-length": 5})
    lab.policy({"message-ttl": 5000}, "will")
    lab.user(read="^old$")
    before = topology(lab)
    assert "message-ttl is 5 s" in lab.run(*MIGRATE, code=1).stderr
    plan = lab.json("migrate", "old", "q", "--type", "quorum", "--dry-run", "--force")
    assert plan["bindings"] == [{"exchange": "amq.topic", "key": "order.*", "arguments": {}}]
    assert plan["arguments"]["x-dead-letter-exchange"] == "d"
    assert plan["left_behind"] == ["x-max-priority"]
    assert "'was'" in plan["policies_that_stop"][0] and "'will'" in plan["policies_that_start"][0]
    assert "waits for 5,000 ms" in plan["warnings"][0] and "may read 'old'" in plan["warnings"][1]
    weak = lab.user("management", r"^sacctl\.", r"^sacctl\.|^q$", r"^sacctl\.|^old$|^q$")
    shown = lab.run(*MIGRATE, env=weak, code=3).stdout
    assert all(
        each in shown for each in ("configure on 'q'", "write on 'old'", "read on 'amq.topic'")
    )
    assert topology(lab) == before


def test_the_least_permissions(lab):
    plain_queue(lab)
    own = r"^sacctl\.|^q$"
    user = lab.user("management", own, f"{own}|^old$", rf"{own}|^old$|^amq\.topic$")
    only_orders = {"exchange": "amq.topic", "write": "^$", "read": r"^order\."}
    lab.api("PUT", "topic-permissions", lab.vhost, user["SACCTL_USERNAME"], **only_orders)
    plan = lab.json("migrate", "old", "q", "--type", "quorum", "--yes", "--watch-for", 1, env=user)
    assert "shovels" in plan["unchecked"][0]
    with lab.channel() as channel:  # As the application will, with what the plan has shown.
        channel.queue_declare("q", durable=True, arguments=plan["arguments"])


def test_refusals_change_nothing(lab):
    plain_queue(lab)
    lab.declare(queue="unbound")
    lab.declare("classic", "--bind", "amq.topic:#", queue="bound")
    lab.declare(queue="full")
    lab.send(b"x", queue="full")
    lab.declare(queue="used")
    lab.plain("there", "used")
    lab.declare("classic", "--partitions", 2, queue="g")
    lab.api("PUT", "exchanges", lab.vhost, "hash", type="x-modulus-hash")
    lab.declare("classic", "--bind", "hash", queue="hashed")
    lab.declare("classic", "--partitions", 2, queue="loose")
    with lab.channel() as channel:
        channel.queue_unbind("loose.1", "loose", "")
        channel.exchange_declare("logs", "topic", durable=True)
        channel.exchange_bind("logs", "amq.topic", "#")
        channel.queue_declare("logs.0", durable=True)
    before = topology(lab)
    for words, code, cause in [
        ("unbound q", 4, "no bindings"),
        ("hashed q", 4, "x-modulus-hash"),
        ("g.0 q", 4, "partition"),
        ("missing q", 4, "no queue"),
        ("missing bound", 4, "no queue"),
        ("logs q", 4, "are no group"),
        ("old loose --key routing-key", 4, "not bound to exactly"),
        ("old q --partitions 2 --key routing-key --arg x-message-ttl=-5", 2, "RabbitMQ refuses"),
        ("old old", 2, "the same"),
        ("old bound", 4, "bound already"),
        ("old hash", 4, "an exchange has the name"),
        ("old full", 1, "empty"),
        ("old used", 1, "consumer"),
        ("old unbound --type quorum", 4, "--type is classic"),
        ("old q --partitions 2", 2, "--key routing-key"),
        ("old q --arg x-max-length=many", 2, "RabbitMQ refuses"),
    ]:
        assert cause in lab.run("migrate", *words.split(), *MIGRATE[3:], code=code).stderr
    assert topology(lab) == before


@pytest.mark.quick
def test_not_sac_and_a_differing_queue_print_the_command(lab, kind):
    plain_queue(lab, **{"x-queue-type": kind})
    assert "sacctl migrate old old-v2" in lab.run("declare", "old", code=4).stderr
    not_sac = lab.findings("old")["not-sac"]
    assert "a dead-letter or retry queue is fine" in not_sac["message"]
    lab.fix(not_sac, "--yes", *UNWATCHED)
    assert lab.findings("old-v2").keys() == {"no-consumer", "old-queue"}
    said = lab.run("declare", "old-v2", "--arg", "x-max-length=5", code=4).stderr
    assert "sacctl migrate old-v2 old-v2-v2 --arg x-max-length=5" in said


@pytest.mark.each_version
def test_the_end_of_the_watch_gets_no_publisher_a_nack(lab):
    plain_queue(lab)
    stopping = threading.Event()

    def publish_with_confirms():
        with lab.channel() as channel:
            channel.confirm_delivery()
            while not stopping.is_set():
                channel.basic_publish("amq.topic", "order.1", b"")  # A nack raises.

    def is_tapped():
        bound = lab.api("GET", "exchanges", lab.vhost, "amq.topic", "bindings", "source")
        return ".tap." in json.dumps(bound)

    with ThreadPoolExecutor() as pool:
        publishers = [pool.submit(publish_with_confirms) for _ in range(3)]
        try:
            for _ in range(3):
                migration = lab.start("migrate", "old", "q", "--dry-run").said("watching")
                assert is_tapped()
                migration.signal(signal.SIGINT)
                migration.popen.wait(60)
                eventually(lambda: not is_tapped())
        finally:
            stopping.set()
    assert [each.exception() for each in publishers] == [None] * 3


@pytest.mark.long
def test_the_example(lab):
    assert (
        "0 lost, 0 reordered, 0 repeated" in lab.run(program=ROOT / "examples/migration.sh").stdout
    )


@pytest.mark.quick
def test_delete(lab, kind):
    lab.declare(kind, "--partitions", 2)
    for lot in "q.0.parked", "q.1.parked":
        lab.declare(kind, queue=lot)
    lab.send(b"parked", queue="q.1.parked")
    assert "partition" in lab.run("delete", "q.0", "--yes", code=4).stderr
    lab.run("delete", "q", code=2)
    lab.send(b"precious", queue="q.1")
    assert "has 1 ready" in lab.run("delete", "q", "--yes", code=1).stderr
    consumer = lab.plain("it", "q.1")
    eventually(lambda: consumer.bodies and not lab.ready("q.1"))
    assert "a consumer" in lab.run("delete", "q", "--yes", code=1).stderr
    consumer.kill()
    assert "'q.1.parked' stays" in lab.run("delete", "q", "--yes").stderr
    assert topology(lab)[0] == {"q.1.parked"}
    lab.run("delete", "q.1.parked", "--yes", "--force")
    lab.run("delete", "q", "--yes", code=4)
    assert topology(lab)[0] == set()


@pytest.mark.parametrize("group", [[], ["--partitions", 2, "--key", "routing-key"]])
def test_a_dry_declare(lab, group):
    shown = lab.run("declare", "q", "--bind", "amq.topic:k", "--dry-run", *group).stdout
    assert "Would declare" in shown and "Would bind" in shown and topology(lab) == (set(), set())


@pytest.mark.parametrize("whole", [True, False])
def test_a_real_export_gives_the_findings_of_the_broker(lab, whole):
    lab.theirs("quorum", max_length=3)
    lab.theirs("classic", "safe")
    lab.policy({"message-ttl": 5000})
    lab.policy({"expires": 600000}, "fleet", "operator-policies")
    with lab.channel() as channel:
        channel.queue_declare("plain", durable=True)
        channel.queue_declare("typo", durable=True, arguments={"x-single-active-consumers": True})
    export = lab.api("GET", "definitions", *([] if whole else [lab.vhost]))
    text = json.dumps(export, indent=2).replace("\n", "\r\n")
    (lab.folder / "saved.json").write_text(text, "utf-8-sig", newline="")
    nowhere = no_api() | {"SACCTL_URL": "amqp://127.0.0.1:1"}
    lines = lab.run("check", "--definitions", "saved.json", env=nowhere, code=2).stdout.splitlines()
    for queue in "q", "typo":
        in_file = {line.split()[3][:-1] for line in lines[1:] if line.split()[1] == f"{queue}:"}
        assert in_file == lab.findings(queue).keys() - {"no-consumer"}
    assert lab.run("check", "safe", "--definitions", "saved.json").stdout.startswith("SAC OK")


@pytest.mark.parametrize("value", [None, b"\xff", Decimal("1.5")])
def test_a_binding_that_the_api_garbles_is_refused(lab, value):
    plain_queue(lab, "amq.headers", {"x-match": "all", "a": value})
    assert "exact arguments" in lab.run(*MIGRATE, code=4).stderr


def test_a_migration_whose_new_queue_was_deleted_is_not_called_done(lab):
    plain_queue(lab)
    lab.send(b"waiting", queue="old")
    lab.run(*MIGRATE, "--timeout", 1, code=1)
    assert "--type is classic" in lab.run(*MIGRATE, "--type", "quorum", code=4).stderr
    lab.api("DELETE", "queues", lab.vhost, "q")
    assert "'q' was deleted" in lab.run(*MIGRATE, code=1).stderr
    assert topology(lab)[0] == {"old"}


def test_a_worker_that_was_away_finds_its_queue_closed(lab):
    plain_queue(lab)
    lab.send(b"waiting", queue="old")
    lab.declare()
    worker = lab.worker("a", "--heartbeat", 1)
    worker.signal(signal.SIGSTOP)
    eventually(lambda: "switched" in lab.run(*MIGRATE, "--timeout", 1, code=1).stderr)
    worker.signal(signal.SIGCONT)
    worker.waits_for_a_migration()


def test_delete_keeps_a_parked_message_that_is_unacked(lab):
    for queue in "q", "q.parked":
        lab.declare(queue=queue)
    lab.send(b"parked", queue="q.parked")
    with lab.channel() as channel:
        channel.basic_get("q.parked")
        assert "'q.parked' stays" in lab.run("delete", "q", "--yes").stderr
    eventually(lambda: lab.ready("q.parked") == 1)
