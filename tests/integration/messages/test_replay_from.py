"""`replay --from`, on dead letters that RabbitMQ itself has made."""

from itertools import count

import pytest

from tests.integration.harness import Killer, eventually
from tests.integration.traffic import bodies, take_all

FROM_DLQ = "replay", "q", "--from", "dlq", "--yes"
LIFTED = {"x-delivery-limit": 2**31 - 1}


def dead_letter_queue(lab, kind, **arguments):
    with lab.channel() as channel:
        channel.queue_declare("dlq", durable=True, arguments={"x-queue-type": kind} | arguments)
        channel.queue_bind("dlq", "amq.fanout")
    for queue in "q", "other":
        dies = "--arg", "x-dead-letter-exchange=amq.fanout", "--arg", "x-dead-letter-routing-key=x"
        lab.declare("classic", *dies, "--bind", f"amq.topic:{queue}.*", queue=queue)


def let_die(lab, queue, *bodies):
    """They expire, as nobody consumes."""
    before = lab.ready("dlq")
    with lab.channel() as channel:
        for body in bodies:
            properties = lab.properties(expiration="0", message_id=body.decode(), headers={"n": 1})
            channel.basic_publish("amq.topic", f"{queue}.key", body, properties)
    eventually(lambda: lab.ready("dlq") == before + len(bodies))


def numbered(prefix, numbers):
    return [f"{prefix}{number}".encode() for number in numbers]


def test_five_thousand_of_two_queues_go_back_to_one_in_order(lab, kind):
    dead_letter_queue(lab, kind, **(LIFTED if kind == "quorum" else {}))
    for start in range(0, 2500, 500):
        for queue in "other", "q":
            let_die(lab, queue, *numbered(queue, range(start, start + 500)))
    looked = lab.json(*FROM_DLQ, "--dry-run")
    origins = {(each["queue"], each["reason"], each["count"]) for each in looked["origins"]}
    assert origins == {("q", "expired", 2500), ("other", "expired", 2500)}
    assert lab.json(*FROM_DLQ, "--id", "q7")["replayed"] == 1
    assert lab.json(*FROM_DLQ, "--count", 3)["replayed"] == 3
    assert "2,500  expired on 'other', which stay" in lab.run(*FROM_DLQ).stdout
    taken = take_all(lab)
    assert [body for _, _, body in taken] == numbered("q", [7, *range(7), *range(8, 2500)])
    assert taken[0][:2] == ("q.key", lab.properties(message_id="q7", headers={"n": 1}))
    assert (bodies(lab, "dlq"), lab.ready("other")) == (numbered("other", range(2500)), 0)


def test_a_delivery_limit_needs_no_policy_until_something_has_been_returned(lab):
    dead_letter_queue(lab, "quorum", **({"x-delivery-limit": 20} if lab.version < (4,) else {}))
    let_die(lab, "q", *numbered("q", range(1200)))
    for partly in ["--dry-run"], ["--count", 1], ["--id", "q1"]:
        assert "counts as a return" in lab.run(*FROM_DLQ, *partly, code=1).stderr
    lab.run(*FROM_DLQ)
    assert (bodies(lab), lab.ready("dlq")) == (numbered("q", range(1200)), 0)
    let_die(lab, "other", b"theirs")
    let_die(lab, "q", b"ours")
    assert "counts towards" in lab.run(*FROM_DLQ).stdout
    assert "an earlier replay has returned" in lab.run(*FROM_DLQ, code=1).stderr
    assert (bodies(lab), bodies(lab, "dlq")) == ([b"ours"], [b"theirs"])


def test_another_queues_letter_with_no_return_left_is_not_dropped(lab):
    dead_letter_queue(lab, "quorum", **{"x-delivery-limit": 1})
    let_die(lab, "other", b"theirs")
    let_die(lab, "q", b"ours")
    with lab.channel() as channel:
        channel.basic_get("dlq")
    eventually(lambda: lab.ready("dlq") == 2)
    lab.run(*FROM_DLQ)
    assert (bodies(lab), bodies(lab, "dlq")) == ([b"ours"], [b"theirs"])


@pytest.mark.any_version
def test_it_says_when_it_can_pass_no_more(lab):
    dead_letter_queue(lab, "classic")
    let_die(lab, "other", *numbered("other", range(10_000)))
    let_die(lab, "q", b"ours")
    assert "cannot pass more than 10,000" in lab.run(*FROM_DLQ, code=1).stderr
    assert lab.json(*FROM_DLQ, "--died-on", "other")["left"] == 0


@pytest.mark.any_version
def test_an_error_queue_and_mistaken_commands(lab):
    dead_letter_queue(lab, "classic")
    lab.send(b"failed", queue="dlq", headers={"NServiceBus.FailedQ": "q"})
    assert "--from=dlq" in lab.run("replay", "dlq", "--yes", code=2).stderr
    lab.run("replay", "q", "--from", "q", "--yes", code=2)
    lab.run("replay", "q", "--from", "missing", "--yes", code=4)
    lab.run(*FROM_DLQ)
    assert take_all(lab)[0][::2] == ("q", b"failed")
    lab.plain("alerting", "dlq")
    assert "another consumer" in lab.run(*FROM_DLQ, code=1).stderr


@pytest.mark.quick
@pytest.mark.any_version
def test_a_partitions_dead_letters_go_back_to_it(lab):
    dead_letter_queue(lab, "classic")
    dies = "--arg", "x-dead-letter-exchange=amq.fanout"
    lab.declare("classic", "--partitions", 3, *dies, queue="g")
    for partition in "g.1", "g.2":
        lab.send(partition.encode(), queue=partition, expiration="0")
    eventually(lambda: lab.ready("dlq") == 2)
    lab.run("replay", "g", "--from", "dlq", "--yes")
    assert [bodies(lab, f"g.{n}") for n in range(3)] == [[], [b"g.1"], [b"g.2"]]


def test_a_replayed_message_that_dies_again_names_an_exchange_that_leads_back(lab):
    dead_letter_queue(lab, "classic")
    let_die(lab, "q", b"again")
    lab.run(*FROM_DLQ)
    rejecting = lab.plain("theirs", reply="reject")
    eventually(lambda: lab.ready("dlq") == 1)
    rejecting.kill()
    ((_, properties, _),) = take_all(lab, "dlq")
    (death,) = properties.headers["x-death"]
    with lab.channel() as channel:
        channel.confirm_delivery()
        channel.basic_publish(death["exchange"], death["routing-keys"][0], b"by hand", None, True)
    eventually(lambda: lab.ready() == 1)


def test_a_kill_at_any_step_loses_nothing(lab, kind):
    dead_letter_queue(lab, kind, **(LIFTED if kind == "quorum" else {}))
    for queue in "other", "q":
        let_die(lab, queue, *numbered(queue, range(600)))
    for nth in count(30, 2):
        killer = lab.keep(Killer(lab.sandbox.port, nth))
        killer.victim = lab.start(*FROM_DLQ, env={"SACCTL_URL": killer.url})
        killer.has_victim.set()
        if killer.victim.popen.wait(60) != -9:
            break
    killer.victim.ends()
    assert nth > 40
    assert list(dict.fromkeys(bodies(lab))) == numbered("q", range(600))
    assert bodies(lab, "dlq") == numbered("other", range(600))
