"""Plan a new migration, or read back the plan of an unfinished one."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec

from sacctl.base.errors import AnswerIsNo, BadUsage, Forbidden, Missing, Refused, WrongKind, known
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Channel
from sacctl.broker.locate import check_bindings, find_target
from sacctl.broker.management import Management
from sacctl.broker.migrations import convert, read_note, read_records
from sacctl.lifecycle.declare import Declaration, declare
from sacctl.lifecycle.direct_senders import by_federation, find_direct_senders
from sacctl.lifecycle.migrate.checks import (
    UNCHANGED,
    check_settings,
    require_switchable,
    way_to_release,
)
from sacctl.lifecycle.migrate.plan import MigrationPlan, Note, read_routes
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.migration import MIGRATED, REGISTRY, REGISTRY_LOCK, carried_over, helper_name
from sacctl.rabbit.policies import with_policies
from sacctl.rabbit.queues import Queue, Target, not_sac_error, parked_name, refuse_stream, target_of
from sacctl.rabbit.routing import DLX, Route
from sacctl.status.held_keys import refuse_held_queue, with_held_keys

_INVALID_ARGUMENTS = {"x-message-ttl": -1}
"""A declare with these always fails, but only after the broker has checked the permission."""


async def make_plan(
    gateway: Gateway, old_name: str, wanted: Declaration, keyed: bool
) -> MigrationPlan | None:
    """None if the migration is done already."""
    api, vhost = await gateway.api(), gateway.vhost
    if unfinished := await find_unfinished(gateway, old_name, wanted.name):
        _require_as_asked(wanted, unfinished.note, "is being made")
        return unfinished
    for name in old_name, wanted.name:
        await refuse_held_queue(gateway, name)
    old = await find_target(gateway, old_name)
    held = known(await with_held_keys(gateway, old.queues))
    existing = await _find(gateway, wanted.name, may_be_part=True)
    await _require_no_other(api, vhost, old, wanted.name)
    settings = await _settings(gateway, old)
    kind = wanted.type or str(settings.type)
    carried, left = carried_over(settings, kind, gateway.version)
    note = Note(old_name, kind, carried | wanted.arguments, wanted.partitions, declares=True)
    if existing:
        note = _note_of(await _settings(gateway, existing), existing, old_name)
        _require_as_asked(wanted, note, "exists")
        if await _is_done(gateway, old, existing):
            if held:
                cause = f"'{existing.name}' is open, but '{held[0]}' still has held messages"
                raise AnswerIsNo(cause, way_to_release(vhost, held[0]))
            return None
        if existing.is_group:
            known(await check_bindings(gateway, existing))
        left |= {key: "it is declared already" for key in carried if key not in note.arguments}
    new = target_of(wanted.name, note.partitions)
    plan = MigrationPlan(vhost, old, new, note, await read_routes(gateway, old, new), False)
    plan.left_behind, note.sources = left, sorted({route.source for route in plan.routes.old})
    if new.is_group and not (keyed or old.is_group):
        raise BadUsage(
            "a group keeps order only for each routing key",
            "If each key names one entity, like order.17, and nothing else: add --key routing-key.",
            "Its publishers must set no CC or BCC header, as a group hashes those with the key.",
        )
    await require_switchable(gateway, plan, settings)
    await check_settings(gateway, plan, settings)
    search = await find_direct_senders(gateway, old)
    plan.direct_senders += *search.found, *by_federation(Behaviour(settings, gateway.version))
    plan.unchecked += search.unchecked
    plan.with_held_keys = held
    plan.parked = await _count_parked(gateway, old)
    plan.missing_permissions = await _missing_permissions(gateway, plan)
    if note.declares and not plan.missing_permissions:
        await declare(gateway.broker, replace(plan.declaration, dry_run=True))
    return plan


async def find_unfinished(gateway: Gateway, old_name: str, new_name: str) -> MigrationPlan | None:
    api, vhost = await gateway.api(), gateway.vhost
    listed = await read_records(api, vhost)
    await convert(gateway, api, listed.outdated)
    if not (note := await _read_note(api, vhost, old_name, new_name)):
        return None
    old = await _find(gateway, old_name) or target_of(old_name, None)
    new = target_of(new_name, note.partitions)
    entries = [each for each in listed.unfinished if each.new == new_name]
    flags = entries[0].flags if entries else frozenset[str]()
    return MigrationPlan(vhost, old, new, note, await read_routes(gateway, old, new), True, flags)


async def _missing_permissions(gateway: Gateway, plan: MigrationPlan) -> list[str]:
    """Test each permission with a request that changes nothing, even if it is allowed."""
    old, new = plan.old, plan.new
    helpers = [helper_name(old.name, role) for role in ("switch", "ahead", "lock")]
    helpers += helper_name(new.name, "lock"), REGISTRY, REGISTRY_LOCK, MIGRATED
    nothing = helper_name(old.name, "nothing")
    ends = sorted({new.name, new.queues[0], new.queues[-1]})
    written = [*ends, old.name, *helpers]
    if plan.note.declares and (exchange := plan.note.arguments.get(f"x-{DLX}")) is not None:
        written.append(exchange or "amq.default")
    read = [Route(name, "") for name in (*helpers, *[new.name] * new.is_group)] + plan.routes.old

    async def refusal(request: Callable[[Channel], Awaitable[None]]) -> str:
        try:
            async with gateway.channel() as channel:
                await request(channel)
        except Forbidden as error:
            return error.cause
        except (Refused, Missing):
            pass
        return ""

    def unbinding(end: str, route: Route) -> Callable[[Channel], Awaitable[None]]:
        return partial(Channel.unbind, queue=end, exchange=route.source, key=route.key)

    missing = []
    for name in *ends, *helpers:
        declare = partial(
            Channel.declare_queue, queue=name, arguments=_INVALID_ARGUMENTS, durable=True
        )
        missing += [f"configure on '{name}'"] * bool(await refusal(declare))
    # One end of each binding does not exist, so nothing is unbound. The broker checks the write
    # permission before the read permission.
    for name in written:
        cause = await refusal(unbinding(name, Route(nothing, "")))
        missing += [f"write on '{name}'"] * ("to queue '" in cause)
    for route in read:
        cause = await refusal(unbinding(nothing, route))
        if "to topic '" in cause:
            missing.append(f"read on the topic '{route.key}' of '{route.source}'")
        elif "to exchange '" in cause:
            missing.append(f"read on '{route.source}'")
    return list(dict.fromkeys(missing))


async def _count_parked(gateway: Gateway, old: Target) -> int:
    count = 0
    for queue in old.queues:
        with suppress(Missing, Forbidden, BadUsage):
            count += (await gateway.sure_counts(parked_name(queue))).ready
    return count


async def _find(gateway: Gateway, name: str, may_be_part: bool = False) -> Target | None:
    try:
        return await find_target(gateway, name)
    except Missing:
        return None
    except WrongKind:
        if not may_be_part:
            raise
        return None  # A killed run left the group half made, or `declare` will say what is wrong.


async def _read_note(api: Management, vhost: str, old: str, new: str) -> Note | None:
    for name in new, f"{new}.0":
        if text := await read_note(api, vhost, name):
            note = msgspec.json.decode(text, type=Note)
            if target_of(new, note.partitions).queues[0] != name:
                continue
            if note.old != old:
                raise AnswerIsNo(
                    f"'{note.old}' is being migrated to '{new}'",
                    "Finish that migration first, by running its `sacctl migrate` command again.",
                )
            return note
    return None


async def _is_done(gateway: Gateway, old: Target, new: Target) -> bool:
    routes = await read_routes(gateway, old, new)
    if routes.old or not routes.new:
        return False
    return not any([(await gateway.sure_counts(queue)).ready for queue in old.queues])


async def _require_no_other(api: Management, vhost: str, old: Target, new: str) -> None:
    for other in (await read_records(api, vhost)).unfinished:
        if {other.old, other.new} & {old.name, new}:
            cause = f"the migration of '{other.old}' to '{other.new}' is unfinished"
            raise AnswerIsNo(cause, f"{UNCHANGED} Finish that first.")


async def _settings(gateway: Gateway, target: Target) -> Queue:
    """The settings of the target's first queue, with its policies."""
    api = await gateway.api()
    found = await api.queue(gateway.vhost, target.queues[0])
    if found is None or (target.is_group and found.queue.group != target.name):
        raise WrongKind(f"'{target.name}' is neither a queue nor one of sacctl's groups", UNCHANGED)
    refuse_stream(found.queue)
    return with_policies(
        found.queue, gateway.version, await api.policies(gateway.vhost), found.policy_names
    )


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
            raise WrongKind(cause, f"{UNCHANGED} Leave that out, or choose another name.")
