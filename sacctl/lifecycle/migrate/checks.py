"""The checks that stop a migration, and the warnings in its plan."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from sacctl.base.durations import format_duration
from sacctl.base.errors import AnswerIsNo, BrokerError, WrongKind
from sacctl.broker.gateway import Gateway
from sacctl.lifecycle.direct_senders import by_new_queue
from sacctl.lifecycle.migrate.plan import MigrationPlan
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import command
from sacctl.rabbit.hazards import hazards
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.migration import SWITCHABLE, is_ours
from sacctl.rabbit.policies import with_policies
from sacctl.rabbit.queues import Queue, Target
from sacctl.rabbit.routing import DLK, DLX, End

LONGEST_PAUSE = 300.0
"""How long NEW must keep messages: until OLD is drained, and NEW's consumers have started."""
UNCHANGED = "Nothing was changed."
_WITH_A_PAUSE = f"{UNCHANGED} Move it with a pause instead. See: sacctl docs migrate-a-queue"
OR_WITH_A_PAUSE = (
    "You can also move it while its publishers are stopped. See: sacctl docs migrate-a-queue"
)


@dataclass
class TrafficSample:
    """A sample of the traffic that the migration will move to NEW."""

    seconds: float = 0.0
    count: int = 0
    size: int = 0
    shortest_expiration: float | None = None
    priorities: set[int | None] = field(default_factory=set)

    def add(self, deliveries: list[Delivery]) -> None:
        self.count += len(deliveries)
        for each in deliveries:
            self.size += len(each.body)
            self.priorities.add(each.properties.get("priority"))
            if (expiration := each.properties.get("expiration", "")).isdecimal():
                seconds, shortest = int(expiration) / 1000, self.shortest_expiration
                self.shortest_expiration = seconds if shortest is None else min(shortest, seconds)


def require_safe(plan: MigrationPlan) -> None:
    """The checks that `--force` overrides, except those that need a sample of the traffic."""
    if plan.direct_senders:
        raise AnswerIsNo(
            f"messages reach '{plan.old.name}' by its name, and those would not move",
            *(f"{sender.sentence} {sender.change}" for sender in plan.direct_senders),
            f"{UNCHANGED} {OR_WITH_A_PAUSE}",
        )
    if held := plan.with_held_keys:
        raise AnswerIsNo(
            f"'{held[0]}' has held messages, and all keys would wait in '{plan.new.name}' for them",
            way_to_release(plan.vhost, held[0]),
            f"{UNCHANGED} --force begins all the same, and waits for them.",
        )
    require_survives_pause(plan, TrafficSample())


def way_to_release(vhost: str, queue: str) -> str:
    park = command("park", Queue(queue, vhost), "--held", "KEY")
    return f"Run a worker with --hold and a mended handler on it, or skip each with `{park}`."


def require_survives_pause(plan: MigrationPlan, sample: TrafficSample) -> None:
    if (new := plan.new_behaviour) is None:
        return
    if found := list(_losses(new, sample)):
        raise AnswerIsNo(
            f"'{plan.new.name}' would lose messages while it is closed, which can take minutes",
            *found,
            "Raise that for the migration, or give --force to accept the loss.",
            f"{UNCHANGED} {OR_WITH_A_PAUSE}",
        )
    if len(set(map(new.priority_class, sample.priorities))) > 1:
        names = ("none" if each is None else str(each) for each in sample.priorities)
        seen = ", ".join(sorted(names))
        raise AnswerIsNo(
            f"'{plan.new.name}' would reorder messages by their priorities, which differ: {seen}",
            "Have them set one priority, or give --type classic, which ignores it.",
            f"{UNCHANGED} --force accepts that order.",
        )


def _losses(new: Behaviour, sample: TrafficSample) -> Iterator[str]:
    """The ways in which NEW would drop messages while it is closed."""
    ttl = new.setting("message-ttl")
    if ttl is not None and 0 <= ttl / 1000 < LONGEST_PAUSE:
        yield f"Its message-ttl is {format_duration(ttl / 1000)}."
    if sample.shortest_expiration is not None and sample.shortest_expiration < LONGEST_PAUSE:
        yield f"Messages come with an expiration of {format_duration(sample.shortest_expiration)}."
    for setting, amount in ("max-length", sample.count), ("max-length-bytes", sample.size):
        limit = new.setting(setting)
        if limit is not None and amount * LONGEST_PAUSE > limit * sample.seconds:
            lasts = format_duration(limit * sample.seconds / amount)
            yield f"Its {setting} of {limit:,} is reached after {lasts}."


async def require_unconsumed(gateway: Gateway, new: Target, must_be_empty: bool) -> None:
    for queue in new.queues:
        counts = await gateway.sure_counts(queue)
        if counts.consumers:
            raise AnswerIsNo(
                f"'{queue}' has a consumer too early, which may overtake the old queue's messages",
                "Stop it, and run this again. A sacctl worker waits only if it starts once migrate "
                "has said that the queue is closed.",
            )
        if must_be_empty and counts.ready:
            raise AnswerIsNo(f"'{queue}' is not empty", f"{UNCHANGED} Empty it first.")


