"""A queue's settings at work: its limits, its expiry and its dead letters."""

import re
from collections import Counter
from copy import copy
from dataclasses import dataclass, replace
from itertools import count

from pika.spec import BasicProperties

from tests.simulation.rabbit.line import Line
from tests.simulation.rabbit.statistics import Reports


@dataclass(eq=False)
class Message:
    body: bytes
    properties: BasicProperties
    exchange: str = ""
    key: str = ""
    number: int = 0
    expires: float | None = None
    returns: int = 0
    counted: int = 0

    @property
    def headers(self):
        return self.properties.headers or {}

    def with_headers(self, headers, **changes):
        properties = copy(self.properties)
        properties.headers = headers or None
        return replace(self, properties=properties, **changes)


class Queue(Line):
    def __init__(self, node, name, arguments, durable=True, auto_delete=False, owner=None):
        self.type = arguments.get("x-queue-type", "classic")
        super().__init__(node, name, node.version, self.type == "quorum")
        self.node, self.arguments, self.owner = node, arguments, owner
        self.durable, self.auto_delete = durable, auto_delete
        self.is_sac = arguments.get("x-single-active-consumer") is True
        self.counters = Counter()
        self.slow_until = 0.0
        """Until then, a quorum queue's leader does not answer."""
        self.has_leader = True
        self._numbers, self._used_at = count(), node.now
        self.reports = Reports(self)
        self.use()

    @property
    def policy(self):
        matching = [
            each
            for each in self.node.policies.values()
            if re.search(each["pattern"], self.name)
            and (self.is_quorum or "delivery-limit" not in each["definition"])
        ]
        return max(matching, key=lambda each: each["priority"], default=None)

    def values_of(self, name):
        by_policy = self.policy["definition"].get(name) if self.policy else None
        return [each for each in (self.arguments.get(f"x-{name}"), by_policy) if each is not None]

    def setting(self, name):
        values = self.values_of(name)
        if name == "overflow" and self.is_quorum:
            values.reverse()
        return (values[0] if isinstance(values[0], str) else min(values)) if values else None

    @property
    def limit(self):
        limits = self.values_of("delivery-limit")
        if self.version >= (4,):
            limits = [each for each in limits if each >= 0] if limits else [20]
        return min(limits, default=None)

    @property
    def messages(self):
        """All that it has, in the order in which they would come if every consumer left."""
        unacked = [m for each in (*self.cancelled, *self.line) for m, _ in each.unacked.values()]
        back = [*self.returned, *unacked]
        return [*(back if self.is_quorum else sorted(back, key=lambda m: m.number)), *self.fresh]

    def counts(self):
        """What a passive declare answers."""
        self.use()
        if not self.has_leader:
            return 0, 0
        counts_one = self.is_quorum and self.is_sac
        return self.ready, min(1, len(self.line)) if counts_one else len(self.line)

    def use(self):
        self._used_at = self.node.now
        self.reports.wake()
        if (expiry := self.setting("expires")) is not None:
            self.node.later(expiry / 1000, self._expire_if_unused, self._used_at)

    def enqueue(self, message):
        """False if the queue refuses it."""
        if self.setting("overflow") == "reject-publish":
            # A quorum queue takes one more before it refuses.
            extra = [] if self.is_quorum else [message]
            if self._is_over_limit(*extra):
                return False
        ttls = [*self.values_of("message-ttl"), *filter(None, [message.properties.expiration])]
        ttl = min(map(int, ttls)) / 1000 if ttls else None
        expires = None if ttl is None else self.node.now + ttl
        self.publish(
            replace(message, number=next(self._numbers), expires=expires, returns=0, counted=0)
        )
        if ttl is not None:
            self.node.later(ttl + 0.001, self.deliver)
        return True

    def reject(self, consumer, tag):
        self.dead_letter(consumer.unacked.pop(tag)[0], "rejected")
        self.deliver()

    def close(self, consumer, last_ack=None):
        super().close(consumer, last_ack)
        self._on_leaving()

    def cancel(self, consumer):
        super().cancel(consumer)
        self._on_leaving()

    def deliver(self):
        self.reports.wake()
        while self.ready and (self._head.expires or self.node.now) < self.node.now:
            self.dead_letter((self.returned or self.fresh).popleft(), "expired")
        # A quorum queue delivers before it drops, but a classic one drops as it takes back.
        if self.is_quorum or not self.returned:
            super().deliver()
        while self.setting("overflow") != "reject-publish" and self._is_over_limit():
            self.dead_letter((self.returned or self.fresh).popleft(), "maxlen")
        super().deliver()

    def dead_letter(self, message, reason):
        if (exchange := self.setting("dead-letter-exchange")) is None:
            return
        entry = {"queue": self.name, "reason": reason, "count": 1, "exchange": message.exchange}
        entry["routing-keys"] = [message.key]
        earlier = message.headers.get("x-death", [])
        for same in (e for e in earlier if (e["queue"], e["reason"]) == (self.name, reason)):
            entry = same | {"count": same["count"] + 1}
        others = [e for e in earlier if (e["queue"], e["reason"]) != (self.name, reason)]
        where = {"queue": self.name, "reason": reason, "exchange": message.exchange}
        headers = {f"x-first-death-{name}": value for name, value in where.items()}
        headers |= message.headers | {"x-death": [entry, *others]}
        if self.version >= (3, 13):
            headers |= {f"x-last-death-{name}": value for name, value in where.items()}
        key = self.setting("dead-letter-routing-key") or message.key
        dead = message.with_headers(headers, exchange=exchange, key=key)
        dead.properties.expiration = None
        for queue in self.node.route(exchange, [key], headers):
            queue.enqueue(dead)

    @property
    def _head(self):
        return (self.returned or self.fresh)[0]

    def _is_over_limit(self, *extra):
        most, largest = self.setting("max-length"), self.setting("max-length-bytes")
        if most is not None and self.ready + len(extra) > most:
            return True
        ready = () if largest is None else (*self.returned, *self.fresh, *extra)
        return bool(ready) and sum(len(each.body) for each in ready) > largest

    def _as_delivery(self, message, tag):
        self.counters.update(["deliver", *["redeliver"] * (message.returns > 0)])
        return tag, message.with_headers(message.headers | self.headers_of_returns(message))

    def _on_ack(self, message):
        self.counters["ack"] += 1

    def _drop(self, message):
        self.dead_letter(message, "delivery_limit")

    def _on_leaving(self):
        self.use()
        if self.auto_delete and not self.line and self.node.queues.get(self.name) is self:
            self.node.delete_queue(self.name)

    def _expire_if_unused(self, since):
        if self._used_at == since and not self.line and self.node.queues.get(self.name) is self:
            self.node.delete_queue(self.name)
