"""Parsing the management API's JSON. Any field may be absent, empty or "undefined"."""

import re
from functools import lru_cache
from typing import Any

from sacctl.rabbit.endpoints import join_address
from sacctl.rabbit.protocol import is_proof_tag
from sacctl.rabbit.queues import Queue
from sacctl.rabbit.statistics import (
    Channelless,
    ChannelLoad,
    Connection,
    Position,
    Row,
    Series,
    Statistics,
    Trends,
)

LIST_COLUMNS = ",".join(
    [
        *("name", "vhost", "type", "arguments", "effective_policy_definition", "durable"),
        *("auto_delete", "state", "members", "online", "leader", "node", "consumers"),
        *("policy", "operator_policy", "messages", "head_message_timestamp"),
        *("single_active_consumer_tag", "single_active_consumer_ctag"),
        *("messages_ready", "messages_unacknowledged", "messages_ready_details.rate"),
        *(f"message_stats.{kind}_details.rate" for kind in ("publish", "ack")),
    ]
)
Positions = dict[tuple[str, str, str], Position]
"""Keyed by stream, connection name and consumer tag."""
_STREAM_TAG = "stream.subid-"
_FINISHED = "ack", "deliver_no_ack", "get_no_ack"
TRAFFIC_COLUMNS = ",".join(
    [
        *("name", "vhost", "messages", "messages_ready", "messages_unacknowledged", "reductions"),
        *(f"message_stats.{kind}" for kind in ("publish", *_FINISHED)),
    ]
)


def parse_statistics(body: dict[str, Any]) -> Statistics:
    """This leaves the queue's policy unknown. `with_policies` fills it in."""
    queue = Queue(
        name=body["name"],
        vhost=body["vhost"],
        type=body.get("type"),
        arguments=_table(body, "arguments"),
        durable=body.get("durable", True),
        auto_delete=body.get("auto_delete", False),
        policy_is_known=False,
    )
    rows = body.get("consumer_details")
    state = body.get("state")
    traffic = _table(body, "message_stats")
    members, online = body.get("members") or [], body.get("online")
    down = [node for node in members if node not in online] if isinstance(online, list) else []
    is_stopped = state in ("down", "stopped", "crashed")
    if is_stopped and not members:
        down = [str(body.get("node"))]
    total, ready = _number(body, "messages"), _number(body, "messages_ready")
    unacked = _number(body, "messages_unacknowledged")
    publishes, acks = _series(traffic, "publish"), _series(traffic, "ack")
    revisions = _series(body, "reductions")
    # With a history, the API rounds time up for the counts and down for `reductions`, so the two
    # can come from different reports.
    is_in_step = "messages_ready" in body and not revisions.samples
    return Statistics(
        queue=queue,
        rows=None if rows is None else parse_rows(rows),
        active_tag=body.get("single_active_consumer_tag")
        or body.get("single_active_consumer_ctag"),
        consumers=_number(body, "consumers"),
        ready=ready,
        unacked=unacked,
        size=_number(body, "message_bytes"),
        head_timestamp=_number(body, "head_message_timestamp"),
        withheld=None if total is None else max(0, total - (ready or 0) - (unacked or 0)),
        revision=_number(body, "reductions") if is_in_step else None,
        is_idle="idle_since" in body,
        returned=_number(body, "messages_ready_returned"),
        published=_number(traffic, "publish"),
        finished=sum(_number(traffic, kind) or 0 for kind in _FINISHED) if traffic else None,
        publish_rate=publishes.rate if publishes.samples else _rate(traffic, "publish"),
        ack_rate=acks.rate if acks.samples else _rate(traffic, "ack"),
        growth_rate=_rate(body, "messages_ready"),
        trends=Trends(
            lengths=_series(body, "messages"),
            ready=_series(body, "messages_ready"),
            unacked=_series(body, "messages_unacknowledged"),
            publishes=publishes,
            acks=acks,
            deliveries=_series(traffic, "deliver"),
            redeliveries=_series(traffic, "redeliver"),
            revisions=revisions,
        ),
        has_majority=state != "minority" and not (members and 2 * len(down) >= len(members)),
        leader_is_down=is_stopped or body.get("leader") in down,
        down_nodes=tuple(down),
        policy_names=(body.get("policy") or None, body.get("operator_policy") or None)
        if "effective_policy_definition" in body
        else None,
    )


