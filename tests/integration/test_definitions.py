import json
from itertools import product

from sacctl.core.definitions import check_definitions
from sacctl.core.observing.findings import Limits
from sacctl.core.queues import SAC, TYPE, Selection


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
    checked = check_definitions(json.dumps(export), Selection(), Limits())
    foreseen = {(each.queue.vhost, each.queue.name): each.queue.type for each in checked}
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
