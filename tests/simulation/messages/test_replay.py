import json

import pytest
from pika.spec import BasicProperties

from tests.simulation.lab import NO_LIMIT
from tests.simulation.rabbit.line import V43
from tests.simulation.rabbit.queues import Message

EASYNETQ = "EasyNetQ.SystemMessages.Error, EasyNetQ"


@pytest.fixture
def services(lab):
    for name in "sales", "billing":
        lab.queue(name, dead_letter_exchange="dlx", bind=("shop", f"{name}.*"))
    lab.queue("error", sac=False, bind=("dlx", "#"))


def test_unacked_messages_count_against_a_length_limit(lab, kind):
    """C5."""
    lab.queue("q", kind, max_length=10)
    lab.queue("q.parked")
    lab.send("q", 8)
    lab.send("q.parked", 5)
    application = lab.application("q", prefetch=5, work=None)
    assert "could be lost" in lab.run("replay q --yes", code=1).stderr
    application.close()
    assert (lab.lost, len(lab.bodies("q"))) == ([], 10)


def test_a_small_limit_is_no_obstacle_while_the_queue_is_consumed(lab, kind):
    lab.queue("q", kind, max_length=3)
    lab.queue("q.parked")
    lab.send("q.parked", 7)
    lab.application("q", prefetch=5)
    lab.run("replay q --yes")
    assert lab.handled["q"] == lab.sent


@pytest.mark.parametrize("seed", range(12))
def test_a_size_that_is_older_than_the_count_lets_nothing_in(new_lab, kind, seed):
    lab = new_lab(V43, seed)
    lab.queue("q", kind, max_length_bytes=1000)
    lab.queue("q.parked")
    lab.send("q.parked", size=300)
    lab.send("q", size=10)
    lab.wait(20 + seed / 2)
    lab.send("q", 9, size=100)
    assert "could be lost" in lab.run("replay q --yes", code=1).stderr


def test_a_policy_that_cannot_be_read_may_be_a_limit(lab, failing):
    """C5."""
    lab.queue("q")
    lab.queue("q.parked")
    lab.policy("^q$", max_length=1)
    application = lab.application("q", work=None)
    lab.send("q")
    lab.send("q.parked")
    lab.run("replay q --yes", code=5, interference=failing("policies"))
    application.close()
    assert not lab.lost


@pytest.mark.parametrize(
    "header", ["NServiceBus.FailedQ", "rbs2-source-queue", "x-original-routingKey"]
)
def test_only_what_a_framework_gives_to_this_queue_goes(lab, services, header):
    """C7."""
    for name in "sales", "billing", "sales":
        lab.send("error", prefix=name, headers={header: name})
    lab.send("error", prefix="unknown")
    plan = lab.run("replay sales --from error").stderr.partition("Go on?")[0]
    assert "2  failed on 'sales'\n" in plan and "1  failed on 'billing', which stay" in plan
    assert "1  of unknown origin, which stay" in plan
    assert (lab.bodies("sales"), lab.bodies("error")) == (
        ["sales1", "sales2"],
        ["billing1", "unknown1"],
    )
    assert header not in lab.node.queues["sales"].messages[0].headers


def test_an_unknown_origin_goes_only_when_the_user_says_so(lab, services):
    """C7."""
    lab.send("error", prefix="billing", headers={"NServiceBus.FailedQ": "billing"})
    lab.send("error", 3)
    assert "--unknown-origin" in lab.run("replay sales --from error --yes", code=1).stderr
    lab.run("replay sales --from error --yes --id billing1", code=1)
    lab.run("replay sales --from error --yes --id m2")
    lab.run("replay sales --from error --yes --unknown-origin")
    assert (lab.bodies("sales"), lab.bodies("error")) == (["m2", "m1", "m3"], ["billing1"])


def test_a_framework_gives_up_on_a_message_that_came_through_a_delay_queue(lab, services):
    """C7, C8."""
    lab.queue("delay", sac=False, message_ttl=10, dead_letter_exchange="shop", bind=("later", "#"))
    for name in "billing", "sales":
        lab.send(f"{name}.new", exchange="later", prefix=name)
        lab.wait(1)
        failed = lab.node.queues[name].fresh.popleft()
        failed.headers["NServiceBus.FailedQ"] = name
        lab.node.queues["error"].enqueue(failed)
    lab.run("replay sales --from error --yes")
    assert (lab.bodies("sales"), lab.bodies("error")) == (["sales1"], ["billing1"])


def test_records_that_disagree_still_rule_out_the_queues_that_none_names(lab, services):
    """C7."""
    for other in "mail", "sales":
        headers = {"NServiceBus.FailedQ": "billing", "rbs2-source-queue": other}
        lab.send("error", prefix=other, headers=headers)
    lab.queue("audit", bind=("shop", "*.audited"))
    route = {"x-original-exchange": "shop", "x-original-routingKey": "billing.audited"}
    lab.send("error", prefix="routed", headers=route)
    lab.run("replay sales --from error --yes --unknown-origin")
    assert (lab.bodies("sales"), lab.bodies("error")) == (["sales1"], ["mail1", "routed1"])