async def require_switchable(gateway: Gateway, plan: MigrationPlan, settings: Queue) -> None:
    api, vhost = await gateway.api(), gateway.vhost
    old, new, routes = plan.old, plan.new, plan.routes
    if settings.group and not old.is_group:
        raise WrongKind(f"'{old.name}' is a partition", f"Migrate its group, '{settings.group}'.")
    if not routes.old:
        cause = f"'{old.name}' has no bindings, so its publishers name it, and cannot be switched"
        raise WrongKind(cause, _WITH_A_PAUSE)
    if routes.new:
        cause = f"'{new.name}' is bound already, to {routes.new[0]}"
        advice = f"{UNCHANGED} Declare it with no bindings, or leave that to migrate."
        raise WrongKind(cause, advice)
    if inexact := [route for route in routes.old if not route.is_exact]:
        cause = f"the API does not show the exact arguments of the binding to {inexact[0]}"
        raise WrongKind(cause, _WITH_A_PAUSE)
    for source in {route.source for route in routes.old}:
        if (found := await api.exchange(vhost, source)) and found.type not in SWITCHABLE:
            cause = f"'{source}' is a {found.type} exchange, where a binding changes all the others"
            raise WrongKind(cause, _WITH_A_PAUSE)
    for group, queue in ((g.name, q) for g in (old, new) if g.is_group for q in g.queues):
        routes_to_it = await api.routes_to(vhost, End(queue, False))
        if others := [r for r in routes_to_it if r.source != group and not is_ours(r)]:
            cause = f"the partition '{queue}' has a binding of its own, to {others[0]}"
            raise WrongKind(cause, f"{UNCHANGED} Remove it, or bind the group instead.")
    for taken in [queue for queue in new.queues if await api.exchange(vhost, queue)]:
        cause = f"an exchange has the name '{taken}', which migrate needs to hold workers back"
        raise WrongKind(cause, f"{UNCHANGED} Choose another name.")
    await require_all_nodes(gateway)


async def require_all_nodes(gateway: Gateway) -> None:
    states = await (await gateway.api()).node_states(gateway.vhost)
    if down := [node for node, state in states.items() if state != "running"]:
        cause = f"the node {down[0]} is not running, and would see several steps at once"
        raise AnswerIsNo(cause, "Traffic is not affected. Run this again when it is back.")


async def check_settings(gateway: Gateway, plan: MigrationPlan, old: Queue) -> None:
    api, note, name = await gateway.api(), plan.note, plan.new.queues[0]
    blank = Queue(name, gateway.vhost, note.type, plan.all_arguments)
    new = with_policies(blank, gateway.version, await api.policies(gateway.vhost), None)
    _carry_dead_lettering(plan, Behaviour(old, gateway.version), Behaviour(new, gateway.version))
    new = replace(new, arguments=plan.all_arguments)
    plan.new_behaviour = Behaviour(new, gateway.version)
    plan.direct_senders += by_new_queue(plan.old, plan.new_behaviour)
    before, after = (
        [f"'{p.name}' {p.definition}" for p in (queue.policy, queue.operator_policy) if p]
        for queue in (old, new)
    )
    plan.policies_that_stop = [each for each in before if each not in after]
    plan.policies_that_start = [each for each in after if each not in before]
    if not (old.policy_is_known and new.policy_is_known):
        plan.warnings.append("sacctl cannot tell which policies apply")
    for finding in hazards(plan.new_behaviour):
        if finding.code in ("queue-expires", "auto-delete"):
            cause = f"'{name}' could go while it is closed: {finding.message}"
            raise WrongKind(cause, f"{UNCHANGED} To lift that:", finding.fix)
        plan.warnings.append(f"on '{name}', {finding.message}")
    with suppress(BrokerError, re.error):  # Only an administrator may ask.
        for user, pattern in (await api.read_permissions(gateway.vhost)).items():
            if pattern and re.search(pattern, old.name) and not re.search(pattern, name):
                plan.warnings.append(f"user '{user}' may read '{old.name}', and not '{name}'")


def _carry_dead_lettering(plan: MigrationPlan, old: Behaviour, new: Behaviour) -> None:
    """Give NEW the dead-lettering that a policy gives only OLD, or it would drop retries."""
    if old.setting(DLX) is not None and new.setting(DLX) is None:
        if not plan.note.declares:
            raise WrongKind(
                f"'{plan.new.name}' has no {DLX}, so it would drop what '{plan.old.name}' keeps",
                f"{UNCHANGED} Give it one by a policy, or choose another name.",
            )
        settings = {f"x-{key}": old.setting(key) for key in (DLX, DLK)}
        plan.note.arguments |= {key: value for key, value in settings.items() if value is not None}
        plan.warnings.append(
            f"no policy gives '{plan.new.name}' a {DLX}, so it gets that of '{plan.old.name}' as "
            "an argument. To keep it a policy, first make that policy match both queues."
        )
    if plan.new.is_group and (new.setting(DLK) or plan.note.arguments.get(f"x-{DLK}")):
        plan.warnings.append(f"its {DLK} sends all retried messages to one partition")
