"""Remove a queue or a whole group, with all that sacctl keeps for it."""

from collections import defaultdict
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, Conflict, Forbidden, Unknown, WrongKind, known
from sacctl.base.text import Dialogue, Say, counted
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.markers import markers_of, remove_marker
from sacctl.broker.migrations import read_records
from sacctl.lifecycle.direct_senders import find_direct_senders
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.migration import Retirement
from sacctl.rabbit.queues import PARKED_SUFFIX, Queue, Target, held_name
from sacctl.status.api_source import read_predecessors
from sacctl.status.held_keys import ways_to_held
from sacctl.status.logic.emptiness import Emptiness, Empty, NotEmpty
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import PATIENCE, Survey, surveying

_OR_FORCE = "Nothing was deleted. --force deletes it all the same."


@dataclass(frozen=True)
class _Plan:
    target: Target
    seen: list[Observation]
    held_queues: list[str]
    parked_queues: list[str]
    """Each of these is deleted only if it is empty."""
    successor: str | None
    warnings: list[str]


async def delete(broker: Broker, name: str, force: bool, user: Dialogue) -> None:
    """Check for messages after the user has agreed, since the answer may take long."""
    async with (
        surveying(broker, name, for_drain=True) as survey,
        reaching(broker, "sacctl delete") as gateway,
    ):
        plan = await _make_plan(gateway, survey, name, force)
        for line in *plan.warnings, *_describe(plan):
            user.say(line)
        await user.ask_to_go_on()
        staying = await _prove_empty(survey, plan, force)
        plan = await _make_plan(gateway, survey, name, force, proved=plan)
        for parked, reason in staying.items():
            _require_not_stranded(plan, parked, force)
            user.say(f"'{parked}' stays: {reason}")
        empty_parked = [queue for queue in plan.parked_queues if queue not in staying]
        await _remove(gateway, plan, empty_parked, force, user.say)


async def _make_plan(
    gateway: Gateway, survey: Survey, name: str, force: bool, proved: _Plan | None = None
) -> _Plan:
    """Look once, and refuse if deleting is unsafe. Any failed request ends the command.

    `proved` is the earlier plan, whose queues have been shown to be empty. No others may be added.
    """
    survey.select(name)
    seen = await survey.look(thorough=False)
    for failure in filter(None, (each.evidence.no_amqp or each.evidence.no_api for each in seen)):
        raise failure
    api, vhost, first = await gateway.api(), gateway.vhost, seen[0].evidence.queue
    target = Target(name, tuple(each.status.name for each in seen))
    group = first.group or ""
    bound = set(await api.bound_to(vhost, group) if group else ())
    if group != name and bound:
        cause = f"'{name}' is a partition, and deleting it alone would move keys"
        raise WrongKind(cause, f"To delete the whole group, name it: {group}")
    records = await read_records(api, vhost)
    for each in (each for each in records.unfinished if {each.old, each.new} & {*first.topics}):
        advice = "Nothing was deleted. Finish that first, or undo it with `sacctl migrate --abort`."
        raise AnswerIsNo(f"'{each.old}' is being migrated to '{each.new}'", advice)
    retired = [each for each in records.retirements if each.old == name]
    warnings = await _check_senders(gateway, target, retired, force)
    others = sorted(bound - {*target.queues})
    warnings += [f"'{other}' loses its binding to the group's exchange" for other in others]
    if not force:
        _require_unused(seen)
    if proved and proved.target != target:
        raise AnswerIsNo(f"'{name}' has changed meanwhile", "Nothing was deleted. Try again.")
    listed = {each.queue.name: each.queue for each in await api.queues(vhost, False)}
    held = [held_name(queue) for queue in target.queues]
    held = [queue for queue in held if queue in listed and listed[queue].holds_for]
    parked = [queue + PARKED_SUFFIX for queue in target.queues]
    parked = [queue for queue in (proved.parked_queues if proved else parked) if queue in listed]
    return _Plan(target, seen, held, parked, retired[0].new if retired else None, warnings)


async def _check_senders(
    gateway: Gateway, target: Target, retired: list[Retirement], force: bool
) -> list[str]:
    """Refuse if something may still send to the target. Return the warnings to show."""
    senders = await find_direct_senders(gateway, target, with_bindings=True)
    signs = [sender.sentence for sender in senders.found]
    api = await gateway.api()
    for each in await read_predecessors(api, gateway.vhost, retired) if retired else ():
        since = f"since it was migrated to '{each.retirement.new}'."
        signs += [f"It has been bound again {since}"] * bool(each.routes)
        if each.received:
            signs.append(f"It has received {counted(each.received, 'message')} {since}")
    if signs and not force:
        cause = f"something may still send to '{target.name}', and those messages would be lost"
        raise AnswerIsNo(cause, *signs, _OR_FORCE)
    warnings = [f"warning: {sign} What is sent from now on will be lost." for sign in signs]
    return warnings + [f"warning: could not check for {what}" for what in senders.unchecked]


