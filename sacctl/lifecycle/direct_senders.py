"""Search a vhost for what sends messages to a queue or group, other than its publishers."""

from dataclasses import dataclass, field

from sacctl.base.errors import Forbidden
from sacctl.broker.gateway import Gateway
from sacctl.lifecycle import leads
from sacctl.lifecycle.leads import Lead
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.policies import with_policies
from sacctl.rabbit.queues import Target
from sacctl.rabbit.routing import End


@dataclass
class Leads:
    found: list[Lead] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What could not be searched, and why."""


async def find_leads(gateway: Gateway, target: Target, with_bindings: bool = False) -> Leads:
    """What names the target. `with_bindings` adds dead letters that its bindings alone catch."""
    api, vhost, version = await gateway.api(), gateway.vhost, gateway.version
    search, lists, topology = Leads(), await api.policies(vhost), await api.topology(vhost)
    queues = {
        each.queue.name: Behaviour(with_policies(each.queue, version, lists, None), version)
        for each in await api.queues(vhost, with_statistics=False)
    }
    own = [queues.pop(name) for name in target.queues if name in queues]
    own_exchange = own[0].setting(leads.DLX) if own else None
    search.found += leads.by_policies(target, lists[0])
    for name, queue in queues.items():
        routes = topology.routes_to(End(name, False))
        search.found += leads.by_dead_letters(target, queue, routes, own_exchange)
        if with_bindings and not name.startswith("sacctl."):
            search.found += leads.by_dead_letter_exchange(target, queue, lists[0], topology)
    if target.is_group:
        search.found += leads.by_alternates(target, topology.exchanges)
    try:
        search.found += leads.by_shovels(target, vhost, await api.shovels())
    except Forbidden:
        search.unchecked.append("shovels, as listing them needs the policymaker tag")
    return search
