"""What `check --definitions` says of a file that cannot be imported."""

import json

import pytest

from sacctl.rabbit.queues import SAC, TYPE

QUEUE = {"name": "q", "vhost": "v", "arguments": {SAC: True, TYPE: "classic"}}
POLICY = {"name": "p", "pattern": "q", "definition": {"max-length": 1}}


def binding(source, destination, kind="queue", vhost="v"):
    return {"source": source, "destination": destination, "destination_type": kind, "vhost": vhost}


@pytest.fixture
def check(offline, tmp_path):
    def check_file(*options, code, **parts):
        export = {
            "vhosts": [{"name": "v"}, {"name": "w"}],
            "queues": [QUEUE, {"name": "amq.gen-1", "vhost": "v"}],
            "exchanges": [{"name": name, "vhost": "v"} for name in ("x", "amq.own")],
        } | parts
        (tmp_path / "file").write_text(json.dumps({k: v for k, v in export.items() if v}))
        return offline("check", "--definitions", "file", *options, code=code).stdout

    return check_file


@pytest.mark.parametrize(
    ("dangling", "lacked"),
    [
        (binding("gone", "q"), "the exchange 'gone'"),
        (binding("x", "gone"), "the queue 'gone'"),
        (binding("x", "q", "exchange"), "the exchange 'q'"),
        (binding("amq.topic", "q", vhost="w"), "the queue 'q'"),
        (binding("x", "amq.gen-1"), "the queue 'amq.gen-1'"),
        (binding("amq.own", "q"), "the exchange 'amq.own'"),
    ],
)
def test_a_binding_needs_both_its_ends(check, dangling, lacked):
    """C15."""
    _, line = check("q", bindings=[dangling], code=2).splitlines()
    assert "critical dangling-binding" in line and lacked in line


def test_the_brokers_own_exchanges_need_not_be_in_the_file(check):
    sources = "x", "", "amq.direct", "amq.match", "amq.rabbitmq.trace", "amq.rabbitmq.event"
    check(bindings=[binding(source, "q") for source in sources], code=0)


def test_an_older_import_only_skips_the_binding(check):
    """C15."""
    bindings = [binding("gone", "q")]
    assert "skips" in check(bindings=bindings, rabbit_version="3.13.5", code=1)
    assert "fails" in check(bindings=bindings, rabbit_version="3.13.6", code=2)
    check("--ignore", "dangling-binding", bindings=bindings, code=0)


@pytest.mark.parametrize(
    ("parts", "who"),
    [
        ({"policies": [POLICY | {"vhost": "gone"}]}, "the policy 'p'"),
        ({"policies": [POLICY | {"vhost": "gone"}], "vhosts": None}, "the policy 'p'"),
        ({"policies": [POLICY]}, "the policy 'p'"),
        ({"queues": [QUEUE, QUEUE | {"vhost": "gone"}]}, "the queue 'q'"),
        ({"permissions": [{"user": "u", "vhost": "gone"}]}, "'u'"),
    ],
)
def test_what_is_in_a_vhost_needs_that_vhost(check, parts, who):
    """C15."""
    (line,) = (each for each in check(code=2, **parts).splitlines() if "missing-vhost" in each)
    assert who in line


def test_the_import_of_one_vhost_ignores_vhost_fields(check):
    """C15."""
    parts = {"vhosts": None, "exchanges": [{"name": "x"}], "queues": [QUEUE | {"vhost": None}]}
    policies = [POLICY | {"vhost": "old", "pattern": "other"}]
    check(bindings=[binding("x", "q")], policies=policies, code=0, **parts)
    assert "'gone'" in check(bindings=[binding("gone", "q", vhost=None)], code=2, **parts)
