"""`check`: statuses or a definitions export, as the output and exit code of a monitoring plugin."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from sacctl.base.text import counted
from sacctl.rabbit.behaviour import NEWEST, Behaviour
from sacctl.rabbit.findings import Finding
from sacctl.rabbit.hazards import hazards, is_meant_as_sac
from sacctl.rabbit.policies import Listed, with_policies
from sacctl.rabbit.queues import SAC, TYPE, Queue, Selection, Version, parse_version
from sacctl.status.logic.groups import total
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.status import Status, worst_first

_WORDS = "OK", "WARNING", "CRITICAL", "UNKNOWN"
UNKNOWN = 3
_IMPORTS_DEFAULT, _IMPORTS_UNDEFINED = (3, 11), (3, 13, 4)
_FAILS_ON_BINDING = (3, 13, 6)
_BROKERS_EXCHANGES = (
    *("", "amq.direct", "amq.fanout", "amq.topic", "amq.headers", "amq.match"),
    *("amq.rabbitmq.trace", "amq.rabbitmq.log", "amq.rabbitmq.event"),
)
"""The last two depend on the broker's configuration, which the file does not show."""
_FAILS = "so an import or a boot fails on a broker without it"
_SKIPS = "so a broker without it skips the binding, or from 3.13.6 refuses the file"
_NUMBERS = "message-ttl", "expires", "max-length", "max-length-bytes", "delivery-limit"
_Scope = Literal["all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"]
Checked = list[tuple[Queue, list[Finding]]]
_Table = dict[str, Any] | tuple[()]
"""Erlang writes an empty table as []."""


def plugin_result(statuses: list[Status], limits: Limits, missing: list[str]) -> tuple[int, str]:
    if not statuses:
        return UNKNOWN, "SAC UNKNOWN - there is no single-active-consumer queue to check"
    ordered = worst_first(statuses)
    worst, code = ordered[0], ordered[0].gravity
    doubts = [f"{each.title}: {doubt}" for each in ordered if (doubt := _doubt(each, limits))]
    if code:
        problems = sum(f.severity != "note" for status in statuses for f in status.findings)
        text = f"{worst.title}: {worst.findings[0].code}: {worst.findings[0].message}"
        text += f" (and {counted(problems - 1, 'more finding')})" if problems > 1 else ""
        text += f"; {missing[0]}" if missing else ""
    elif missing or doubts:
        code, text = UNKNOWN, (missing or doubts)[0]
    elif paused := [(each.title, each.paused) for each in ordered if each.paused]:
        text = f"{paused[0][0]}: paused {paused[0][1].description}"
        text += f" (and {counted(len(paused) - 1, 'more queue')})" * (len(paused) > 1)
    elif not all(status.active for status in statuses):
        text = f"{counted(len(statuses), 'queue')}, with nothing to report"
    elif len(statuses) == 1:
        text = f"{worst.title}: an active consumer, and {counted(worst.live_standbys, 'standby')}"
    else:
        text = f"{counted(len(statuses), 'queue')}, each with an active consumer"
    if unknown := [what for status in ordered for what in status.unknown]:
        text += f"; not known: {unknown[0]}"

    def figure(count: int | None) -> int | str:
        return "U" if count is None else count

    limit = "" if limits.max_backlog is None or len(statuses) > 1 else limits.max_backlog
    fewest = min(statuses, key=lambda status: status.live_standbys)
    standbys = None if fewest.unlisted is None else fewest.live_standbys
    figures = (
        f"ready={figure(total([status.backlog for status in statuses]))};{limit};;0 "
        f"unacked={figure(total([status.unacked for status in statuses]))};;;0 "
        f"standbys={figure(standbys)};;;0 queues={len(statuses)};;;0"
    )
    return code, f"SAC {_WORDS[code]} - {text.replace('|', '/')} | {figures}"


def _doubt(status: Status, limits: Limits) -> str | None:
    """Why the result has to be UNKNOWN: something that was asked for could not be checked."""
    if status.state == "unconfirmed":
        return f"unconfirmed, waiting for {status.waiting_for}"
    if status.doubt:
        return status.doubt
    may_lack_standby = status.unlisted is None and status.live_standbys < limits.min_standbys
    if status.active and may_lack_standby and limits.minds("no-standby", status):
        return "its standbys cannot be counted"
    if limits.max_backlog is not None and status.backlog is None:
        return "its backlog cannot be counted"
    return None


