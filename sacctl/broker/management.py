"""The management API's endpoints, and the check that it serves the cluster that AMQP reaches."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sacctl.base.errors import Forbidden, OtherBroker, Refused, Silent, Unreachable
from sacctl.base.text import shorten
from sacctl.broker.http import Http
from sacctl.broker.statistics import (
    LIST_COLUMNS,
    TRAFFIC_COLUMNS,
    Positions,
    parse_channel,
    parse_closings,
    parse_connection,
    parse_positions,
    parse_rows,
    parse_statistics,
)
from sacctl.host.clock import monotonic
from sacctl.host.loop import together
from sacctl.rabbit import protocol
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.policies import Listed
from sacctl.rabbit.queues import PARTITIONS, Policy, Version, parse_version
from sacctl.rabbit.routing import End, Exchange, Route, Topology
from sacctl.rabbit.statistics import (
    LONGEST_HISTORY,
    ROW_LAG,
    SAMPLE_INTERVAL,
    ChannelLoad,
    Connection,
    Row,
    Series,
    Statistics,
)

PATIENCE = 5.0
NAME_THE_CLUSTER = "Check both. If they are one cluster, name it: rabbitmqctl set_cluster_name"
_NEEDS_ADMINISTRATOR = "closing another user's connection needs the administrator tag"
_WITH_TRENDS = {
    f"{kind}_{part}": value
    for kind in ("lengths", "msg_rates", "data_rates")
    for part, value in (("age", LONGEST_HISTORY), ("incr", SAMPLE_INTERVAL))
}
_FROM_THE_QUEUE = {"disable_stats": "true", "enable_queue_totals": "true"}
_FEW_CONNECTIONS = 6
_LISTING_PATIENCE, _LISTING_REST = ROW_LAG + 1, 30.0
_one_cluster: set[tuple[str, str]] = set()
"""Pairs of cluster names, from AMQP and from the API, that are known to mean one cluster."""
_waited_in_vain: dict[tuple[str, str], float] = {}
"""For each such pair, when we last gave up waiting for the API to list our connection."""


def is_member(name: str, api_name: str, nodes: list[str]) -> bool | None:
    """Whether the node that calls its cluster `name` is one of `nodes`. None if that is unclear."""
    prefix, _, host = name.partition("@")
    api_host = api_name.partition("@")[2]
    alike = [node.partition("@")[2] for node in nodes if node.startswith(f"{prefix}@")]
    if len(nodes) == 1 or (nodes and not alike):
        return False
    short, _, domain = host.partition(".")
    is_listed = any(each.partition(".")[0] == short for each in alike)
    if alike and (host == api_host or (is_listed and domain == api_host.partition(".")[2])):
        return True
    return None


class MaybeOtherBroker(OtherBroker):
    """AMQP and the API are not yet known to reach one cluster, so it is worth asking again."""

    def __init__(self, why: str) -> None:
        super().__init__(f"--url and --api may lead to different brokers: {why}", NAME_THE_CLUSTER)


class Overview(Struct, frozen=True):
    version: Version
    cluster: str
    keeps_rates: bool | None


class Management:
    def __init__(self, broker: Broker, patience: float = PATIENCE) -> None:
        self._http = Http(broker, patience)

    async def overview(self) -> Overview:
        body = await self._table(
            "overview", columns="rabbitmq_version,product_name,cluster_name,rates_mode"
        )
        if "rabbitmq_version" not in body and "product_name" in body:
            product = shorten(str(body["product_name"]))
            cause = f"{self._http.node.api_url} is {product}, not RabbitMQ"
            raise Refused(cause, "sacctl works only with RabbitMQ's management API.")
        if "rabbitmq_version" not in body:
            raise self._not_rabbitmq()
        mode = body.get("rates_mode")
        version = parse_version(body["rabbitmq_version"])
        return Overview(version, str(body.get("cluster_name")), mode and mode != "none")

    async def serves(self, overview: Overview, cluster: str, vhost: str, mark: str) -> bool:
        """Whether our AMQP connection, with that mark and cluster name, is to this cluster.

        Raises `MaybeOtherBroker` if in doubt, as the API may just be late in listing us.
        """
        names = cluster, overview.cluster
        if cluster == overview.cluster:
            return True
        # Names can differ within a cluster only if none is configured: each node gives name@host.
        if any(name.count("@") != 1 for name in names):
            return False
        if names not in _one_cluster:
            by_names = is_member(*names, list(await self.node_states(vhost)))
            if by_names is False:
                return False
            if by_names is None:
                await self._require_listed(names, vhost, mark)
            _one_cluster.add(names)
        return True

    async def sees_everyone(self) -> bool:
        """Without these tags, the API's lists show only a user's own connections and consumers."""
        return await self.has_tag("monitoring")

    async def has_tag(self, tag: str) -> bool:
        """An administrator may do all that the other tags allow."""
        tags = (await self._http.user())["tags"]
        tags = tags.split(",") if isinstance(tags, str) else tags
        return tag in tags or "administrator" in tags

    async def queue(self, vhost: str, name: str, with_trends: bool = False) -> Statistics | None:
        body = await self._table("queues", vhost, name, **(_WITH_TRENDS if with_trends else {}))
        return self._parse(body) if body else None

    async def queues(self, vhost: str | None, with_statistics: bool = True) -> list[Statistics]:
        """Every queue of a vhost, or of all vhosts, without its consumers."""
        path = "queues", *([vhost] if vhost else [])
        bare = str(not with_statistics).lower()
        status, body = await self._http.request(
            "GET", *path, columns=LIST_COLUMNS, disable_stats=bare
        )
        if status == 404:
            raise Forbidden(
                f"there is no vhost '{vhost}', or this user has no access to it",
                "Check --vhost or the URL's path, and the user's permissions. See: "
                "sacctl docs permissions",
            )
        if not isinstance(body, list):
            raise self._not_rabbitmq()
        return [self._parse(queue) for queue in body]

    async def traffic(self, vhost: str) -> dict[str, Statistics]:
        """The counts and counters of all queues, from a single request."""
        listed = map(self._parse, await self._list("queues", vhost, columns=TRAFFIC_COLUMNS))
        return {each.queue.name: each for each in listed}

    async def own_counts(self, vhost: str, name: str) -> Statistics | None:
        """On 4.x, a classic queue's live counts, from its own process and not from statistics."""
        body = await self._table("queues", vhost, name, **_FROM_THE_QUEUE)
        return self._parse(body) if body else None

    async def own_counts_of_all(self, vhost: str) -> list[Statistics]:
        """Live counts of classic queues on any version, and quorum leaders' last reported ones."""
        listed = await self._list("queues", vhost, columns=LIST_COLUMNS, **_FROM_THE_QUEUE)
        return list(map(self._parse, listed))

    async def with_consumers(self, vhost: str | None, queues: list[Statistics]) -> list[Statistics]:
        """Add the consumers in one request. They are complete only if the user `sees_everyone`."""
        path = "consumers", *([vhost] if vhost else [])
        status, body = await self._http.request("GET", *path, tolerate=400)
        if status != 200:
            return queues
        rows: dict[tuple[str, str], list[Row]] = {}
        for row in body:
            where = row["queue"]["vhost"], row["queue"]["name"]
            rows.setdefault(where, []).extend(parse_rows([row]))
        return [replace(s, rows=rows.get((s.queue.vhost, s.queue.name), [])) for s in queues]

    async def policies(self, vhost: str) -> tuple[Listed, Listed | None]:
        """The vhost's policies, and its operator policies if this user may read them."""
        if not isinstance(own := (await self._http.request("GET", "policies", vhost))[1], list):
            raise Refused("the management API does not list them")
        with suppress(Refused):
            _, found = await self._http.request("GET", "operator-policies", vhost)
            if isinstance(found, list):
                return own, found
        return own, None

    async def set_policy(self, vhost: str, policy: Policy) -> None:
        body = {"apply-to": "queues", **asdict(policy)}
        try:
            status, _ = await self._http.request(
                "PUT", "policies", vhost, policy.name, tolerate=201, body=body
            )
        except Refused:
            raise Forbidden("setting a policy needs the policymaker tag") from None
        if status == 404:
            raise Forbidden(f"there is no vhost '{vhost}', or this user has no access to it")

    async def delete_policy(self, vhost: str, name: str) -> None:
        await self._http.request("DELETE", "policies", vhost, name)

    async def bindings(self, vhost: str, source: str) -> list[tuple[Route, End]]:
        """The bindings of one exchange. Unlike statistics, bindings do not lag."""
        listed = await self._list("exchanges", vhost, source, "bindings", "source")
        return list(map(_parse_binding, listed))

    async def bound_to(self, vhost: str, exchange: str) -> list[str]:
        return [end.name for _, end in await self.bindings(vhost, exchange)]

    async def topology(self, vhost: str) -> Topology:
        exchanges, listed = await together(self.exchanges(vhost), self._list("bindings", vhost))
        return Topology(exchanges, [_parse_binding(each) for each in listed if each["source"]])

    async def exchange(self, vhost: str, name: str) -> Exchange | None:
        try:
            body = await self._table("exchanges", vhost, name, disable_stats="true")
        except Silent:
            raise
        except Unreachable:  # With statistics off, 3.10 fails on an exchange, but can list it.
            return (await self.exchanges(vhost)).get(name)
        return Exchange(body["type"], dict(body["arguments"])) if body else None

    async def has_exchange(self, vhost: str, name: str) -> bool:
        return await self.exchange(vhost, name) is not None

    async def exchanges(self, vhost: str) -> dict[str, Exchange]:
        listed = await self._list(
            "exchanges", vhost, columns="name,type,arguments", disable_stats="true"
        )
        return {each["name"]: Exchange(each["type"], dict(each["arguments"])) for each in listed}

    async def shovels(self) -> Listed:
        """The shovels of all vhosts that this user may see, as a shovel can cross vhosts."""
        return await self._list("parameters", "shovel")

    async def routes_to(self, vhost: str, end: End) -> list[Route]:
        """The bindings that lead to `end`, except the default exchange's implicit one."""
        if end.is_exchange:
            listed = await self._list("exchanges", vhost, end.name, "bindings", "destination")
        else:
            listed = await self._list("queues", vhost, end.name, "bindings")
        return [_parse_binding(each)[0] for each in listed if each["source"]]

    async def unbind(self, vhost: str, end: End, route: Route) -> None:
        kind = "e" if end.is_exchange else "q"
        await self._http.request(
            "DELETE", "bindings", vhost, "e", route.source, kind, end.name, route.handle
        )

    async def vhosts(self) -> list[str]:
        """All vhosts if the user `sees_everyone`, and else those to which the user has access."""
        return [each["name"] for each in await self._list("vhosts", columns="name")]

    async def node_states(self, vhost: str) -> dict[str, str]:
        listed = await self._list("vhosts", columns="name,cluster_state")
        return next((dict(each["cluster_state"]) for each in listed if each["name"] == vhost), {})

    async def read_permissions(self, vhost: str) -> dict[str, str]:
        listed = await self._list("vhosts", vhost, "permissions")
        return {each["user"]: each["read"] for each in listed}

    async def partitions(self, vhost: str, group: str) -> int:
        """A group's declared size, read from any partition that still exists. 0 if no group."""
        bound = await self.bound_to(vhost, group)
        ours = [name for name in bound if re.fullmatch(rf"{re.escape(group)}\.[0-9]+", name)]
        for name in dict.fromkeys([*ours[:3], f"{group}.0"]):
            if (found := await self.queue(vhost, name)) and found.queue.group == group:
                return int(found.queue.arguments[PARTITIONS])
        return 0

    async def super_stream(self, vhost: str, name: str) -> tuple[str, ...]:
        """The super stream's partitions. Empty if there is no super stream of that name."""
        exchange = await self.exchange(vhost, name)
        if exchange is None or exchange.arguments.get("x-super-stream") is not True:
            return ()
        bound = await self.bindings(vhost, name)
        ours = (end.name for route, end in bound if "x-stream-partition-order" in route.arguments)
        return tuple(dict.fromkeys(ours))

    async def stream_positions(self, vhost: str) -> Positions:
        """It needs the stream plugin. Other users' consumers need `sees_everyone`."""
        return parse_positions(await self._list("stream", "consumers", vhost))

    async def closings(self) -> Series:
        """How many connections have closed, on all nodes and vhosts."""
        return parse_closings(await self._table("overview", columns="churn_rates", **_WITH_TRENDS))

    async def askable_workers(self, vhost: str) -> dict[str, list[protocol.Addressee]]:
        """The workers that are bound to the control exchange, by their queue or group."""
        workers: dict[str, list[protocol.Addressee]] = {}
        for route, end in await self.bindings(vhost, protocol.EXCHANGE):
            if worker := protocol.addressee_of(end.name):
                workers.setdefault(route.key, []).append(worker)
        return workers

    async def alarms(self) -> list[str]:
        status, body = await self._http.request("GET", "health", "checks", "alarms", tolerate=503)
        if status == 200:
            return []
        if not isinstance(body, dict) or not body.get("alarms"):
            raise Refused(f"the management API's check failed (HTTP {status})")
        return [f"{alarm.get('resource')} alarm on {alarm.get('node')}" for alarm in body["alarms"]]

    async def leader(self, vhost: str, queue: str) -> str | None:
        """The name of the node that leads a quorum queue."""
        name = (await self._table("queues", vhost, queue, columns="leader")).get("leader")
        return name if isinstance(name, str) else None

    async def node_count(self) -> int:
        return len(await self._list("nodes", columns="name"))

    async def uses_khepri(self) -> bool:
        if not (flags := await self._list("feature-flags")):
            raise self._not_rabbitmq()
        return any(flag["name"] == "khepri_db" and flag["state"] == "enabled" for flag in flags)

    async def connections(self, vhost: str, names: Collection[str]) -> dict[str, Connection]:
        """A connection that this user may not see comes back with empty fields."""
        found = await self._named(
            "connections", vhost, names, "user_provided_name,connected_at,user"
        )
        return {name: parse_connection(found.get(name, {})) for name in names}

    async def channels(self, vhost: str, names: Collection[str]) -> dict[str, ChannelLoad]:
        """A channel that this user may not see, or that has not reported yet, is left out."""
        columns = "consumer_count,messages_unacknowledged,message_stats.deliver_details"
        history = {"msg_rates_age": 3 * SAMPLE_INTERVAL, "msg_rates_incr": SAMPLE_INTERVAL}
        found = await self._named("channels", vhost, names, columns, **history)
        return {name: load for name in names if (load := parse_channel(found.get(name, {})))}

    async def _named(
        self, kind: str, vhost: str, names: Collection[str], columns: str, **query: Any
    ) -> dict[object, dict[str, Any]]:
        query["columns"] = f"name,{columns}"
        if len(names) > _FEW_CONNECTIONS or not await self.sees_everyone():
            found = await self._list("vhosts", vhost, kind, **query)
        else:
            found = await asyncio.gather(*(self._table(kind, name, **query) for name in names))
        return {each.get("name"): each for each in found}

    async def consumers_by_connection(self, vhost: str) -> dict[str, tuple[tuple[str, str], ...]]:
        """The queue and tag of each consumer."""
        found = defaultdict[str, list[tuple[str, str]]](list)
        for listed in await self._list("consumers", vhost):
            for row in parse_rows([listed]):
                found[row.connection or ""].append((listed["queue"]["name"], row.tag))
        return {connection: tuple(sorted(each)) for connection, each in found.items()}

    async def channels_on(self, connection: str) -> int:
        _, listed = await self._http.request("GET", "connections", connection, "channels")
        return len(listed) if isinstance(listed, list) else 0  # Else it has just closed.

    async def require_may_close(self, owner: str | None) -> None:
        """`owner` is the connection's user, which only that user and a monitor can see."""
        if owner != (await self._http.user())["name"] and not await self.has_tag("administrator"):
            raise Forbidden(_NEEDS_ADMINISTRATOR, "Nothing was changed.")

    async def close_connection(self, connection: str) -> bool:
        """False if there is no such connection."""
        try:
            return (await self._http.request("DELETE", "connections", connection))[0] == 204
        except Forbidden:
            raise Forbidden(_NEEDS_ADMINISTRATOR, "Nothing was closed.") from None

    async def _require_listed(self, names: tuple[str, str], vhost: str, mark: str) -> None:
        """Wait for the API to list our connection. Just after a failed wait, ask only once."""
        began = monotonic()
        may_wait = began > _waited_in_vain.get(names, -inf) + _LISTING_REST
        while mark not in await self._marks(vhost):
            if not may_wait or monotonic() > began + _LISTING_PATIENCE:
                if may_wait:
                    _waited_in_vain[names] = monotonic()
                raise MaybeOtherBroker("the API has not listed sacctl's own connection")
            await asyncio.sleep(0.5)

    async def _marks(self, vhost: str) -> list[object]:
        """Each connection's mark. 4.3 returns all client properties, whichever is asked for."""
        listed = await self._list("vhosts", vhost, "connections", columns="client_properties.mark")
        properties = (each.get("client_properties") for each in listed)
        return [each.get("mark") for each in properties if isinstance(each, dict)]

    def _parse(self, body: Any) -> Statistics:
        if not isinstance(body, dict) or not {"name", "vhost"} <= body.keys():
            raise self._not_rabbitmq()
        return parse_statistics(body)

    async def _table(self, *path: str, **query: Any) -> dict[str, Any]:
        """GET a JSON object. The result is empty on a 404."""
        status, body = await self._http.request("GET", *path, **query)
        if status == 200 and not isinstance(body, dict):
            raise self._not_rabbitmq()
        return body if status == 200 else {}

    async def _list(self, *path: str, **query: Any) -> list[dict[str, Any]]:
        """GET a JSON array. A 404 raises, so that it cannot be mistaken for an empty list."""
        status, body = await self._http.request("GET", *path, **query)
        if status == 404:
            raise Refused(f"the management API has no list of {path[0]} for this user and vhost")
        if not isinstance(body, list):
            raise self._not_rabbitmq()
        return body

    def _not_rabbitmq(self) -> Refused:
        return Refused(
            f"the answers of {self._http.node.api_url} are not those of the management API",
            "Check --api, and what a proxy in front of it does to paths.",
        )


def _parse_binding(body: dict[str, Any]) -> tuple[Route, End]:
    route = Route(
        body["source"], body["routing_key"], dict(body["arguments"]), body["properties_key"]
    )
    return route, End(body["destination"], body["destination_type"] == "exchange")
