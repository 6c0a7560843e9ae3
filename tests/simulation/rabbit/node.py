"""One vhost: its exchanges, queues, bindings and policies, and who may do what to them."""

import re
from dataclasses import dataclass, field
from hashlib import sha256

from tests.simulation.rabbit.queues import Queue
from tests.simulation.rabbit.statistics import TICK

_COMPARED = (
    *("x-queue-type", "x-single-active-consumer", "x-delivery-limit", "x-message-ttl"),
    *("x-expires", "x-max-length", "x-max-length-bytes", "x-overflow", "x-max-priority"),
    *("x-dead-letter-exchange", "x-dead-letter-routing-key"),
)
_WORDS = {
    403: "ACCESS_REFUSED",
    404: "NOT_FOUND",
    405: "RESOURCE_LOCKED",
    406: "PRECONDITION_FAILED",
}


class Refusal(Exception):
    """It closes the channel."""

    def __init__(self, code, text):
        self.code, self.text = code, f"{_WORDS[code]} - {text}"


@dataclass
class User:
    name: str = "guest"
    tags: tuple = ("administrator",)
    configure: str = ".*"
    write: str = ".*"
    read: str = ".*"

    def may(self, right, name):
        return bool(re.search(getattr(self, right), name or "amq.default"))

    def require(self, right, kind, name):
        if not self.may(right, name):
            what = f"{kind} '{name or 'amq.default'}' in vhost '/'"
            raise Refusal(403, f"{right} access to {what} refused for user '{self.name}'")


@dataclass
class Exchange:
    type: str
    arguments: dict = field(default_factory=dict)
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False


@dataclass
class Binding:
    source: str
    destination: str
    to_exchange: bool
    key: str = ""
    arguments: dict = field(default_factory=dict)

    @property
    def handle(self):
        digest = sha256(repr(sorted(self.arguments.items())).encode()).hexdigest()[:6]
        return f"{self.key}~{digest}" if self.arguments else self.key or "~"


