"""The management API's JSON, as values. Any field may be absent, empty or "undefined"."""

from typing import Any

from sacctl.core.endpoints import join_address
from sacctl.core.identity import is_proof_tag
from sacctl.core.queues import Queue
from sacctl.core.snapshot import Row, Samples, Statistics

LIST_COLUMNS = ",".join(
    [
        *("name", "vhost", "type", "arguments", "effective_policy_definition", "durable"),
        *("auto_delete", "state", "members", "online", "consumers"),
        *("single_active_consumer_tag", "single_active_consumer_ctag"),
        *("messages_ready", "messages_unacknowledged", "messages_ready_details.rate"),
        *(f"message_stats.{kind}_details.rate" for kind in ("publish", "ack", "redeliver")),
    ]
)


def parse_statistics(body: dict[str, Any]) -> Statistics:
    queue = Queue(
        name=body["name"],
        vhost=body["vhost"],
        type=body.get("type"),
        arguments=_table(body, "arguments"),
        policy=_table(body, "effective_policy_definition"),
        durable=body.get("durable", True),
        auto_delete=body.get("auto_delete", False),
    )
    rows = body.get("consumer_details")
    members, online = body.get("members"), body.get("online")
    outvoted = members and isinstance(online, list) and 2 * len(online) <= len(members)
    traffic = _table(body, "message_stats")
    return Statistics(
        queue=queue,
        rows=None if rows is None else parse_rows(rows),
        active_tag=body.get("single_active_consumer_tag")
        or body.get("single_active_consumer_ctag"),
        consumers=_number(body, "consumers"),
        ready=_number(body, "messages_ready"),
        unacked=_number(body, "messages_unacknowledged"),
        returned=_number(body, "messages_ready_returned"),
        publish_rate=_table(traffic, "publish_details").get("rate"),
        ack_rate=_table(traffic, "ack_details").get("rate"),
        redeliver_rate=_table(traffic, "redeliver_details").get("rate"),
        growth_rate=_table(body, "messages_ready_details").get("rate"),
        has_majority=not (outvoted or body.get("state") == "minority"),
        shows_policy="effective_policy_definition" in body,
        ready_samples=_samples(body, "messages_ready_details"),
        unacked_samples=_samples(body, "messages_unacknowledged_details"),
        ack_samples=_samples(traffic, "ack_details"),
    )


def parse_rows(bodies: list[dict[str, Any]]) -> list[Row]:
    return [row for row in map(parse_row, bodies) if not is_proof_tag(row.tag)]


def parse_row(body: dict[str, Any]) -> Row:
    channel = _table(body, "channel_details")
    port = _number(channel, "peer_port")
    host = channel.get("peer_host") if port else None
    return Row(
        tag=str(body.get("consumer_tag")),
        flagged=body.get("active") is True,
        prefetch=_number(body, "prefetch_count"),
        priority=_number(_table(body, "arguments"), "x-priority") or 0,
        auto_ack=body.get("ack_required") is False,
        peer_host=host,
        peer=join_address(host, port) if host else None,
        connection=channel.get("connection_name"),
    )


def _table(body: dict[str, Any], key: str) -> dict[str, Any]:
    value = body.get(key)
    return value if isinstance(value, dict) else {}


def _number(body: dict[str, Any], key: str) -> int | None:
    value = body.get(key)
    return value if isinstance(value, int) else None


def _samples(body: dict[str, Any], key: str) -> Samples:
    samples = _table(body, key).get("samples", [])
    return sorted((sample["timestamp"] / 1000, sample["sample"]) for sample in samples)
