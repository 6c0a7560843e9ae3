"""What sacctl expects of each version of RabbitMQ, as read in the source of that version."""

import pytest

from sacctl.broker.failures import channel_failure
from sacctl.rabbit.behaviour import Behaviour, breaks_on_late_bindings
from sacctl.rabbit.hazards import hazards
from sacctl.rabbit.policies import copies, with_policies
from sacctl.rabbit.queues import Policy, Queue, parse_version

RELEASES = "3.10.8", "3.11.0", "3.12.0", "3.13.7", "4.0.5", "4.1.3", "4.2.5", "4.3.6"
MIRRORS = {"ha-mode": "all"}
DELAYS = {"delayed-retry-type": "all", "delayed-retry-min": 1000}


def behaviour(kind, release, arguments=None, policy=None, operator=None, **more):
    named = {f"x-{key}": value for key, value in (arguments or {}).items()}
    policies = [each and Policy("p", 0, each) for each in (policy, operator)]
    return Behaviour(Queue("q", "/", kind, named, *policies, **more), parse_version(release))


def findings(*args, **settings):
    return {finding.code: finding for finding in hazards(behaviour(*args, **settings))}


def rule(kind, name, **settings):
    return lambda release: getattr(behaviour(kind, release, **settings), name)


def finds(kind, code, **settings):
    return lambda release: code in findings(kind, release, **settings)


def nacks(count, **settings):
    return lambda release: behaviour("quorum", release, **settings).nacks_keep_order(count)


def takes(kind, argument):
    return lambda release: not behaviour(kind, release).refuses(argument)