class Node:
    def __init__(self, loop, chance, version, statistics_interval=TICK):
        self.version, self.statistics_interval = version, statistics_interval
        self.product, self.platform = "RabbitMQ", "Erlang/OTP"
        self.exchanges = {f"amq.{kind}": Exchange(kind) for kind in ("direct", "fanout", "topic")}
        self.queues, self.bindings, self.policies, self.connections = {}, [], {}, []
        self.users = {"guest": User()}
        self._loop, self._chance = loop, chance
        for figures in "counts", "details", "rows":
            self.every(TICK, lambda figures=figures: self._collect(figures))
        self.every(statistics_interval, lambda: self._collect("counters"))

    # Time

    @property
    def now(self):
        return self._loop.time()

    def later(self, delay, action, *args):
        self._loop.call_later(delay, action, *args, context=self._loop.outside)

    def every(self, interval, action, while_=lambda: True):
        def tick():
            if while_():
                action()
                self.later(interval, tick)

        self.later(self._chance.uniform(0, interval), tick)

    def _collect(self, figures):
        for queue in self.queues.values():
            getattr(queue.reports, f"collect_{figures}")()

    # Queues

    def queue(self, name, connection=None):
        if (queue := self.queues.get(name)) is None:
            raise Refusal(404, f"no queue '{name}' in vhost '/'")
        if queue.owner not in (None, connection):
            raise Refusal(405, f"cannot obtain exclusive access to locked queue '{name}'")
        return queue

    def declare_queue(self, name, arguments, durable=True, auto_delete=False, owner=None):
        if name in self.queues:
            queue, typed = self.queue(name, owner), {"x-queue-type": "classic"}
            flags = {"durable": durable, "auto_delete": auto_delete}
            has = typed | queue.arguments | {flag: getattr(queue, flag) for flag in flags}
            _require_same(f"queue '{name}'", (*flags, *_COMPARED), typed | arguments | flags, has)
            queue.use()
            return queue
        is_classic = arguments.get("x-queue-type") != "quorum"
        invalid = ["x-message-ttl"] * (arguments.get("x-message-ttl", 0) < 0)
        invalid += ["x-delivery-limit"] * (is_classic and "x-delivery-limit" in arguments)
        if invalid:
            raise Refusal(406, f"invalid arg '{invalid[0]}' for queue '{name}' in vhost '/'")
        self.queues[name] = Queue(self, name, arguments, durable, auto_delete, owner)
        return self.queues[name]

    def delete_queue(self, name, if_empty=False, if_unused=False):
        if (queue := self.queues.get(name)) is None:
            return
        if if_empty and queue.ready:
            raise Refusal(406, f"queue '{name}' in vhost '/' not empty")
        if if_unused and queue.line:
            raise Refusal(406, f"queue '{name}' in vhost '/' in use")
        del self.queues[name]
        consumers, queue.line, queue.active = queue.line, [], None
        for consumer in consumers:
            consumer.on_lost(None)
        self._unbind(lambda each: (each.destination, each.to_exchange) == (name, False))

    # Exchanges and bindings

    def exchange(self, name):
        if name not in self.exchanges:
            raise Refusal(404, f"no exchange '{name}' in vhost '/'")
        return self.exchanges[name]

    def declare_exchange(self, name, wanted):
        found = self.exchanges.setdefault(name, wanted)
        keys = "type", "durable", "auto_delete", "internal", "alternate-exchange"
        asked, has = (vars(each) | each.arguments for each in (wanted, found))
        _require_same(f"exchange '{name}'", keys, asked, has)

    def delete_exchange(self, name, if_unused=False):
        if if_unused and any(each.source == name for each in self.bindings):
            raise Refusal(406, f"exchange '{name}' in vhost '/' in use")
        if self.exchanges.pop(name, None):
            self._unbind(lambda b: b.source == name or (b.to_exchange and b.destination == name))

    def bind(self, binding, connection=None):
        self.exchange(binding.source)
        if binding.to_exchange:
            self.exchange(binding.destination)
        else:
            self.queue(binding.destination, connection)
        if binding not in self.bindings:
            self.bindings.append(binding)

    def unbind(self, binding):
        self._unbind(lambda each: each == binding)

    def _unbind(self, is_meant):
        sources = {each.source for each in self.bindings if is_meant(each)}
        self.bindings = [each for each in self.bindings if not is_meant(each)]
        for name in sorted(sources - {each.source for each in self.bindings}):
            if name in self.exchanges and self.exchanges[name].auto_delete:
                self.delete_exchange(name)

    # Messages

    def publish(self, message):
        """Whether the message reached a queue, and whether all that it reached took it."""
        headers = dict(message.headers)
        keys = [message.key, *headers.get("CC", []), *headers.pop("BCC", [])]
        queues, kept = self.route(message.exchange, keys, headers), message.with_headers(headers)
        for queue in queues:
            queue.counters["publish"] += 1
        taken = [queue.enqueue(kept) for queue in queues]
        return bool(queues), all(taken)

    def route(self, exchange, keys, headers):
        names, reached = keys if exchange == "" else [], [exchange]
        for source in reached:
            if (found := self.exchanges.get(source)) is None:
                continue
            own = [each for each in self.bindings if each.source == source]
            chosen = _choose(found.type, own, keys, headers)
            names += [each.destination for each in chosen if not each.to_exchange]
            onward = [each.destination for each in chosen if each.to_exchange]
            if not chosen and "alternate-exchange" in found.arguments:
                onward.append(found.arguments["alternate-exchange"])
            reached += [name for name in dict.fromkeys(onward) if name not in reached]
        return [self.queues[name] for name in dict.fromkeys(names) if name in self.queues]

    def dangling_bindings(self):
        """The bindings that a definitions export has, though it leaves out one of their ends."""

        def is_left_out(name, is_exchange):
            return self.exchanges[name].internal if is_exchange else self.queues[name].owner

        return [
            each
            for each in self.bindings
            if is_left_out(each.source, True) or is_left_out(each.destination, each.to_exchange)
        ]


def _choose(kind, bindings, keys, headers):
    if kind == "x-modulus-hash":
        bindings = sorted(bindings, key=lambda each: each.destination)
        return bindings and [bindings[sha256(repr(keys).encode()).digest()[0] % len(bindings)]]
    if kind == "headers":
        return [
            each
            for each in bindings
            if all(headers.get(k) == v for k, v in each.arguments.items() if k[:2] != "x-")
        ]
    if kind == "topic":
        return [b for b in bindings if any(_matches(b.key.split("."), k.split(".")) for k in keys)]
    return [each for each in bindings if kind == "fanout" or each.key in keys]


def _matches(pattern, words):
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(_matches(pattern[1:], words[skip:]) for skip in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and _matches(pattern[1:], words[1:])


def _require_same(what, keys, asked, has):
    def spelt(value):
        if value is None:
            return "none"
        kind = {bool: "bool", int: "signedint", str: "longstr"}[type(value)]
        return f"the value '{str(value).lower() if kind == 'bool' else value}' of type '{kind}'"

    for key in keys:
        if asked.get(key) != has.get(key):
            values = f"received {spelt(asked.get(key))} but current is {spelt(has.get(key))}"
            raise Refusal(406, f"inequivalent arg '{key}' for {what} in vhost '/': {values}")
