"""The management API: the paths that sacctl asks for, and the fields that it reads."""

from tests.simulation.rabbit.amqp import CLUSTER
from tests.simulation.rabbit.statistics import TICK

NOT_FOUND = 404, {"error": "Object Not Found", "reason": "Not Found"}
NODES = "rabbit@one", "rabbit@two", "rabbit@three"
_COUNTS = "messages", "messages_ready", "messages_unacknowledged"
_COUNTERS = "publish", "deliver", "redeliver", "ack"


def refusal(reason):
    return 401, {"error": "not_authorised", "reason": reason}


class Api:
    def __init__(self, node, unix_time):
        self._node, self._unix_time = node, unix_time

    def answer(self, user, method, path, query, body):
        """The status and the JSON body."""
        if not user.tags:
            return refusal("Not management user")
        if "/" in path[1:2] and not (user.configure or user.write or user.read):
            if self._node.version >= (4, 3):
                return 404, {"error": "not_found", "reason": "Not Found"}
            return refusal("User not authorised to access virtual host")
        if method != "GET":
            return self._change(user, method, path, body)
        found = self._read(user, path, query)
        return NOT_FOUND if found is None else found if type(found) is tuple else (200, found)

    def _read(self, user, path, query):
        node = self._node
        match path:
            case ["whoami"]:
                return {"name": user.name, "tags": list(user.tags)}
            case ["overview"]:
                version = ".".join(map(str, node.version))
                about = {"product_name": node.product, f"{node.product.lower()}_version": version}
                return about | {"cluster_name": CLUSTER, "rates_mode": "basic"}
            case ["health", "checks", "alarms"]:
                return {"status": "ok"}
            case ["vhosts"]:
                return [{"name": "/", "cluster_state": {NODES[0]: "running"}}]
            case ["policies", "/"]:
                return list(node.policies.values())
            case ["operator-policies", "/"]:
                return []
            case ["parameters", "shovel"] | ["vhosts", "/", "permissions"]:
                return [] if "administrator" in user.tags else refusal("Not administrator user")
            case ["feature-flags"]:
                state = "enabled" if node.version >= (4, 2) else "disabled"
                return [{"name": "khepri_db", "state": state}]
            case ["queues"] | ["queues", "/"]:
                return [self._queue(each, query, is_listed=True) for each in node.queues.values()]
            case ["queues", "/", name]:
                return self._queue(node.queues[name], query) if name in node.queues else None
            case ["exchanges", "/"]:
                return [vars(each) | {"name": name} for name, each in node.exchanges.items()]
            case ["exchanges", "/", name]:
                return (
                    vars(node.exchanges[name]) | {"name": name} if name in node.exchanges else None
                )
            case ["bindings", "/"]:
                return self._bindings(lambda each: True)
            case ["queues", "/", name, "bindings"]:
                return self._bindings(lambda b: (b.destination, b.to_exchange) == (name, False))
            case ["exchanges", "/", name, "bindings", "destination"]:
                return self._bindings(lambda b: (b.destination, b.to_exchange) == (name, True))
            case ["exchanges", "/", name, "bindings", "source"]:
                return self._bindings(lambda each: each.source == name)
            case ["consumers", "/"]:
                return [row for queue in node.queues.values() for row in self._rows(queue)]
            case ["vhosts", "/", "connections"]:
                return list(map(self._connection, node.connections))
            case ["vhosts", "/", "channels"]:
                return self._channels(user)
            case ["channels", name]:
                return next((each for each in self._channels(user) if each["name"] == name), None)
            case ["connections", name]:
                return next((self._connection(c) for c in node.connections if c.name == name), None)
            case ["connections", name, "channels"]:
                return next(
                    ([{}] * len(c.channels) for c in node.connections if c.name == name), None
                )
        return None

    def _change(self, user, method, path, body):
        node = self._node
        match method, path:
            case "PUT", ["policies", "/", name]:
                node.policies[name] = body | {"name": name}
                return 201, None
            case "DELETE", ["policies", "/", name]:
                return (204, None) if node.policies.pop(name, None) else NOT_FOUND
            case "DELETE", ["bindings", "/", "e", source, kind, destination, handle]:
                for each in node.bindings:
                    ends = each.source, each.destination, each.to_exchange, each.handle
                    if ends == (source, destination, kind == "e", handle):
                        node.unbind(each)
                        return 204, None
            case "DELETE", ["connections", name]:
                for each in node.connections:
                    if each.name == name:
                        if each.user is not user and "administrator" not in user.tags:
                            return refusal("Not administrator user")
                        each.close("Closed via management plugin")
                        return 204, None
        return NOT_FOUND

    def _bindings(self, is_meant):
        return [
            {
                "source": each.source,
                "destination": each.destination,
                "destination_type": "exchange" if each.to_exchange else "queue",
                "routing_key": each.key,
                "arguments": each.arguments,
                "properties_key": each.handle,
            }
            for each in filter(is_meant, self._node.bindings)
        ]

    def _channels(self, user):
        """A channel reports what it holds together with its counters."""
        sees_all = {"monitoring", "administrator"} & {*user.tags}
        return [
            {
                "name": f"{each.connection.name} (1)",
                "consumer_count": 1,
                "messages_unacknowledged": loads[-1],
                "message_stats": {
                    "deliver_details": {
                        "samples": [
                            {"timestamp": 5000 * at, "sample": n} for at, n in enumerate(loads)
                        ]
                    }
                },
            }
            for queue in self._node.queues.values()
            for each, loads in queue.reports.loads.items()
            if each in queue.line and (sees_all or each.connection.user is user)
        ]

    def _connection(self, connection):
        return {
            "user": connection.user and connection.user.name,
            "name": connection.name,
            "user_provided_name": connection.properties.get("connection_name"),
            "client_properties": connection.properties,
            "connected_at": round(1000 * self._unix_time(connection.since)),
        }

    def _rows(self, queue):
        """A consumer's row goes at once with the consumer, and comes with the next collection."""
        return [
            {
                "consumer_tag": each.tag,
                "active": is_flagged,
                "ack_required": True,
                "prefetch_count": each.prefetch,
                "arguments": {"x-priority": each.priority} if each.priority else {},
                "queue": {"name": queue.name, "vhost": "/"},
                "channel_details": {
                    "name": f"{each.connection.name} (1)",
                    "connection_name": each.connection.name,
                    "peer_host": "127.0.0.1",
                    "peer_port": each.connection.port,
                },
            }
            for each, is_flagged in queue.reports.rows.items()
            if each in queue.line
        ]

    def _queue(self, queue, query, is_listed=False):
        body = {"name": queue.name, "vhost": "/", "type": queue.type, "state": "running"}
        body |= {"arguments": queue.arguments, "durable": queue.durable, "node": NODES[0]}
        body |= {"auto_delete": queue.auto_delete, "exclusive": queue.owner is not None}
        if queue.is_quorum:
            online = NODES if queue.has_leader else NODES[1:]
            body |= {"leader": NODES[0], "members": list(NODES), "online": list(online)}
        if query.get("disable_stats") != "true":
            rows = {} if is_listed else {"consumer_details": self._rows(queue)}
            return body | rows | self._details(queue) | self._figures(queue, "lengths_age" in query)
        if query.get("enable_queue_totals") == "true" and (is_listed or queue.version >= (4,)):
            live = dict(
                zip(_COUNTS, (queue.ready + queue.held, queue.ready, queue.held), strict=True)
            )
            last = queue.reports.latest if queue.is_quorum else live
            return body | {name: last[name] for name in _COUNTS}
        return body

    def _details(self, queue):
        if (details := queue.reports.details) is None:
            return {}
        is_old = queue.is_quorum and queue.version < (3, 12)
        found = {name: details[name] for name in ("message_bytes", "consumers")}
        found[f"single_active_consumer_{'ctag' if is_old else 'tag'}"] = details["tag"]
        if queue.is_quorum and queue.version >= (4,):
            found["messages_ready_returned"] = details["messages_ready_returned"]
        policy = details["policy"] or {"name": None, "definition": {}}
        return found | {
            "policy": policy["name"],
            "effective_policy_definition": policy["definition"],
        }

    def _figures(self, queue, with_history):
        reports = queue.reports
        if reports.counts is None:
            return {}
        figures = {name: reports.counts[name] for name in (*_COUNTS, "reductions")}
        counters = {name: reports.counters[name] for name in _COUNTERS}
        if with_history:
            history = reports.history[-120:]
            times = [1000 * int(self._unix_time(at) // TICK * TICK) for at, _, _ in history]

            def samples(values):
                pairs = zip(times, values, strict=False)
                return {"samples": [{"timestamp": at, "sample": value} for at, value in pairs]}

            for name in _COUNTS:
                figures[f"{name}_details"] = samples(counts[name] for _, counts, _ in history)
            for name in _COUNTERS:
                counters[f"{name}_details"] = samples(each[name] for _, _, each in history)
            # With a history, the API rounds time so that this one figure is a report behind.
            behind = [counts["reductions"] for _, counts, _ in (history[0], *history[:-1])]
            figures |= {"reductions": behind[-1], "reductions_details": samples(behind)}
        return figures | ({"message_stats": counters} if reports.counters else {})
