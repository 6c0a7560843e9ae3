"""Find what sends to a queue or group by name, and so would miss a migration or a deletion."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from sacctl.base.errors import Forbidden
from sacctl.base.text import shell_line
from sacctl.broker.gateway import Gateway
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.dead_letters import keys_of
from sacctl.rabbit.policies import Listed, with_policies
from sacctl.rabbit.queues import Target
from sacctl.rabbit.routing import DLK, DLX, End, Exchange, Route, Topology

_QUEUE_ADDRESSES = "/queues/", "/queue/", "/amq/queue/"
_EXCHANGE_ADDRESSES = "/exchanges/", "/exchange/"


@dataclass(frozen=True)
class DirectSender:
    what: str
    change: str
    """What the user has to change so that nothing is sent this way any more."""

    @property
    def sentence(self) -> str:
        return f"{self.what[0].upper()}{self.what[1:]}."


@dataclass
class DirectSenders:
    found: list[DirectSender] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What could not be searched, and why."""


async def find_direct_senders(
    gateway: Gateway, target: Target, with_bindings: bool = False
) -> DirectSenders:
    """With `with_bindings`, include dead letters that are routed only to the target."""
    api, vhost, version = await gateway.api(), gateway.vhost, gateway.version
    search, lists, topology = DirectSenders(), await api.policies(vhost), await api.topology(vhost)
    queues = {
        each.queue.name: Behaviour(with_policies(each.queue, version, lists, None), version)
        for each in await api.queues(vhost, with_statistics=False)
    }
    own = [queues.pop(name) for name in target.queues if name in queues]
    own_exchange = own[0].setting(DLX) if own else None
    search.found += by_policies(target, lists[0])
    for name, queue in queues.items():
        routes = topology.routes_to(End(name, False))
        search.found += _by_dead_letters(target, queue, routes, own_exchange)
        if with_bindings and not name.startswith("sacctl."):
            search.found += _by_dead_letter_exchange(target, queue, lists[0], topology)
    search.found += by_alternates(target, topology.exchanges)
    try:
        search.found += by_shovels(target, vhost, await api.shovels())
    except Forbidden:
        search.unchecked.append("shovels, as listing them needs the policymaker tag")
    return search


def _is_named(target: Target, exchange: object, key: object) -> bool:
    """Whether this exchange and key reach the target without any binding of the user's."""
    return key in target.queues if exchange == "" else target.is_group and exchange == target.name


def by_policies(target: Target, policies: Listed) -> Iterator[DirectSender]:
    """Policies that match no queue now count too, as some retry queues exist only when needed."""
    for policy in policies:
        definition, name = policy["definition"], policy["name"]
        if _is_named(target, definition.get(DLX), definition.get(DLK)):
            what = f"the policy '{name}' sends dead letters to it"
            yield DirectSender(what, f"Give that policy a {DLX} to which '{target.name}' is bound.")
        elif target.is_group and definition.get("alternate-exchange") == target.name:
            what = f"the policy '{name}' makes it an alternate exchange"
            yield DirectSender(what, f"Name a fanout there, and bind '{target.name}' to that.")


def _by_dead_letters(
    target: Target, queue: Behaviour, routes: list[Route], targets_own_exchange: str | None
) -> Iterator[DirectSender]:
    """`routes` are the bindings of `queue`."""
    name, exchange, key = queue.queue.name, queue.setting(DLX), queue.setting(DLK)
    # With the default exchange and no key, a dead letter goes to the queue that its own key names.
    keeps_its_key = exchange == "" and key is None
    is_by_key = keeps_its_key and any(
        route.key in target.queues or route.source == targets_own_exchange for route in routes
    )
    has_argument = bool({f"x-{DLX}", f"x-{DLK}"} & queue.queue.arguments.keys())
    if is_by_key or (has_argument and _is_named(target, exchange, key)):
        yield DirectSender(
            f"the queue '{name}' sends its dead letters to it",
            f"Replace '{name}' by a queue whose x-{DLX} is one to which '{target.name}' is bound.",
        )


