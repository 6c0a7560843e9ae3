import json

import pytest

from sacctl.rabbit.queues import SAC, TYPE, Selection
from sacctl.status.logic.check import check_definitions
from sacctl.status.logic.limits import Limits


def checked(version, argument):
    arguments = {SAC: True} | ({TYPE: argument} if argument else {})
    export = {
        "rabbit_version": version,
        "metadata": {"default_queue_type": "quorum"},
        "queues": [{"name": "q", "type": "classic", "arguments": arguments}],
    }
    [(queue, findings)], _ = check_definitions(json.dumps(export), Selection(), Limits())
    return queue.type, [finding.code for finding in findings]


@pytest.mark.parametrize("argument", [None, "undefined"])
def test_a_default_of_quorum_brings_its_delivery_limit(argument):
    assert checked("4.3.5", argument) == ("quorum", ["delivery-limit"])


def test_an_old_import_does_less():
    assert (checked("3.10.25", None)[0], checked("3.11.0", None)[0]) == ("classic", "quorum")
    with pytest.raises(ValueError, match=r"'undefined', which RabbitMQ 3\.13\.3 does not import"):
        checked("3.13.3", "undefined")