def definitions_result(checked: Checked, faults: list[Finding]) -> tuple[int, list[str]]:
    """The exit code, and the output: a line for the verdict, and one for each finding."""
    found = [(queue, finding) for queue, findings in checked for finding in findings]
    lines = [f"the file: {f.severity} {f.code}: {f.message}" for f in faults]
    lines += [f"{q.vhost} {q.name}: {f.severity} {f.code}: {f.message}" for q, f in found]
    unsure = [queue for queue, _ in checked if not queue.policy_is_known]
    lines += [f"{q.vhost} {q.name}: cannot tell which policy applies" for q in unsure]
    code = max((each.gravity for each in (*faults, *(f for _, f in found))), default=0)
    code = code or (UNKNOWN if unsure or not checked else 0)
    text = f"{counted(len(found), 'finding')} on {counted(len(checked), 'SAC queue')}"
    text += f", and {len(faults):,} on importing the file" if faults else ""
    return code, [f"SAC {_WORDS[code]} - {text}", *lines]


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


class _Exchange(msgspec.Struct):
    name: str
    vhost: str | None = None


class _Binding(msgspec.Struct):
    source: str
    destination: str
    destination_type: Literal["queue", "exchange"]
    vhost: str | None = None


class _Permission(msgspec.Struct):
    user: str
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
    exchanges: list[_Exchange] = []
    bindings: list[_Binding] = []
    permissions: list[_Permission] = []

    @property
    def version(self) -> Version:
        return parse_version(self.rabbit_version or "") or NEWEST

    @property
    def is_of_one_vhost(self) -> bool:
        """Such a file goes into the vhost that its importer names, whatever its objects say."""
        return not self.vhosts and not any(queue.vhost for queue in self.queues)


def check_definitions(
    text: str, selection: Selection, limits: Limits
) -> tuple[Checked, list[Finding]]:
    """Each SAC queue's findings, and the faults that can make the whole import fail.

    Raises ValueError for a malformed export, with a message that says where the fault is.
    """
    export = msgspec.json.decode(text, type=_Export)
    version = export.version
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
        if not is_meant_as_sac(arguments):
            continue
        queue = Queue(
            listed.name,
            listed.vhost or "/",
            _imported_type(export, listed, version),
            arguments,
            durable=listed.durable,
            auto_delete=listed.auto_delete,
        )
        if selection.has_name_of(queue):
            lists = _in_vhost(export.policies, listed.vhost), _in_vhost(operators, listed.vhost)
            queue = with_policies(queue, version, lists, None)
            checked.append((queue, limits.ranked(_findings(queue, version), queue)))
    return checked, limits.ranked([*_missing_vhosts(export), *_dangling_bindings(export)], None)


def _missing_vhosts(export: _Export) -> Iterator[Finding]:
    if export.is_of_one_vhost:
        return
    # A file that lists no vhosts is meant for a broker that has those of its queues and exchanges.
    known = {each.name for each in export.vhosts} or {
        *filter(None, (each.vhost for each in export.queues)),
        *filter(None, (each.vhost for each in export.exchanges)),
    }
    needs = defaultdict[str | None, list[str]](list)
    for vhost, what in (
        *((each.vhost, f"the policy '{each.name}'") for each in export.policies),
        *((each.vhost, f"the {each.component} '{each.name}'") for each in export.parameters),
        *((each.vhost, f"the queue '{each.name}'") for each in export.queues),
        *((each.vhost, f"the exchange '{each.name}'") for each in export.exchanges),
        *((each.vhost, f"the permission of '{each.user}'") for each in export.permissions),
    ):
        if vhost not in known:
            needs[vhost].append(what)
    for vhost, (first, *more) in needs.items():
        who = first + f" (like {len(more):,} more)" * bool(more)
        message = f"{who} names no vhost, so an import or a boot fails"
        if vhost is not None:
            message = f"{who} is in the vhost '{vhost}', which the file lacks, {_FAILS}"
        yield Finding("missing-vhost", "critical", message, "")


def _dangling_bindings(export: _Export) -> Iterator[Finding]:
    is_of_one, fails = export.is_of_one_vhost, export.version >= _FAILS_ON_BINDING
    made = {
        (None if is_of_one else each.vhost, kind, each.name)
        for kind, listed in (("queue", export.queues), ("exchange", export.exchanges))
        for each in listed
        if not each.name.startswith("amq.")
    }
    for binding in export.bindings:
        vhost = None if is_of_one else binding.vhost
        ends = ("exchange", binding.source), (binding.destination_type, binding.destination)
        for kind, name in dict.fromkeys(ends):
            if (vhost, kind, name) in made or (kind == "exchange" and name in _BROKERS_EXCHANGES):
                continue
            where = f" in the vhost '{vhost}'" if vhost else ""
            why = "an import never makes" if name.startswith("amq.") else "the file lacks"
            message = (
                f"the binding from '{binding.source}' to '{binding.destination}'{where} "
                f"needs the {kind} '{name}', which {why}, {_FAILS if fails else _SKIPS}"
            )
            yield Finding("dangling-binding", "critical" if fails else "warning", message, "")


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
