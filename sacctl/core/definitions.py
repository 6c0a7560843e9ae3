"""The hazards of the SAC queues in a RabbitMQ definitions export."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from sacctl.core.behaviour import Behaviour
from sacctl.core.observing.findings import Limits, ranked
from sacctl.core.observing.hazards import hazards, meant_by
from sacctl.core.observing.status import Finding
from sacctl.core.policies import Listed, with_policies
from sacctl.core.queues import SAC, TYPE, Queue, Selection, Version, parse_version

NEWEST = (4, 3)
"""The version assumed for a file that names none, since the newest has the most hazards."""
_IMPORTS_DEFAULT, _IMPORTS_UNDEFINED = (3, 11), (3, 13, 4)
_NUMBERS = "message-ttl", "expires", "max-length", "max-length-bytes", "delivery-limit"
_Scope = Literal["all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"]
_Table = dict[str, Any] | tuple[()]
"""Erlang writes an empty table as []."""


class _Queue(msgspec.Struct):
    name: str
    vhost: str | None = None
    durable: bool = True
    auto_delete: bool = False
    arguments: _Table = ()


class _Policy(msgspec.Struct):
    pattern: str
    definition: _Table
    name: str = ""
    vhost: str | None = None
    priority: int = 0
    apply_to: _Scope = msgspec.field(name="apply-to", default="all")


class _Parameter(msgspec.Struct):
    component: str
    name: str
    value: Any
    vhost: str | None = None


class _Vhost(msgspec.Struct):
    name: str
    metadata: _Table | None = None


class _Export(msgspec.Struct):
    queues: list[_Queue]
    rabbit_version: str | None = None
    vhosts: list[_Vhost] = []
    metadata: _Table | None = None
    policies: list[_Policy] = []
    parameters: list[_Parameter] = []


@dataclass(frozen=True)
class Checked:
    queue: Queue
    findings: list[Finding]


def check_definitions(text: str, selection: Selection, limits: Limits) -> list[Checked]:
    """Raises ValueError for a malformed export, with a message that says where the fault is."""
    export = msgspec.json.decode(text, type=_Export)
    version = parse_version(export.rabbit_version or "") or NEWEST
    operators = [
        msgspec.structs.replace(
            msgspec.convert(each.value, _Policy), name=each.name, vhost=each.vhost
        )
        for each in export.parameters
        if each.component == "operator_policy"
    ]
    checked = []
    for listed in export.queues:
        arguments = _with_numbers(dict(listed.arguments), "x-", f"the queue '{listed.name}'")
        if not any(SAC in (key, meant_by(key)) and value for key, value in arguments.items()):
            continue
        queue = Queue(
            listed.name,
            listed.vhost or "/",
            _imported_type(export, listed, version),
            arguments,
            None,
            None,
            listed.durable,
            listed.auto_delete,
        )
        if selection.has_name_of(queue):
            lists = _in_vhost(export.policies, listed.vhost), _in_vhost(operators, listed.vhost)
            queue = with_policies(queue, version, lists, None)
            checked.append(Checked(queue, ranked(_findings(queue, version), limits)))
    return checked


def _findings(queue: Queue, version: Version) -> list[Finding]:
    message = f"it is not a single-active-consumer queue, which takes {SAC}: true"
    not_sac = [] if queue.is_sac else [Finding("not-sac", "critical", message, "")]
    return [*not_sac, *hazards(Behaviour(queue, version))]


def _imported_type(export: _Export, queue: _Queue, version: Version) -> str:
    """An import goes by the argument and the vhost's default, and never reads a queue's `type`."""
    kind = dict(queue.arguments).get(TYPE)
    if kind in ("classic", "quorum", "stream"):
        return str(kind)
    if kind is None:
        takes_default = version >= _IMPORTS_DEFAULT and queue.durable and not queue.auto_delete
        return _default_type(export, queue.vhost) if takes_default else "classic"
    if kind in ("undefined", "") and version >= _IMPORTS_UNDEFINED:
        return _default_type(export, queue.vhost)
    broker = f"RabbitMQ {'.'.join(map(str, version))}"
    raise ValueError(
        f"the queue '{queue.name}' has the type {kind!r}, which {broker} does not import"
    )


def _default_type(export: _Export, vhost: str | None) -> str:
    """Some exports repeat the default type outside the metadata, where an import ignores it."""
    own = next((each for each in export.vhosts if each.name == vhost), None)
    kind = dict((own.metadata if own else export.metadata) or ()).get("default_queue_type")
    return str(kind) if kind in ("quorum", "stream") else "classic"


def _in_vhost(policies: list[_Policy], vhost: str | None) -> Listed:
    return [
        {
            "name": each.name,
            "pattern": each.pattern,
            "priority": each.priority,
            "apply-to": each.apply_to,
            "definition": _with_numbers(dict(each.definition), "", f"the policy '{each.name}'"),
        }
        for each in policies
        if None in (vhost, each.vhost) or each.vhost == vhost
    ]


def _with_numbers(table: dict[str, Any], prefix: str, whose: str) -> dict[str, Any]:
    for key in (prefix + name for name in _NUMBERS):
        if key in table and type(table[key]) is not int:
            raise ValueError(f"{key} of {whose} is not a whole number")
    return table
