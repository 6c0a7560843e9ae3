import json
from itertools import product

import pytest

from sacctl.rabbit.queues import SAC, TYPE, Selection
from sacctl.status.logic.check import check_definitions
from sacctl.status.logic.limits import Limits

pytestmark = pytest.mark.each_version


def test_a_file_gives_the_types_that_importing_it_does(lab):
    quorum = {"default_queue_type": "quorum"}
    vhosts = [
        {"name": f"{lab.vhost}-metadata", "metadata": quorum},
        {"name": f"{lab.vhost}-outside"} | quorum,
    ]
    queues = {
        "says-classic": {"type": "classic"},
        "says-quorum": {"type": "quorum"},
        "auto-delete": {"auto_delete": True},
        "argument": {"type": "quorum", "arguments": {SAC: True, TYPE: "classic"}},
    }
    if lab.version >= (3, 13, 4):
        queues["undefined"] = {"type": "classic", "arguments": {SAC: True, TYPE: "undefined"}}
    usual = {"durable": True, "auto_delete": False, "arguments": {SAC: True}}
    export = {
        "rabbit_version": lab.api("GET", "overview")["rabbitmq_version"],
        "vhosts": vhosts,
        "queues": [
            usual | {"name": name, "vhost": vhost["name"]} | queues[name]
            for vhost, name in product(vhosts, queues)
        ],
    }
    checked, _ = check_definitions(json.dumps(export), Selection(), Limits())
    foreseen = {(queue.vhost, queue.name): queue.type for queue, _ in checked}
    lab.api("POST", "definitions", **export)
    try:
        made = {
            (queue["vhost"], queue["name"]): queue["type"]
            for vhost in vhosts
            for queue in lab.api("GET", "queues", vhost["name"])
        }
    finally:
        for vhost in vhosts:
            lab.api("DELETE", "vhosts", vhost["name"])
    assert len(made) == len(export["queues"]) and foreseen == made


@pytest.mark.parametrize(
    ("source", "destination", "policys_vhost"),
    [
        ("amq.rabbitmq.trace", "q", ""),
        ("gone", "q", ""),
        ("amq.own", "q", ""),
        ("amq.topic", "amq.gen-1", ""),
        ("amq.topic", "q", "-gone"),
    ],
)
def test_a_file_is_critical_just_if_its_import_fails(lab, source, destination, policys_vhost):
    """C15."""
    usual = {"vhost": lab.vhost, "durable": True, "auto_delete": False, "arguments": {}}
    queue = usual | {"arguments": {SAC: True, TYPE: "classic"}}
    ends = {"source": source, "destination": destination, "destination_type": "queue"}
    policy = {"name": "p", "pattern": "^$", "definition": {"max-length": 1}, "priority": 0}
    export = {
        "rabbit_version": ".".join(map(str, lab.version)),
        "vhosts": [{"name": lab.vhost}],
        "queues": [queue | {"name": name} for name in ("q", "amq.gen-1")],
        "exchanges": [usual | {"name": "amq.own", "type": "fanout"}],
        "bindings": [usual | ends | {"routing_key": "key"}],
        "policies": [policy | {"vhost": lab.vhost + policys_vhost}],
    }
    (lab.folder / "file").write_text(json.dumps(export))
    try:
        lab.api("POST", "definitions", **export)
    except AssertionError:
        code = 2
    else:
        code = 0 if any(each["source"] for each in lab.api("GET", "bindings", lab.vhost)) else 1
    lab.run("check", "--definitions", "file", code=code)