def _by_dead_letter_exchange(
    target: Target, queue: Behaviour, policies: Listed, topology: Topology
) -> Iterator[DirectSender]:
    """Find dead letters of `queue` that may reach the target, with no other sure destination."""
    name, ways = queue.queue.name, {(queue.setting(DLX), queue.setting(DLK))}
    if not queue.queue.policy_is_known:
        ways |= {(each["definition"].get(DLX), each["definition"].get(DLK)) for each in policies}
    for exchange, key in sorted((way for way in ways if way[0]), key=str):
        keys = {key} if key is not None else keys_of(name, exchange, topology)
        reaches = (topology.reach(exchange, each) for each in keys)
        own = set(target.queues)
        if any(each.possible & own and not each.certain - own for each in reaches):
            yield DirectSender(
                f"the queue '{name}' sends its dead letters to it, through '{exchange}'",
                f"Bind another queue to '{exchange}' first.",
            )


def by_new_queue(target: Target, new: Behaviour) -> Iterator[DirectSender]:
    """NEW inherits OLD's dead-letter arguments, which may name OLD."""
    if _is_named(target, new.setting(DLX), new.setting(DLK)):
        option = shell_line(f"x-{DLK}={new.queue.name}")
        what = f"the new queue '{new.queue.name}' would send its dead letters to it"
        yield DirectSender(
            what, f"Give migrate other dead-letter arguments, such as --arg {option}."
        )


def by_alternates(target: Target, exchanges: Mapping[str, Exchange]) -> Iterator[DirectSender]:
    for name, exchange in exchanges.items():
        if target.is_group and exchange.arguments.get("alternate-exchange") == target.name:
            what = f"it is the alternate of the exchange '{name}'"
            yield DirectSender(
                what, f"Make a fanout its alternate, and bind '{target.name}' to that."
            )


def by_federation(queue: Behaviour) -> Iterator[DirectSender]:
    policy = queue.queue.policy
    if policy and policy.definition.keys() & {"federation-upstream", "federation-upstream-set"}:
        what = f"the policy '{policy.name}' federates it, so it takes an upstream queue's messages"
        yield DirectSender(
            what, "Federate an exchange in its place, or take it out of that policy."
        )


def by_shovels(target: Target, vhost: str, shovels: Listed) -> Iterator[DirectSender]:
    """Never show a URI, which may contain a password. Any host may be a name of this cluster."""
    for shovel in shovels:
        settings = shovel["value"] if isinstance(shovel["value"], dict) else {}
        uris = settings.get("dest-uri")
        uris = uris if isinstance(uris, list) else [uris]
        if _is_named(target, *_destination(settings)) and any(
            _may_be_in(str(uri), vhost, shovel["vhost"]) for uri in uris
        ):
            where = f" of the vhost '{shovel['vhost']}'" * (shovel["vhost"] != vhost)
            yield DirectSender(
                f"the shovel '{shovel['name']}'{where} sends to that name",
                f"Give it a dest-exchange to which '{target.name}' is bound.",
            )


def _destination(settings: dict[str, Any]) -> tuple[object, object]:
    """The exchange and routing key to which a shovel publishes."""
    if "dest-queue" in settings:
        return "", settings["dest-queue"]
    if "dest-address" not in settings:
        # With neither, a message keeps its exchange and key, which may name the source queue.
        key = settings.get("dest-exchange-key", settings.get("src-queue"))
        return settings.get("dest-exchange"), key
    address = str(settings["dest-address"])
    for prefix in _EXCHANGE_ADDRESSES:
        if address.startswith(prefix):
            exchange, _, key = address.removeprefix(prefix).partition("/")
            return unquote(exchange), unquote(key)
    for prefix in _QUEUE_ADDRESSES:
        if address.startswith(prefix):
            return "", unquote(address.removeprefix(prefix))
    return "", address


def _may_be_in(uri: str, vhost: str, shovels_vhost: str) -> bool:
    try:
        parts = urlsplit(uri)
    except ValueError:
        return True
    if parts.path in ("", "/"):  # AMQP 1.0 names its vhost in the query.
        return vhost in ("/", shovels_vhost) or f"vhost:{vhost}" in unquote(parts.query)
    return unquote(parts.path[1:]) == vhost
