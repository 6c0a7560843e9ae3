import pytest

from sacctl.rabbit.markers import Marker
from tests.simulation.lab import NO_LIMIT
from tests.simulation.rabbit.line import V43
from tests.simulation.rabbit.node import Binding


def test_messages_that_come_at_the_question_are_seen_behind_a_slow_leader(lab):
    """C1."""
    queue = lab.queue("q", "quorum")

    def fill():
        lab.send("q", 50)
        queue.slow_until = lab.node.now + 2.5

    assert "50 ready" in lab.run("delete q", code=1, on_question=fill).stderr
    assert not lab.lost


def test_a_queue_that_loses_its_leader_at_the_question_stays(lab):
    """C1. Then the zeros come at once."""
    queue = lab.queue("q", "quorum")

    def fill():
        lab.send("q", 50)
        queue.has_leader = False

    lab.run("delete q", code=5, on_question=fill)
    assert not lab.lost


@pytest.mark.parametrize("seed", range(12))
def test_what_a_cancelled_consumer_holds_is_seen_in_any_phase(new_lab, seed):
    lab = new_lab(V43, seed)
    queue = lab.queue("q", "quorum")
    lab.wait(20)

    def take_one():
        lab.application("q", work=None)
        lab.send("q")
        queue.cancel(queue.active)

    assert "1 unacked" in lab.run("delete q", code=5, on_question=take_one).stderr


def test_a_migration_that_begins_at_the_question_is_seen(lab):
    """C2."""
    lab.queue("old", bind=("shop", "#"))
    lab.send("old")
    lab.run("migrate old new --watch-for 0 --timeout 1s --yes", code=1)
    marker = lab.node.exchanges.pop("new")
    said = lab.run("delete new", 1, on_question=lambda: lab.node.exchanges.update(new=marker))
    assert "is being migrated" in said.stderr


@pytest.mark.parametrize("by", ["argument", "policy"])
def test_the_only_queue_behind_a_dead_letter_exchange_stays(lab, by):
    """C3."""
    lab.queue("q", **{"dead_letter_exchange": "dlx"} if by == "argument" else {})
    if by == "policy":
        lab.policy("^q$", dead_letter_exchange="dlx")
    lab.queue("dead", sac=False, bind=("dlx", "#"))
    assert "'q' sends its dead letters to it" in lab.run("delete dead", code=1).stderr
    lab.queue("other", sac=False, bind=("dlx", "q"))
    lab.run("delete dead")
    assert "will be lost" in lab.run("delete other --force").stderr


def test_each_key_of_a_shared_dead_letter_exchange_counts_by_itself(lab):
    """C3."""
    lab.exchange("dlx", "direct")
    for name in "pay", "mail":
        lab.queue(name, dead_letter_exchange="dlx", dead_letter_routing_key=name)
        lab.queue(f"{name}.dead", sac=False, bind=("dlx", name))
    lab.run("delete pay.dead", code=1)
    lab.run("delete pay")
    lab.run("delete pay.dead")


def test_dead_letters_are_followed_through_further_exchanges(lab):
    """C3."""
    lab.queue("q", dead_letter_exchange="dlx", bind=("shop", "order.#"))
    lab.exchange("dlx", "topic", arguments={"alternate-exchange": "unrouted"})
    lab.queue("rest", sac=False, bind=("unrouted", "#"))
    lab.queue("orders", sac=False, bind=("inner", "order.*.paid"))
    lab.node.bind(Binding("dlx", "inner", True, "order.#"))
    for name in "rest", "orders":
        lab.run(f"delete {name}", code=1)


def test_a_queue_declared_again_inherits_no_marker(lab):
    """C4."""
    for name in "q", "other":
        lab.queue(name, dead_letter_exchange="dlx")
    for _ in range(2):
        lab.queue("dead", "quorum", sac=False, bind=("dlx", "#"), delivery_limit=20)
        for name in "other", "q":
            lab.send(name)
            lab.reject(name)
        lab.run("replay q --from dead --yes")
        lab.run("delete dead --force")


def test_every_marker_goes_with_its_queue(lab):
    """C4."""
    before = set(lab.node.exchanges)
    lab.queue("q")
    lab.queue("q.parked", "quorum", delivery_limit=NO_LIMIT)
    for marker in set(Marker) - {Marker.CLOSED}:
        lab.exchange(marker.name_for("q"), "fanout", internal=True)
    lab.exchange(Marker.RETURNED.name_for("q.parked"), "fanout", internal=True)
    lab.exchange("q")
    lab.run("delete q --force")
    assert (set(lab.node.exchanges) - before, lab.node.queues) == ({"q"}, {})


def test_a_partition_stays_when_its_groups_bindings_cannot_be_read(lab, failing):
    """C2."""
    lab.run("declare g --partitions 2 --type classic")
    lab.run("delete g.0", code=3, interference=failing("exchanges / g bindings source"))
    assert "g.0" in lab.node.queues
