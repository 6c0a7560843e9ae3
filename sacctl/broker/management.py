"""What sacctl asks of the management API. Every call blocks, so run it in a thread."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sacctl.broker.http import Http
from sacctl.broker.statistics import LIST_COLUMNS, parse_rows, parse_statistics
from sacctl.core import control
from sacctl.core.endpoints import Broker
from sacctl.core.errors import Forbidden, Refused, Unreachable
from sacctl.core.identity import Identity, parse_identity
from sacctl.core.policies import with_policy
from sacctl.core.queues import PARTITIONS, Version, parse_version
from sacctl.core.snapshot import Row, Statistics

_NEEDS_ADMINISTRATOR = "closing another user's connection needs the administrator tag"
SAMPLE_INTERVAL = 5
LONGEST_HISTORY = 600
"""The API keeps its 5 s samples for this long."""


@dataclass(frozen=True)
class Overview:
    version: Version
    cluster: str


class Management:
    def __init__(self, broker: Broker, timeout: float = 5.0) -> None:
        self._http = Http(broker, timeout)

    def overview(self) -> Overview:
        """Ask this first: elsewhere a wrong path prefix looks like a missing queue."""
        body = self._get("overview", columns="rabbitmq_version,cluster_name")
        if not isinstance(body, dict) or "rabbitmq_version" not in body:
            raise Refused(
                f"there is no management API at {self._http.node.api_url}",
                "Check --api, and its path prefix if the broker has one.",
            )
        return Overview(parse_version(body["rabbitmq_version"]), str(body.get("cluster_name")))

    @cached_property
    def user_tags(self) -> set[str]:
        tags = self._get("whoami")["tags"]
        return set(tags.split(",") if isinstance(tags, str) else tags)

    def queue(self, vhost: str, name: str, history: float = 0) -> Statistics | None:
        # With statistics off, this still brings the counts on 4.x.
        query: dict[str, object] = {"enable_queue_totals": "true"}
        if history:
            age = min(int(history) + 3 * SAMPLE_INTERVAL, LONGEST_HISTORY)
            for kind in "lengths", "msg_rates":
                query |= {f"{kind}_age": age, f"{kind}_incr": SAMPLE_INTERVAL}
        body = self._get("queues", vhost, name, **query)
        return parse_statistics(body) if body else None

    def queues(self, vhost: str | None) -> list[Statistics]:
        """Every queue of a vhost, or of all vhosts, without its consumers."""
        body = self._get("queues", *([vhost] if vhost else []), columns=LIST_COLUMNS)
        if body is None:
            raise self._no_vhost(vhost or "")
        return [parse_statistics(queue) for queue in body]

    def with_consumers(
        self, vhost: str | None, queues: list[Statistics]
    ) -> list[Statistics] | None:
        """Fill in all consumers at once. None if this user would be shown only their own."""
        if not self.user_tags & {"monitoring", "administrator"}:
            return None
        status, body = self._http.request("GET", "consumers", *([vhost] if vhost else []))
        if status != 200:
            return queues
        rows: dict[tuple[str, str], list[Row]] = {}
        for row in body:
            where = row["queue"]["vhost"], row["queue"]["name"]
            rows.setdefault(where, []).extend(parse_rows([row]))
        return [replace(s, rows=rows.get((s.queue.vhost, s.queue.name), [])) for s in queues]

    def with_policies(self, vhost: str, queues: list[Statistics]) -> list[Statistics]:
        """Fill in those that the statistics leave out."""
        if all(each.shows_policy for each in queues):
            return queues
        lists = [self._get(kind, vhost) or [] for kind in ("policies", "operator-policies")]
        return [
            s if s.shows_policy else replace(s, queue=with_policy(s.queue, *lists)) for s in queues
        ]

    def require_vhost(self, vhost: str) -> None:
        if self._get("exchanges", vhost, columns="name", page=1, page_size=1) is None:
            raise self._no_vhost(vhost)

    def bindings_from(self, vhost: str, exchange: str) -> list[tuple[str, str]]:
        """Destinations and keys. Bindings are no statistics, so these are live."""
        body = self._get("exchanges", vhost, exchange, "bindings", "source") or []
        return [(binding["destination"], binding["routing_key"]) for binding in body]

    def partitions(self, vhost: str, group: str) -> int | None:
        """How many a group was made with, by any partition that is left."""
        bound = [
            name for name, _ in self.bindings_from(vhost, group) if name.startswith(f"{group}.")
        ]
        for name in [*bound[:1], f"{group}.0"]:
            if (found := self.queue(vhost, name)) and found.queue.group == group:
                return int(found.queue.arguments[PARTITIONS])
        return None

    def roll(self, vhost: str) -> dict[str, list[Identity]]:
        """The workers that listen for questions, by the queue or group that they serve."""
        workers: dict[str, list[Identity]] = {}
        for queue, topic in self.bindings_from(vhost, control.EXCHANGE):
            label = queue.removeprefix(control.WORKER_PREFIX)
            if label != queue and (worker := parse_identity(label)):
                workers.setdefault(topic, []).append(worker)
        return workers

    def alarms(self) -> list[str]:
        status, body = self._http.request("GET", "health", "checks", "alarms")
        alarms = body.get("alarms", []) if status == 503 else []
        return [f"{alarm.get('resource')} alarm on {alarm.get('node')}" for alarm in alarms]

    def leader(self, vhost: str, queue: str) -> str | None:
        """The name of the node that leads a quorum queue."""
        name = (self._get("queues", vhost, queue, columns="leader") or {}).get("leader")
        return name if isinstance(name, str) else None

    def node_count(self) -> int:
        return len(self._get("nodes", columns="name") or [])

    def uses_khepri(self) -> bool:
        flags = self._get("feature-flags")
        return any(flag["name"] == "khepri_db" and flag["state"] == "enabled" for flag in flags)

    def exchange_types(self) -> set[str]:
        body = self._get("overview", columns="exchange_types")
        return {kind["name"] for kind in body["exchange_types"]}

    def connection_name(self, connection: str) -> str | None:
        """The name that the application gave its connection."""
        try:
            name = (self._get("connections", connection) or {}).get("user_provided_name")
        except Forbidden:
            raise Forbidden(_NEEDS_ADMINISTRATOR, "Nothing was changed.") from None
        return name if isinstance(name, str) else None

    def consumers_on(self, vhost: str, connection: str) -> list[tuple[str, str]]:
        """The queue and tag of each consumer on a connection."""
        rows = self._get("consumers", vhost) or []
        on_it = [row for row in rows if any(r.connection == connection for r in parse_rows([row]))]
        return [(row["queue"]["name"], row["consumer_tag"]) for row in on_it]

    def channels_on(self, connection: str) -> int:
        return len(self._get("connections", connection, "channels") or [])

    def close_connection(self, connection: str) -> bool:
        """False if there is no such connection."""
        try:
            return self._http.request("DELETE", "connections", connection)[0] == 204
        except Forbidden:
            raise Forbidden(_NEEDS_ADMINISTRATOR, "Nothing was closed.") from None

    def _get(self, *path: str, **query: object) -> Any:
        status, body = self._http.request("GET", *path, **query)
        if status in (400, 503):
            raise Unreachable(f"the management API failed: {body.get('reason', status)}")
        return body if status == 200 else None

    def _no_vhost(self, vhost: str) -> Forbidden:
        return Forbidden(
            f"there is no vhost '{vhost}', or this user has no access to it",
            "Check --vhost or the URL's path, and the user's permissions: docs/permissions.md",
        )