# Each rule, and its value from each version on.
RULES = {
    "late bindings": (
        lambda release: breaks_on_late_bindings(parse_version(release)),
        {"3.10": False, "4.3": True},
    ),
    "priorities": (rule("quorum", "has_priorities"), {"3.10": False, "4.0": True}),
    "priorities, classic": (rule("classic", "has_priorities"), {"3.10": False}),
    "classes of message priority": (
        lambda r: [*map(behaviour("quorum", r).priority_class, (None, 0, 4, 5, 31, 40))],
        {"3.10": [0] * 6, "4.0": [0, 0, 0, 1, 1, 1], "4.3": [4, 0, 4, 5, 31, 31]},
    ),
    "a highest priority of 0": (
        lambda r: behaviour("classic", r, {"max-priority": 0}).priority_class(9),
        {"3.10": 0, "3.13.4": 1},
    ),
    "ghosts": (rule("quorum", "leaves_ghosts"), {"3.10": False, "4.3": True}),
    "ghosts, classic": (rule("classic", "leaves_ghosts"), {"3.10": False}),
    "khepri": (rule("classic", "khepri_moves_keys"), {"3.10": False, "3.13": True, "4.3": False}),
    "default limit": (rule("quorum", "delivery_limit"), {"3.10": None, "4.0": 20}),
    "negative limit": (
        rule("quorum", "delivery_limit", arguments={"delivery-limit": -1}),
        {"3.10": 0, "4.0": None},
    ),
    "negative limit under an operator's": (
        rule(
            "quorum",
            "delivery_limit",
            policy={"delivery-limit": -1},
            operator={"delivery-limit": 7},
        ),
        {"3.10": 0, "4.0": 7},
    ),
    "nacks by default": (nacks(1), {"3.10": False, "4.0": True}),
    "many nacks at once": (nacks(33, policy={"delivery-limit": 9}), {"3.10": False, "4.0": True}),
    "the queue keeps the timeout": (
        rule("quorum", "queue_keeps_timeout"),
        {"3.10": False, "4.3": True},
    ),
    "nacks with no limit": (
        nacks(1, policy={"delivery-limit": -1}),
        {"3.10": False},
    ),
    "nacks with an unread policy": (
        nacks(1, policy_is_known=False),
        {"3.10": False},
    ),
    "consumer timeout": (
        rule("quorum", "consumer_timeout", arguments={"consumer-timeout": 5000}),
        {"3.10": 1800, "3.12": 5},
    ),
    "consumer timeout, classic": (
        rule("classic", "consumer_timeout", policy={"consumer-timeout": 5000}),
        {"3.10": 1800, "3.12": 5, "4.3": None},
    ),
    "expiry": (
        lambda r: behaviour("quorum", r, {"expires": 1}, {"expires": 2}).setting("expires"),
        {"3.10": 2, "4.0": 1},
    ),
    "delayed retry": (
        lambda r: behaviour("quorum", r, DELAYS).setting("delayed-retry-type"),
        {"3.10": None, "4.3": "all"},
    ),
    "delayed retry is found": (
        finds("quorum", "delayed-retry", arguments=DELAYS),
        {"3.10": False, "4.3": True},
    ),
    "delayed retry with no delay": (
        finds("quorum", "delayed-retry", arguments={"delayed-retry-type": "all"}),
        {"3.10": False},
    ),
    "mirrors": (finds("classic", "mirrored", policy=MIRRORS), {"3.10": True, "4.0": False}),
    "timeout argument": (takes("classic", "x-consumer-timeout"), {"3.10": True, "4.3": False}),
    "master locator": (takes("classic", "x-queue-master-locator"), {"3.10": True, "4.3": False}),
    "leader locator": (takes("classic", "x-queue-leader-locator"), {"3.10": False, "4.0": True}),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_on_each_version(name):
    value_on, changes = RULES[name]

    def expected(release):
        passed = [since for since in changes if parse_version(since) <= parse_version(release)]
        return changes[passed[-1]]

    assert {r: value_on(r) for r in RELEASES} == {r: expected(r) for r in RELEASES}


@pytest.mark.parametrize(
    ("release", "key", "applies"),
    [
        ("3.12.6", "max-in-memory-length", True),
        ("3.12.7", "max-in-memory-length", False),
        ("3.13.7", "queue-leader-locator", False),
        ("4.0.0", "queue-leader-locator", True),
    ],
)
def test_a_classic_queue_skips_a_policy_with_a_key_of_another_type(release, key, applies):
    about = {"name": "p", "priority": 0, "pattern": "q", "apply-to": "all", "definition": {key: 1}}
    queue = with_policies(Queue("q", "/", "classic"), parse_version(release), ([about], []), None)
    assert bool(queue.policy) == applies


@pytest.mark.parametrize(
    ("policy", "operator", "is_mirrored"),
    [
        ({"ha-mode": "exactly", "ha-params": 2}, None, True),
        ({"ha-mode": "exactly", "ha-params": 1}, None, False),
        ({"ha-mode": "nodes", "ha-params": ["a", "b"]}, None, True),
        ({"ha-mode": "nodes", "ha-params": ["a"]}, None, False),
        ({"ha-mode": "exactly", "ha-params": 1}, MIRRORS, True),
        ({"max-length": 5}, None, False),
    ],
)
def test_a_single_copy_is_no_mirror(policy, operator, is_mirrored):
    found = findings("classic", "3.13.7", policy=policy, operator=operator)
    assert ("mirrored" in found) == is_mirrored


@pytest.mark.parametrize(
    ("release", "kept"),
    [
        ("3.13.7", {"ha-mode", "queue-master-locator", "max-age"}),
        ("4.0.5", {"queue-master-locator", "max-age"}),
        ("4.3.6", {"max-age"}),
    ],
)
def test_a_fix_repeats_only_what_the_broker_still_accepts(release, kept):
    """An upgrade keeps a policy that could not be set any more."""
    old = MIRRORS | {"queue-master-locator": "random", "max-age": "1D", "message-ttl": 5}
    arguments = {"queue-master-locator": "random", "max-priority": 3}
    found = findings("classic", release, arguments, old)
    queue = Queue("q", "/", "classic", policy=Policy("theirs", 0, old))
    ((copy, _),) = copies([(Behaviour(queue, parse_version(release)), ["message-ttl"], False)])
    assert copy.definition.keys() == kept
    assert ("locator" in found["message-priority"].fix) == ("queue-master-locator" in kept)


@pytest.mark.parametrize(
    ("release", "is_named"),
    [("4.2.5", False), ("4.2.6", True), ("4.2.7", False), ("4.3.0", True), ("4.3.1", False)],
)
def test_a_refusal_names_the_releases_that_want_configure_for_a_passive_declare(release, is_named):
    def advice(permission):
        reply = f"ACCESS_REFUSED - {permission} access to queue 'q' in vhost '/' refused"
        return " ".join(channel_failure(403, reply, parse_version(release)).advice)

    assert ("4.2.6 and 4.3.0" in advice("configure")) == is_named
    assert "4.2.6" not in advice("read")
