import re

import pytest

from tests.integration.harness import SAC, eventually

pytestmark = pytest.mark.each_version


@pytest.mark.quick
def test_equals_an_applications_own_declare_in_either_order(lab):
    lab.run("declare", "ours-first")
    with lab.channel() as channel:
        for queue in "ours-first", "theirs-first":
            channel.queue_declare(queue, durable=True, arguments=SAC)
    assert lab.json("declare", "theirs-first")["created"] is False
    assert '{"x-single-active-consumer": true}' in lab.run("declare", "ours-first").stdout


def test_printed_arguments_let_an_application_declare_it(lab, kind):
    declared = lab.json("declare", "q", "--type", kind, "--arg", "x-max-length=5")
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments=declared["arguments"])
    assert lab.api("GET", "queues", lab.vhost, "q")["type"] == declared["type"] == kind


@pytest.mark.rabbitmq(since="3.11")
def test_the_vhosts_default_type_gets_its_delivery_limit(lab):
    lab.api("PUT", "vhosts", lab.vhost, default_queue_type="quorum")
    for _ in range(2):
        declared = lab.json("declare", "q")
    queue = lab.api("GET", "queues", lab.vhost, "q")
    assert declared["type"] == queue["type"] == "quorum"
    assert queue["arguments"].get("x-delivery-limit") == 2**31 - 1


@pytest.mark.quick
def test_says_what_differs_and_changes_nothing(lab):
    lab.declare("quorum", "--arg", "x-max-length=5")
    said = lab.run("declare", "q", "--type", "classic", code=4).stderr
    assert "x-queue-type is quorum; asked for: classic" in said
    assert "x-max-length is 5; asked for: not set" in said
    assert lab.api("GET", "queues", lab.vhost, "q")["type"] == "quorum"


def test_a_plain_queue_points_to_migrate(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True)
    said = lab.run("declare", "q", code=4).stderr
    assert "not a single-active-consumer queue" in said and "sacctl migrate q q-v2" in said


@pytest.mark.quick
def test_binds_and_refuses_a_missing_exchange_before_making_anything(lab):
    assert "no exchange 'nope'" in lab.run("declare", "q", "--bind", "nope:k", code=4).stderr
    assert not lab.queues()
    lab.declare("classic", "--bind", "amq.topic:order.*")
    with lab.channel() as channel:
        channel.basic_publish("amq.topic", "order.paid", b"x")
    eventually(lambda: lab.ready() == 1)


def test_never_sets_a_limit_that_drops_at_once(lab):
    old = lab.version < (4,)
    done = lab.run("declare", "q", "--type", "quorum", "--arg", "x-delivery-limit=-1", code=2 * old)
    assert ("drops" in done.stderr) == old


@pytest.mark.parametrize(
    "argument", ["x-single-active-consumer=false", "x-max-length=many", "x-queue-type=stream", "a"]
)
def test_refuses_a_bad_argument(lab, argument):
    lab.run("declare", "q", "--arg", argument, code=2)
    assert not lab.queues()


def test_a_message_survives_thirty_failovers(lab):
    lab.declare("quorum")
    lab.run("publish", "q", "--count", 1)
    for _ in range(30):
        holder = lab.plain("holder", reply=None)
        eventually(lambda holder=holder: holder.bodies)
        holder.kill()
    lab.worker("last", "--count", 1).ends()
    assert lab.verify()["messages"] == 1


def test_an_argument_that_the_broker_does_not_compare_still_differs(lab):
    lab.declare()
    assert "x-ours is not set" in lab.run("declare", "q", "--arg", "x-ours=1", code=4).stderr


@pytest.mark.parametrize("asked", [[], ["--type", "quorum"]])
def test_an_applications_quorum_queue_is_already_there_with_its_hazards(lab, asked):
    lab.theirs("quorum", delivery_limit=5, dead_letter_exchange="d")
    done = lab.run("declare", "q", *asked)
    assert "Already there" in done.stdout and "more than 5 times" in done.stderr
    lab.theirs("quorum", queue="bare")
    arguments = lab.json("declare", "bare", *asked)["arguments"]
    assert arguments == SAC | {"x-queue-type": "quorum"}
    assert "asked for: 9" in lab.run("declare", "q", "--arg", "x-delivery-limit=9", code=4).stderr


def test_an_exchange_with_colons_is_bound_and_never_another(lab):
    def bound(queue, text, **options):
        lab.run("declare", queue, "--bind", text, **options)
        bindings = lab.api("GET", "queues", lab.vhost, queue, "bindings")
        return [(each["source"], each["routing_key"]) for each in bindings if each["source"]]

    whole = "Shop.Events:OrderPlaced"
    lab.api("PUT", "exchanges", lab.vhost, whole, type="fanout")
    assert bound("a", whole) == [(whole, "")]
    assert bound("b", "amq.fanout") == [("amq.fanout", "")]
    assert bound("c", "amq.topic:a:b") == [("amq.topic", "a:b")]
    lab.api("PUT", "exchanges", lab.vhost, "Shop.Events", type="topic")
    forms = re.findall(
        "--bind '(.*)'$", lab.run("declare", "d", "--bind", whole, code=2).stderr, re.M
    )
    assert bound("d", forms[0]) == [("Shop.Events", "OrderPlaced")]
    assert bound("e", forms[1]) == [(whole, "")]


def test_it_says_what_it_bound_to_an_existing_queue(lab):
    lab.declare()
    shown = lab.run("declare", "q", "--bind", "amq.topic:k").stdout
    assert "Already there" not in shown and "exchange 'amq.topic', with the key 'k'" in shown


@pytest.mark.parametrize("group", [[], ["--partitions", 2]])
@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("x-dead-leter-exchange=d", "Did you mean 'x-dead-letter-exchange'"),
        ("x-single-active-consumer=yes", "can only be true"),
    ],
)
def test_a_mistyped_argument_makes_nothing(lab, argument, said, group):
    assert said in lab.run("declare", "q", "--arg", argument, *group, code=2).stderr
    assert not lab.queues()
    assert "q" not in [each["name"] for each in lab.api("GET", "exchanges", lab.vhost)]
