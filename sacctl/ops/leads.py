"""Search a vhost for what leads to a queue or group by name."""

from dataclasses import dataclass, field

from sacctl.broker.management import Management
from sacctl.core import leads
from sacctl.core.behaviour import Behaviour
from sacctl.core.errors import Refused
from sacctl.core.leads import Lead
from sacctl.core.migration import End
from sacctl.core.policies import with_policies
from sacctl.core.queues import Target, Version


@dataclass
class Leads:
    found: list[Lead] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What could not be searched, and why."""


async def find_leads(api: Management, vhost: str, version: Version, target: Target) -> Leads:
    search, lists = Leads(), await api.policies(vhost)
    queues = {
        each.queue.name: Behaviour(with_policies(each.queue, version, lists, None), version)
        for each in await api.queues(vhost, with_statistics=False)
    }
    own = [queues.pop(name) for name in target.queues if name in queues]
    own_exchange = own[0].setting(leads.DLX) if own else None
    search.found += leads.by_policies(target, lists[0])
    for name, queue in queues.items():
        routes = await api.routes_to(vhost, End(name, False)) if leads.keeps_its_key(queue) else []
        search.found += leads.by_dead_letters(target, queue, routes, own_exchange)
    if target.is_group:
        search.found += leads.by_alternates(target, await api.exchange_arguments(vhost))
    try:
        search.found += leads.by_shovels(target, vhost, await api.shovels())
    except Refused:
        search.unchecked.append("shovels, as listing them needs the policymaker tag")
    return search