def parse_rows(bodies: list[dict[str, Any]]) -> list[Row]:
    return [row for row in map(_parse_row, bodies) if not is_proof_tag(row.tag)]


def _parse_row(body: dict[str, Any]) -> Row:
    channel, arguments = _table(body, "channel_details"), _table(body, "arguments")
    tag, prefetch = str(body.get("consumer_tag")), _number(body, "prefetch_count")
    port = _number(channel, "peer_port")
    host = channel.get("peer_host") if port else None
    kind = None if channel or prefetch else _channelless(tag)
    is_in_group = arguments.get("single-active-consumer") == "true"
    # These protocols give credit and have no prefetch, so their 0 does not mean "unlimited".
    has_credit = kind is not None or tag.startswith(_STREAM_TAG)
    return Row(
        tag=tag,
        flagged=body.get("active") is True,
        prefetch=None if has_credit else prefetch,
        priority=_number(arguments, "x-priority") or 0,
        auto_ack=body.get("ack_required") is False and not tag.startswith(_STREAM_TAG),
        peer_host=host,
        peer=join_address(host, port) if host else None,
        connection=channel.get("connection_name"),
        channel=channel.get("name") or None,
        kind=kind,
        consumer_group=str(arguments.get("name")) if is_in_group else None,
        is_of_super_stream="super-stream" in arguments,
    )


def parse_connection(body: dict[str, Any]) -> Connection:
    name, since = body.get("user_provided_name"), _number(body, "connected_at")
    return Connection(
        name if isinstance(name, str) else None, since and since / 1000, body.get("user")
    )


def parse_channel(body: dict[str, Any]) -> ChannelLoad | None:
    consumers, unacked = _number(body, "consumer_count"), _number(body, "messages_unacknowledged")
    deliveries = _series(_table(body, "message_stats"), "deliver")
    is_quiet = len(deliveries.samples) > 2 and bool(deliveries.last) and not deliveries.changes
    return (
        None if consumers is None or unacked is None else ChannelLoad(consumers, unacked, is_quiet)
    )


def parse_closings(overview: dict[str, Any]) -> Series:
    return _series(_table(overview, "churn_rates"), "connection_closed")


def parse_positions(bodies: list[dict[str, Any]]) -> Positions:
    positions = {}
    for body in bodies:
        stream = _table(body, "queue").get("name")
        connection = _table(body, "connection_details").get("name")
        offset, lag = _number(body, "offset"), _number(body, "offset_lag")
        if offset is not None and lag is not None:
            tag = f"{_STREAM_TAG}{body.get('subscription_id')}"
            positions[str(stream), str(connection), tag] = Position(offset, max(0, lag))
    return positions


def _channelless(tag: str) -> Channelless | None:
    """Tell the kind from the tag that RabbitMQ made. For AMQP 1.0, that is the link's handle."""
    if re.fullmatch("[0-9]+", tag):
        return "amqp-1.0"
    return "local-shovel" if re.fullmatch("local_.+_receiver", tag) else None


def _table(body: dict[str, Any], key: str) -> dict[str, Any]:
    value = body.get(key)
    return value if isinstance(value, dict) else {}


def _number(body: dict[str, Any], key: str) -> int | None:
    value = body.get(key)
    return value if isinstance(value, int) else None


def _rate(body: dict[str, Any], key: str) -> float | None:
    rate = _table(body, f"{key}_details").get("rate")
    return rate if isinstance(rate, int | float) else None


def _series(body: dict[str, Any], key: str) -> Series:
    samples = _table(body, f"{key}_details").get("samples", [])
    return Series(sorted(_sample(sample["timestamp"], sample["sample"]) for sample in samples))


@lru_cache(maxsize=4096)
def _sample(milliseconds: int, value: int) -> tuple[float, int]:
    """Idle queues have mostly the same samples, and sharing them saves memory."""
    return milliseconds / 1000, value