def test_the_plan_for_an_id_lists_no_other_message_as_going(lab, services):
    lab.send("error", 3, headers={"NServiceBus.FailedQ": "sales"})
    said = lab.run("replay sales --from error --yes --id m3").stdout
    assert "2  failed on 'sales', which stay" in said and "1  failed on 'sales'\n" in said


def test_a_recorded_exchange_and_key_count_only_if_they_lead_to_one_queue(lab, services):
    """C7."""
    lab.queue("audit", bind=("shop", "*.audited"))
    for key in "sales.new", "billing.new", "sales.audited", "nobody":
        lab.send("error", headers={"x-original-exchange": "shop", "x-original-routingKey": key})
    lab.run("replay sales --from error --yes")
    assert [(each.body, each.key) for each in lab.node.queues["sales"].messages] == [
        (b"m1", "sales.new")
    ]


def test_a_wrapper_is_never_sent(lab, services):
    """C7."""
    body = json.dumps({"Queue": "sales", "RoutingKey": "sales.new", "Message": "{}"}).encode()
    lab.node.publish(Message(body, BasicProperties(type=EASYNETQ, message_id="w"), "", "error"))
    for options in "", "--unknown-origin", "--id w":
        assert "Hosepipe" in lab.run(f"replay sales --from error --yes {options}", code=1).stderr
    assert not lab.bodies("sales")


def test_another_queues_parked_messages_stay(lab, services):
    """C7."""
    lab.send("billing")
    lab.run("park billing --yes")
    lab.run("replay sales --from billing.parked --yes")
    assert lab.bodies("billing.parked") == ["m1"]
    lab.run("replay sales --from billing.parked --died-on billing --yes")
    assert not lab.node.queues["sales"].messages[0].headers


def test_a_message_belongs_to_the_queue_of_its_last_death(lab, services):
    """C8."""
    lab.queue("delay", sac=False, message_ttl=10, dead_letter_exchange="shop", bind=("later", "#"))
    for name in "sales", "billing":
        lab.send(f"{name}.new", exchange="later", prefix=name)
        lab.wait(1)
        lab.reject(name)
    assert "died on 'sales'" in lab.run("peek error --yes").stdout
    lab.run("replay sales --from error --yes")
    assert (lab.bodies("sales"), lab.bodies("error")) == (["sales1"], ["billing1"])
    assert lab.node.queues["sales"].messages[0].key == "sales.new"


@pytest.mark.parametrize("leads_back", [True, False])
def test_a_message_that_left_its_retry_loop_belongs_to_the_loops_queue(lab, leads_back):
    """C8. Its consumer has given up, and published it to the error queue with all its headers."""
    lab.queue("error", sac=False)
    pay = lab.queue("pay", dead_letter_exchange="", dead_letter_routing_key="retry")
    onward = "pay" if leads_back else "error"
    lab.queue(
        "retry", sac=False, message_ttl=100, dead_letter_exchange="", dead_letter_routing_key=onward
    )
    lab.send("pay")
    lab.reject("pay")
    lab.wait(1)
    if leads_back:
        lab.node.queues["error"].enqueue(pay.fresh.popleft())
    lab.run("replay pay --from error --yes")
    assert lab.bodies("pay") == ["m1"] * leads_back


@pytest.mark.parametrize("option", ["", "--died-on q.held"])
def test_held_copies_go_back_as_the_original_messages(lab, kind, option):
    """C9."""
    lab.queue("q", kind, **{"delivery_limit": NO_LIMIT} if kind == "quorum" else {})
    lab.queue("dead", sac=False, bind=("dlx", "#"))
    worker = lab.worker("a", key=("account",), hold=True, retry_max=1)
    held = lab.send("q", 3, headers={"account": "x"}, content_type="text/plain")
    lab.failing.add("m1")
    lab.send("q", 30, prefix="other", headers={"account": "y"})
    lab.until(lambda: not lab.bodies("q"))
    worker.kill()
    lab.wait(1)
    lab.policy(r"\.held$", dead_letter_exchange="dlx")
    lab.reject("q.held")
    lab.run(f"replay q --from dead --force --yes {option}")
    assert lab.bodies("q") == held
    first = lab.node.queues["q"].messages[0]
    assert (first.headers, first.properties.content_type) == ({"account": "x"}, "text/plain")


def test_each_of_several_ids_is_sent(lab, kind):
    """C11."""
    lab.queue("q")
    lab.queue("q.parked", kind, **{"delivery_limit": NO_LIMIT} if kind == "quorum" else {})
    rest = [each for each in lab.send("q.parked", 50) if each not in ("m15", "m30", "m45", "m2")]
    lab.run("replay q --id m45 --id m15 --id m30 --id m15 --yes")
    assert lab.bodies("q") == ["m15", "m30", "m45"]
    said = lab.run("replay q --id m2 --id m15 --id nothing --yes", code=1).stderr
    assert "has the id 'm15', 'nothing'" in said and "Replayed so far: 1" in said
    assert lab.bodies("q.parked") == rest


def test_a_queue_that_may_have_been_migrated_gets_nothing(lab, failing):
    """C2."""
    lab.queue("q", bind=("shop", "#"))
    lab.queue("q.parked")
    lab.send("q.parked")
    lab.run("migrate q new --watch-for 0 --yes")
    lab.run("replay q --yes", code=5, interference=failing("sacctl."))
    assert lab.bodies("q.parked") == ["m1"]
