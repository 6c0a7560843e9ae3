"""What counts as sending to a queue by its name, and the watch for publishers that do."""

import random

import pytest

from sacctl.lifecycle.direct_senders import by_alternates, by_policies, by_shovels
from sacctl.lifecycle.migrate.tap import Inflow, Reading
from sacctl.rabbit.queues import target_of
from sacctl.rabbit.routing import Exchange

QUEUE, GROUP = target_of("a b", None), target_of("g", 2)


@pytest.mark.parametrize(
    ("target", "settings", "leads"),
    [
        (QUEUE, {"dest-queue": "a b"}, True),
        (QUEUE, {"dest-queue": "other"}, False),
        (QUEUE, {"dest-exchange": "", "dest-exchange-key": "a b"}, True),
        (QUEUE, {"dest-exchange": "x", "dest-exchange-key": "a b"}, False),
        (QUEUE, {"src-queue": "a b", "dest-queue": "other"}, False),
        (QUEUE, {"dest-address": "/queues/a%20b"}, True),
        (QUEUE, {"dest-address": "a b"}, True),
        (QUEUE, {"dest-queue": "a b", "dest-uri": "amqp://u:p@far/elsewhere"}, False),
        (QUEUE, {"dest-queue": "a b", "dest-uri": ["amqp:///elsewhere", "amqp://far/v%2F1"]}, True),
        (GROUP, {"dest-exchange": "g"}, True),
        (GROUP, {"dest-queue": "g.1"}, True),
        (GROUP, {"dest-address": "/exchanges/g/key"}, True),
    ],
)
def test_a_shovel(target, settings, leads):
    shovel = {"name": "s", "vhost": "/", "value": {"dest-uri": "amqp:///v%2F1"} | settings}
    assert bool(list(by_shovels(target, "v/1", [shovel]))) is leads


def test_a_groups_exchange_can_be_named_too():
    definitions = {"dead-letter-exchange": "g"}, {"alternate-exchange": "g"}, {"max-length": 1}
    policies = [{"name": str(n), "definition": each} for n, each in enumerate(definitions)]
    assert len(list(by_policies(GROUP, policies))) == 2
    exchanges = {"x": Exchange("direct", {"alternate-exchange": "g"}), "y": Exchange("direct", {})}
    assert len(list(by_alternates(GROUP, exchanges))) == 1
    assert not list(by_policies(target_of("g", None), policies))


def watch(chance, by_name, is_counted, bound_rates):
    """Each counter is reported at its own moments, and shows some seconds later."""
    rate, speed = chance.choice(bound_rates), chance.choice([0, 3, 50, 1000])
    interval = chance.choice([5, 5, 12])
    depth, history = chance.choice([0, 5000] if not by_name else [0]), {}
    totals = dict.fromkeys(["bound", "named", "finished", "tapped"], 0)
    for second in range(-30, 60):
        bound = chance.randint(0, 2 * rate) * (second < chance.choice([0, 60]))
        done = min(depth + bound + by_name, speed)
        depth += bound + by_name - done
        for name, more in ("bound", bound), ("named", by_name), ("finished", done):
            totals[name] += more
        totals["tapped"] += bound * (second >= 0)
        history[second] = totals | {"depth": depth}
    phases, delay = [chance.randrange(interval) for _ in range(3)], chance.randrange(5)
    inflow = Inflow()
    for at in range(60):
        queue, publisher, consumer = (
            history[at - delay - (at - delay - phase) % interval] for phase in phases
        )
        published = publisher["bound"] - publisher["tapped"] + publisher["named"] * is_counted
        revision = (at - delay) // interval if at >= delay else None
        tapped = history[at]["tapped"]
        inflow.add(Reading(at, tapped, revision, queue["depth"], consumer["finished"], published))
        if inflow.by_name:
            return True
    return False


@pytest.mark.parametrize("seed", range(10))
def test_the_watch_blames_no_binding_and_finds_who_names_the_queue(seed):
    chance = random.Random(seed)
    for _ in range(30):
        assert not watch(chance, 0, True, [0, 1, 40, 2000])
        assert watch(chance, 1, True, [0, 1, 40, 2000])
        assert watch(chance, 5, False, [0, 1])