def _require_unused(seen: list[Observation]) -> None:
    for each in seen:
        if isinstance(verdict := Emptiness().judge(each), NotEmpty):
            owner = Queue(each.status.holds_for or each.status.name, each.status.vhost)
            ways = ways_to_held(owner) if each.status.is_holding else []
            raise AnswerIsNo(verdict.cause, _OR_FORCE, *ways)
        if (live := each.evidence.live) and live.consumers:
            raise AnswerIsNo(f"'{each.status.name}' has a consumer", _OR_FORCE)


def _describe(plan: _Plan) -> list[str]:
    target, statuses = plan.target, [each.status for each in plan.seen]
    what = f"the queue '{target.name}'"
    if target.is_group:
        what = f"the group '{target.name}' of {counted(len(statuses), 'queue')}"
    if count := sum((each.ready or 0) + (each.unacked or 0) for each in statuses):
        what += f", with at least {counted(count, 'message')}"
    with_messages = {held_name(each.name) for each in statuses if each.held}
    others = [f"'{q}'" + " with its held messages" * (q in with_messages) for q in plan.held_queues]
    others += [f"'{queue}' if it is empty" for queue in plan.parked_queues]
    return [f"Plan: delete {', '.join([what, *others])}"]


async def _prove_empty(survey: Survey, plan: _Plan, force: bool) -> dict[str, str]:
    """Raise unless the target is empty. Returns why each of its parked queues has to stay."""
    required = () if force else plan.target.queues
    if not (required or plan.parked_queues):
        return {}
    survey.select(*[plan.target.name] * bool(required), *plan.parked_queues)
    emptiness = defaultdict[str, Emptiness](Emptiness)
    async for seen in survey.looks(2 * PATIENCE, thorough=False):
        _require_unused([each for each in seen if each.status.name in required])
        verdicts = {each.status.name: emptiness[each.status.name].judge(each) for each in seen}
        if not any(isinstance(each, Unknown) for each in verdicts.values()):
            break
    for verdict in (verdicts.get(queue) for queue in required):
        if isinstance(verdict, Unknown):
            raise type(verdict.error)(verdict.cause, _OR_FORCE)
    return {queue: each.cause for queue, each in verdicts.items() if not isinstance(each, Empty)}


def _require_not_stranded(plan: _Plan, parked: str, force: bool) -> None:
    """Keep a migrated queue that has parked messages, as `replay` finds them only through it."""
    if plan.successor and not force:
        replay = command("replay", plan.seen[0].evidence.queue, name=plan.successor)
        cause = f"'{parked}' is not empty, and its messages belong to '{plan.successor}'"
        raise AnswerIsNo(cause, f"Send them there first: {replay}", _OR_FORCE)


async def _remove(
    gateway: Gateway, plan: _Plan, parked_queues: list[str], force: bool, say: Say
) -> None:
    target, owners = plan.target, [each.status.holds_for for each in plan.seen]
    markers = [(Marker.HELD, owner) for owner in owners if owner]
    for queue in *target.queues, *parked_queues:
        markers += [(marker, queue) for marker in known(await markers_of(gateway, queue))]
    for queue in () if force else target.queues:
        if not (await gateway.sure_counts(queue)).is_blank:
            raise AnswerIsNo(f"'{queue}' is in use again", _OR_FORCE)
    # Only classic queues support if-empty and if-unused, which save a message that has just come.
    is_careful = plan.seen[0].status.type == "classic" and not force
    async with gateway.channel() as channel:
        if target.is_group:
            await channel.delete_exchange(target.name)  # First, so that no key moves meanwhile.
        for queue in target.queues:
            try:
                await channel.delete_queue(queue, if_empty=is_careful, if_unused=is_careful)
            except Conflict:
                cause = f"'{queue}' is in use again, and stays"
                raise AnswerIsNo(cause, "See `sacctl status`.") from None
    # Delete these after the main queues, or the workers would declare them again.
    for queue in *plan.held_queues, *parked_queues:
        try:
            if queue in plan.held_queues or (await gateway.sure_counts(queue)).is_blank:
                async with gateway.channel() as channel:
                    await channel.delete_queue(queue)
            else:
                markers = [each for each in markers if each[1] != queue]
        except Forbidden as refusal:
            if any(marker is Marker.HELD and held_name(q) == queue for marker, q in markers):
                raise _held_leftover_error(refusal) from None
            say(f"'{queue}' stays: {refusal.cause}")
    for marker, queue in markers:
        try:
            await remove_marker(gateway.link, marker, queue)
        except Forbidden as refusal:
            if marker is Marker.HELD:
                raise _held_leftover_error(refusal) from None
            say(f"warning: a new queue '{queue}' would inherit a marker: {refusal.cause}")


def _held_leftover_error(refusal: Forbidden) -> Forbidden:
    cause = f"the queue is deleted, but not all that it held: {refusal.cause}"
    return Forbidden(
        cause, "A new queue of that name would inherit it. See: sacctl docs permissions"
    )
