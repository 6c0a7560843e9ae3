"""The record of one handled message: format version 1."""

import base64
from dataclasses import dataclass
from typing import Any

import msgspec

from sacctl.rabbit.messages import KEY, RUN, SEQ, TOTAL, Delivery

VERSION = 1


class Record(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    v: int
    queue: str
    consumer: str
    started: float
    finished: float | None
    """None only in a record that is sent to a stream handler."""
    outcome: str | None
    redelivered: bool
    routing_key: str
    headers: dict[str, Any]
    turn: str | None = None
    """Identifies the subscription. Each is active for at most one unbroken period."""
    group: str | None = None
    attempt: int | None = None
    reason: str | None = None
    exchange: str = ""
    properties: dict[str, Any] | None = None
    run: str | None = None
    seq: int | None = None
    total: int | None = None
    key: str | None = None
    body: str | None = None
    body_base64: str | None = None
    held: bool = False
    """Whether the message has waited in `QUEUE.held`."""
    rewritten: bool = False
    """Whether this is a second write, made because a log rotation may have lost the first."""


@dataclass(slots=True)
class Recorder:
    """Makes the records of one subscription."""

    queue: str
    group: str | None
    consumer: str
    turn: str | None

    def record(
        self, delivery: Delivery, started: float, finished: float | None, outcome: str | None
    ) -> Record:
        headers = delivery.headers
        record = Record(
            v=VERSION,
            queue=self.queue,
            consumer=self.consumer,
            started=started,
            finished=finished,
            outcome=outcome,
            redelivered=delivery.redelivered,
            routing_key=delivery.routing_key,
            headers=headers,
            turn=self.turn,
            group=self.group,
            exchange=delivery.exchange,
            properties=delivery.properties or None,
            held=delivery.is_held,
        )
        if delivery.is_test:
            record.run, record.seq = headers[RUN], headers[SEQ]
            total, key = headers.get(TOTAL), headers.get(KEY)
            record.total = total if type(total) is int else None
            record.key = key if type(key) is str else None
        try:
            record.body = delivery.body.decode()
        except UnicodeDecodeError:
            record.body_base64 = base64.b64encode(delivery.body).decode()
        return record
