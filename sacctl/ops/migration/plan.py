"""Find out what a migration would do, or has done, and refuse what it cannot do."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from sacctl.broker.link import Link
from sacctl.broker.management import Management
from sacctl.core.behaviour import Behaviour
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, BadUsage, BrokerError, Missing, OtherBroker, WrongKind
from sacctl.core.migration import MARK, SWITCHABLE, End, Routes, carried_over, helper_name
from sacctl.core.observing.hazards import hazards
from sacctl.core.policies import with_policies
from sacctl.core.queues import QUORUM_ARGUMENTS, Queue, Target, Version, not_sac_error, target_of
from sacctl.host.loop import in_thread
from sacctl.ops.declare import Declaration, declare
from sacctl.ops.locate import find_target, require_bindings
from sacctl.ops.migration.permissions import missing_permissions

_UNCHANGED = "Nothing was changed."
_WITH_A_PAUSE = "Move it with a pause instead: docs/migrating.md"


class Note(msgspec.Struct):
    """What the marks hold, so that any machine can go on."""

    old: str
    type: str
    arguments: dict[str, Any]
    partitions: int | None
    declares: bool


@dataclass
class Plan:
    old: Target
    new: Target
    note: Note
    routes: Routes
    is_resumed: bool
    left_behind: dict[str, str] = field(default_factory=dict)
    policies_that_stop: list[str] = field(default_factory=list)
    policies_that_start: list[str] = field(default_factory=list)
    missing_permissions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def declaration(self) -> Declaration:
        note = self.note
        return Declaration(self.new.name, note.type, note.arguments, [], note.partitions)


def end_of(target: Target) -> End:
    return End(target.name, target.is_group)


def read_routes(api: Management, vhost: str, old: Target, new: Target) -> Routes:
    switch, ahead = helper_name(old.name, "switch"), helper_name(old.name, "ahead")
    to_old, to_new = api.routes_to(vhost, end_of(old)), api.routes_to(vhost, end_of(new))
    return Routes(
        old=[route for route in to_old if route.source != switch],
        switch=api.routes_to(vhost, End(switch, True)),
        new=[route for route in to_new if route.source != ahead],
        switch_leads_to_old=any(route.source == switch for route in to_old),
    )


async def make_plan(
    broker: Broker, link: Link, api: Management, old_name: str, wanted: Declaration, keyed: bool
) -> Plan | None:
    """None if it is done already."""
    vhost, overview = broker.vhost, await in_thread(api.overview)
    if not await in_thread(api.serves, overview, link.cluster, vhost, link.mark):
        raise OtherBroker("--url and --api lead to different brokers", _UNCHANGED)
    if note := await in_thread(_read_note, api, vhost, old_name, wanted.name):
        _require_as_asked(wanted, note, "is being made")
        old = await _find(broker, link, old_name) or target_of(old_name, None)
        new = target_of(wanted.name, note.partitions)
        return Plan(old, new, note, await in_thread(read_routes, api, vhost, old, new), True)
    old = await find_target(broker, link, old_name)
    existing = await _find(broker, link, wanted.name, may_be_part=True)
    await in_thread(_require_no_other, api, vhost, old, wanted.name)
    settings = await in_thread(_settings, api, link, old)
    kind = wanted.type or str(settings.type)
    carried, left = _arguments_for(kind, settings, link.version)
    note = Note(old_name, kind, carried | wanted.arguments, wanted.partitions, declares=True)
    if existing:
        note = _note_of(await in_thread(_settings, api, link, existing), existing, old_name)
        _require_as_asked(wanted, note, "exists")
        if await _is_done(link, api, old, existing):
            return None
        if existing.is_group:
            await require_bindings(broker, link, existing)
        left |= {key: "it is declared already" for key in carried if key not in note.arguments}
    new = target_of(wanted.name, note.partitions)
    plan = Plan(old, new, note, await in_thread(read_routes, api, vhost, old, new), False, left)
    if new.is_group and not (keyed or old.is_group):
        raise BadUsage(
            "a group keeps order only for each routing key",
            "If each key names one entity, like order.17, and nothing else: add --key routing-key.",
            "Its publishers must set no CC or BCC header, as a group hashes those with the key.",
        )
    await in_thread(_require_switchable, api, vhost, plan, settings)
    await in_thread(_check_settings, api, link, plan, settings)
    if not overview.keeps_rates:
        plan.warnings.append(f"with no rates, a publisher that names '{old_name}' can go unseen")
    plan.missing_permissions = await missing_permissions(link, old, new, plan.routes.old)
    if note.declares and not plan.missing_permissions:
        await declare(broker, replace(plan.declaration, dry_run=True))
    return plan


def _arguments_for(
    kind: str, old: Queue, version: Version
) -> tuple[dict[str, Any], dict[str, str]]:
    """What `carried_over` gives, as far as this version of RabbitMQ agrees."""
    carried, left = carried_over(old, kind)
    for key in filter(Behaviour(replace(old, type=kind), version).refuses, list(carried)):
        del carried[key]
        left[key] = f"it is not for a {kind} queue on this version of RabbitMQ"
    return carried, left


async def require_unconsumed(link: Link, new: Target, must_be_empty: bool) -> None:
    for queue in new.queues:
        counts = await link.counts(queue)
        if counts.consumers:
            raise AnswerIsNo(
                f"'{queue}' has a consumer too early, which may overtake the old queue's messages",
                "Stop it, and run this again. Only workers that start later wait by themselves.",
            )
        if must_be_empty and (counts.ready or counts.came_late):
            raise AnswerIsNo(f"'{queue}' is not known to be empty", f"{_UNCHANGED} Empty it first.")


async def _find(broker: Broker, link: Link, name: str, may_be_part: bool = False) -> Target | None:
    try:
        return await find_target(broker, link, name)
    except Missing:
        return None
    except WrongKind:
        if not may_be_part:
            raise
        return None  # A kill has cut its declare short, or `declare` will say what is wrong.


def _read_note(api: Management, vhost: str, old: str, new: str) -> Note | None:
    for name in new, f"{new}.0":
        if (found := api.exchange(vhost, name)) and MARK in found.arguments:
            note = msgspec.json.decode(found.arguments[MARK], type=Note)
            if target_of(new, note.partitions).queues[0] != name:
                continue
            if note.old != old:
                raise AnswerIsNo(f"'{note.old}' is being migrated to '{new}'", "Finish that first.")
            return note
    return None


async def _is_done(link: Link, api: Management, old: Target, new: Target) -> bool:
    routes = await in_thread(read_routes, api, link.vhost, old, new)
    if routes.old or not routes.new:
        return False
    return not any([(await link.counts(queue)).ready for queue in old.queues])


def _require_no_other(api: Management, vhost: str, old: Target, new: str) -> None:
    for other in api.migrations(vhost):
        if {other.old, other.new} & {old.name, new}:
            cause = f"the migration of '{other.old}' to '{other.new}' is unfinished"
            raise AnswerIsNo(cause, f"{_UNCHANGED} Finish that first.")


def _settings(api: Management, link: Link, target: Target) -> Queue:
    """Those of its first queue."""
    found = api.queue(link.vhost, target.queues[0])
    if found is None or (target.is_group and found.queue.group != target.name):
        raise WrongKind(
            f"'{target.name}' is neither a queue nor one of sacctl's groups", _UNCHANGED
        )
    return with_policies(found.queue, link.version, api.policies(link.vhost), found.policy_names)


def _note_of(existing: Queue, new: Target, old: str) -> Note:
    if not existing.is_sac:
        raise not_sac_error(existing.name, 0)
    partitions = len(new.queues) if new.is_group else None
    return Note(old, str(existing.type), existing.arguments, partitions, declares=False)


def _require_as_asked(wanted: Declaration, note: Note, state: str) -> None:
    asked = {"--type": wanted.type, "--partitions": wanted.partitions} | wanted.arguments
    has = {"--type": note.type, "--partitions": note.partitions} | note.arguments
    for what, value in asked.items():
        if value is not None and has.get(what) != value:
            cause = f"'{wanted.name}' {state}, and its {what} is {has.get(what)}, not {value}"
            raise WrongKind(cause, f"{_UNCHANGED} Leave that out, or choose another name.")


def _require_switchable(api: Management, vhost: str, plan: Plan, settings: Queue) -> None:
    old, new, routes = plan.old, plan.new, plan.routes
    if settings.type == "stream":
        raise WrongKind(f"'{old.name}' is a stream, which is never drained", _UNCHANGED)
    if settings.group and not old.is_group:
        raise WrongKind(f"'{old.name}' is a partition", f"Migrate its group, '{settings.group}'.")
    if not routes.old:
        cause = f"'{old.name}' has no bindings, so its publishers name it, and cannot be switched"
        raise WrongKind(cause, f"{_UNCHANGED} {_WITH_A_PAUSE}")
    if routes.new:
        cause = f"'{new.name}' is bound already, to {routes.new[0]}"
        raise WrongKind(
            cause, f"{_UNCHANGED} Declare it with no bindings, or leave that to migrate."
        )
    if inexact := [route for route in routes.old if not route.is_exact]:
        cause = f"the API does not show the exact arguments of the binding to {inexact[0]}"
        raise WrongKind(cause, f"{_UNCHANGED} {_WITH_A_PAUSE}")
    for source in {route.source for route in routes.old}:
        if (found := api.exchange(vhost, source)) and found.type not in SWITCHABLE:
            cause = f"'{source}' is a {found.type} exchange, where a binding changes all the others"
            raise WrongKind(cause, f"{_UNCHANGED} {_WITH_A_PAUSE}")
    for group, queue in ((g.name, q) for g in (old, new) if g.is_group for q in g.queues):
        if others := [r for r in api.routes_to(vhost, End(queue, False)) if r.source != group]:
            cause = f"the partition '{queue}' has a binding of its own, to {others[0]}"
            raise WrongKind(cause, f"{_UNCHANGED} Remove it, or bind the group instead.")
    if taken := next((queue for queue in new.queues if api.exchange(vhost, queue)), None):
        cause = f"an exchange has the name '{taken}', which migrate needs to hold workers back"
        raise WrongKind(cause, f"{_UNCHANGED} Choose another name.")
    require_all_nodes(api, vhost)


def require_all_nodes(api: Management, vhost: str) -> None:
    if down := [node for node, state in api.node_states(vhost).items() if state != "running"]:
        cause = f"the node {down[0]} is not running, and would see several steps at once"
        raise AnswerIsNo(cause, "Traffic is not affected. Run this again when it is back.")


def _check_settings(api: Management, link: Link, plan: Plan, old: Queue) -> None:
    note, name = plan.note, plan.new.queues[0]
    arguments = (
        QUORUM_ARGUMENTS if note.type == "quorum" and note.declares else {}
    ) | note.arguments
    blank = Queue(name, link.vhost, note.type, arguments)
    new = with_policies(blank, link.version, api.policies(link.vhost), None)
    before, after = (
        [f"'{p.name}' {p.definition}" for p in (queue.policy, queue.operator_policy) if p]
        for queue in (old, new)
    )
    plan.policies_that_stop = [each for each in before if each not in after]
    plan.policies_that_start = [each for each in after if each not in before]
    if not (old.policy_is_known and new.policy_is_known):
        plan.warnings.append("sacctl cannot tell which policies apply")
    for finding in hazards(Behaviour(new, link.version)):
        if finding.code in ("queue-expires", "auto-delete"):
            cause = f"'{name}' could go while it is closed: {finding.message}"
            raise WrongKind(cause, f"{_UNCHANGED} To lift that:", finding.fix)
        plan.warnings.append(f"on '{name}', {finding.message}")
    with suppress(BrokerError, re.error):  # Only an administrator may ask.
        for user, pattern in api.read_permissions(link.vhost).items():
            if pattern and re.search(pattern, old.name) and not re.search(pattern, name):
                plan.warnings.append(f"user '{user}' may read '{old.name}', and not '{name}'")
