"""A migration's request and plan, and the state that it keeps in the broker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sacctl.base.text import Dialogue
from sacctl.broker import migrations
from sacctl.broker.gateway import Gateway
from sacctl.broker.locks import lock_for_migration
from sacctl.lifecycle.declare import Declaration
from sacctl.lifecycle.direct_senders import DirectSender
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.migration import Routes, helper_name, is_ours
from sacctl.rabbit.queues import PARTITIONS, SAC, Queue, Target, full_arguments
from sacctl.rabbit.routing import End


@dataclass(frozen=True)
class MigrationRequest(Dialogue):
    """What the user asks of `migrate`."""

    broker: Broker
    old: str
    new: Declaration
    show_plan: Callable[["MigrationPlan"], None]
    force: bool
    dry_run: bool

    async def confirm_and_lock(self, gateway: Gateway) -> None:
        """Plan again after this, as another run may have come between the plan and the lock."""
        await self.ask_to_go_on()
        await lock_for_migration(gateway, [self.old, self.new.name])


class Note(msgspec.Struct):
    """Stored in the markers that close NEW, so that any machine can resume the migration."""

    old: str
    type: str
    arguments: dict[str, Any]
    partitions: int | None
    declares: bool
    """Whether the migration declares NEW. False if NEW was there before."""
    sources: list[str] = []
    """The exchanges that OLD was bound to. Empty in a note written by sacctl 0.2.0."""


@dataclass
class MigrationPlan:
    vhost: str
    old: Target
    new: Target
    note: Note
    routes: Routes
    is_resumed: bool
    flags: frozenset[str] = frozenset()
    new_behaviour: Behaviour | None = None
    direct_senders: list[DirectSender] = field(default_factory=list)
    """What sends to OLD by its name."""
    unchecked: list[str] = field(default_factory=list)
    parked: int = 0
    late: int = 0
    """How many messages were sent to OLD by name while it drained."""
    with_held_keys: list[str] = field(default_factory=list)
    """OLD's queues that have held keys."""
    left_behind: dict[str, str] = field(default_factory=dict)
    policies_that_stop: list[str] = field(default_factory=list)
    policies_that_start: list[str] = field(default_factory=list)
    missing_permissions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def declaration(self) -> Declaration:
        note = self.note
        return Declaration(self.new.name, note.type, note.arguments, [], note.partitions)

    @property
    def abort_command(self) -> str:
        return command("migrate", Queue(self.old.name, self.vhost), self.new.name, "--abort")

    @property
    def all_arguments(self) -> dict[str, Any]:
        """NEW's arguments, as an application has to declare them."""
        note = self.note
        if not note.declares:
            return note.arguments
        partitions = {PARTITIONS: note.partitions} if note.partitions else {}
        return full_arguments(note.type, {SAC: True} | note.arguments | partitions)


async def close_new(gateway: Gateway, plan: MigrationPlan) -> None:
    note = msgspec.json.encode(plan.note).decode()
    await migrations.close(gateway, plan.old.name, plan.new, note)


def end_of(target: Target) -> End:
    return End(target.name, target.is_group)


async def read_routes(gateway: Gateway, old: Target, new: Target) -> Routes:
    api, vhost = await gateway.api(), gateway.vhost
    switch = helper_name(old.name, "switch")
    to_old = await api.routes_to(vhost, end_of(old))
    to_new = await api.routes_to(vhost, end_of(new))
    return Routes(
        old=[route for route in to_old if not is_ours(route)],
        switch=await api.routes_to(vhost, End(switch, True)),
        new=[route for route in to_new if not is_ours(route)],
        switch_leads_to_old=any(route.source == switch for route in to_old),
    )
