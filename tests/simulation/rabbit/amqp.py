"""The broker's end of an AMQP 0-9-1 connection, which reads and writes real frames."""

from collections import deque
from itertools import count

from pika import frame, spec

from tests.simulation.rabbit.line import Consumer
from tests.simulation.rabbit.node import Binding, Exchange, Refusal
from tests.simulation.rabbit.queues import Message

CLUSTER = "simulated"
LEADER_TIMEOUT = 0.25
_CAPABILITIES = ("publisher_confirms", "basic.nack", "consumer_cancel_notify")


class Peer:
    """A connection, as the management API lists it."""

    def __init__(self, node, port):
        self.node, self.port, self.since = node, port, node.now
        self.name = f"127.0.0.1:{port} -> 127.0.0.1:5672"
        self.user, self.properties, self.channels = node.users["guest"], {}, {}
        node.connections.append(self)

    def close(self, reason=None):
        self.node.connections.remove(self)


class Connection(Peer):
    def __init__(self, node, port, write, hang_up, intercept):
        """`intercept` gets each request with a function that carries it out."""
        super().__init__(node, port)
        self.intercept, self._write, self._hang_up = intercept, write, hang_up
        self._unread, self.is_open = b"", True

    def receive(self, data):
        self._unread += data
        while self._unread and self.is_open:
            size, arrived = frame.decode_frame(self._unread)
            if arrived is None:
                return
            self._unread = self._unread[size:]
            if isinstance(arrived, frame.ProtocolHeader):
                self.send(0, spec.Connection.Start(server_properties=self._about()))
            elif isinstance(arrived, frame.Heartbeat):
                self._write(arrived.marshal())
            elif arrived.channel_number:
                number = arrived.channel_number
                if number not in self.channels:
                    self.channels[number] = Channel(self, number)
                self.channels[number].receive(arrived)
            else:
                self._on_own_method(arrived.method)

    def send(self, number, method, message=None):
        frames = [frame.Method(number, method)]
        if message:
            frames.append(frame.Header(number, len(message.body), message.properties))
            starts = range(0, len(message.body), 100_000)
            frames += [frame.Body(number, message.body[at : at + 100_000]) for at in starts]
        if self.is_open:
            self._write(b"".join(each.marshal() for each in frames))

    def close(self, reason=None):
        if not self.is_open:
            return
        if reason:
            self.send(0, spec.Connection.Close(320, f"CONNECTION_FORCED - {reason}", 0, 0))
        self.is_open = False
        super().close()
        for channel in list(self.channels.values()):
            channel.end()
        for name in [name for name, queue in self.node.queues.items() if queue.owner is self]:
            self.node.delete_queue(name)
        self._hang_up()

    def _about(self):
        version, capabilities = (
            ".".join(map(str, self.node.version)),
            dict.fromkeys(_CAPABILITIES, True),
        )
        about = {
            "product": self.node.product,
            "platform": self.node.platform,
            "version": version,
            "cluster_name": CLUSTER,
        }
        return about | {"capabilities": capabilities}

    def _on_own_method(self, method):
        match method:
            case spec.Connection.StartOk():
                self.user = self.node.users[method.response.split(b"\0")[1].decode()]
                self.properties = method.client_properties
                self.send(0, spec.Connection.Tune(2047, 131072, 60))
            case spec.Connection.Open():
                self.send(0, spec.Connection.OpenOk())
            case spec.Connection.Close():
                self.send(0, spec.Connection.CloseOk())
                self.close()


class Channel:
    def __init__(self, connection, number):
        self.connection, self.node, self.number = connection, connection.node, number
        self._waiting, self._arriving, self._is_busy = deque(), None, False
        self._subscriptions, self._prefetch, self._tags = [], 0, count(1)
        self._confirms = self._transaction = None
        self._is_closing = False

    def receive(self, arrived):
        if isinstance(arrived, frame.Method) and not isinstance(arrived.method, spec.Basic.Publish):
            self._waiting.append((arrived.method, None))
        elif isinstance(arrived, frame.Method):
            self._arriving = arrived.method
        else:
            method = self._arriving
            if isinstance(arrived, frame.Header):
                self._size = arrived.body_size
                self._message = Message(
                    b"", arrived.properties, method.exchange, method.routing_key
                )
            else:
                self._message.body += arrived.fragment
            if len(self._message.body) == self._size:
                self._waiting.append((method, self._message))
        self._work()

    def pause(self, seconds, then):
        """Do nothing else on this channel until `then` has run."""

        def resume():
            self._is_busy = False
            if self.connection.is_open:
                then()
                self._work()

        self._is_busy = True
        self.node.later(seconds, resume)

    def refuse(self, refusal):
        self.end()
        self._is_closing = True
        self._send(spec.Channel.Close(refusal.code, refusal.text, 0, 0))

    def end(self):
        subscriptions, self._subscriptions = self._subscriptions, []
        for queue, consumer in subscriptions:
            if self.node.queues.get(queue.name) is queue:
                queue.close(consumer)

    def _work(self):
        while self._waiting and not self._is_busy and self.connection.is_open:
            method, message = self._waiting.popleft()
            if isinstance(method, spec.Channel.Close | spec.Channel.CloseOk):
                self.end()
                self.connection.channels.pop(self.number, None)
                if isinstance(method, spec.Channel.Close):
                    self._send(spec.Channel.CloseOk())
            elif not self._is_closing:
                self.connection.intercept(self, method, lambda m=method, c=message: self._do(m, c))

    def _do(self, method, message):
        queue = self.node.queues.get(getattr(method, "queue", None))
        if queue and (left := queue.slow_until - self.node.now) > 0:
            if getattr(method, "passive", False) and left > LEADER_TIMEOUT:
                zeros = spec.Queue.DeclareOk(queue.name, 0, 0)
                return self.pause(LEADER_TIMEOUT, lambda: self._send(zeros))
            return self.pause(left + 1e-6, lambda: self._do(method, message))
        try:
            handler = getattr(self, "_" + method.NAME.lower().replace(".", "_"))
            reply = handler(method, *filter(None, [message]))
        except Refusal as refusal:
            return self.refuse(refusal)
        return self._send(reply) if reply and not getattr(method, "nowait", False) else None

    def _send(self, method, message=None):
        self.connection.send(self.number, method, message)

    def _require(self, right, kind, name):
        self.connection.user.require(right, kind, name)

    def _require_to_look(self, kind, name):
        user = self.connection.user
        if self.node.version >= (4, 3) and not (user.may("read", name) or user.may("write", name)):
            self._require("configure", kind, name)

    # One method for each request, named as AMQP names it.

    def _channel_open(self, method):
        return spec.Channel.OpenOk()

    def _queue_declare(self, method):
        if method.passive:
            self._require_to_look("queue", method.queue)
            queue = self.node.queue(method.queue, self.connection)
        else:
            self._require("configure", "queue", method.queue)
            flags = (
                method.durable,
                method.auto_delete,
                self.connection if method.exclusive else None,
            )
            queue = self.node.declare_queue(method.queue, method.arguments or {}, *flags)
        return spec.Queue.DeclareOk(queue.name, *queue.counts())

    def _queue_delete(self, method):
        self._require("configure", "queue", method.queue)
        self.node.delete_queue(method.queue, method.if_empty, method.if_unused)
        return spec.Queue.DeleteOk(0)

    def _exchange_declare(self, method):
        if method.passive:
            self._require_to_look("exchange", method.exchange)
            self.node.exchange(method.exchange)
        else:
            self._require("configure", "exchange", method.exchange)
            flags = method.durable, method.auto_delete, method.internal
            wanted = Exchange(method.type, method.arguments or {}, *flags)
            self.node.declare_exchange(method.exchange, wanted)
        return spec.Exchange.DeclareOk()

    def _exchange_delete(self, method):
        self._require("configure", "exchange", method.exchange)
        self.node.delete_exchange(method.exchange, method.if_unused)
        return spec.Exchange.DeleteOk()

    def _binding(self, method):
        to_exchange = hasattr(method, "destination")
        source = method.source if to_exchange else method.exchange
        destination = method.destination if to_exchange else method.queue
        self._require("write", "exchange" if to_exchange else "queue", destination)
        self._require("read", "exchange", source)
        return Binding(source, destination, to_exchange, method.routing_key, method.arguments or {})

    def _queue_bind(self, method):
        self.node.bind(self._binding(method), self.connection)
        return spec.Queue.BindOk()

    def _exchange_bind(self, method):
        self.node.bind(self._binding(method))
        return spec.Exchange.BindOk()

    def _queue_unbind(self, method):
        self.node.unbind(self._binding(method))
        return spec.Queue.UnbindOk()

    def _exchange_unbind(self, method):
        self.node.unbind(self._binding(method))
        return spec.Exchange.UnbindOk()

    def _basic_qos(self, method):
        self._prefetch = method.prefetch_count
        return spec.Basic.QosOk()

    def _basic_consume(self, method):
        self._require("read", "queue", method.queue)
        queue, arguments = self.node.queue(method.queue, self.connection), method.arguments or {}
        if "x-stream-offset" in arguments:
            where = f"queue '{queue.name}' in vhost '/' of queue type rabbit_{queue.type}_queue"
            raise Refusal(406, f"invalid arg 'x-stream-offset' for {where}")

        def deliver(delivery):
            tag, message = delivery
            where = message.exchange, message.key
            self._send(spec.Basic.Deliver(consumer.tag, tag, message.returns > 0, *where), message)
            if method.no_ack:
                queue.counters["ack"] += 1
                del consumer.unacked[tag]

        consumer = Consumer(
            method.consumer_tag,
            0 if method.no_ack else self._prefetch,
            deliver,
            lambda _: self._send(spec.Basic.Cancel(consumer.tag, nowait=True)),
            connection=self.connection,
            priority=arguments.get("x-priority", 0),
            delivery_tags=self._tags,
        )
        self._subscriptions.append((queue, consumer))
        if not method.nowait:
            self._send(spec.Basic.ConsumeOk(consumer.tag))
        queue.subscribe(consumer)

    def _basic_cancel(self, method):
        for queue, consumer in self._subscriptions:
            if consumer.tag == method.consumer_tag and consumer in queue.line:
                queue.cancel(consumer)
        return spec.Basic.CancelOk(method.consumer_tag)

    def _basic_ack(self, method):
        self._settle(method, lambda queue, *what: queue.ack(*what))

    def _basic_nack(self, method):
        if method.requeue:
            self._settle(method, lambda queue, *what: queue.nack(*what))
        else:
            self._settle(method, lambda queue, consumer, tag, _: queue.reject(consumer, tag))

    def _settle(self, method, settle):
        if self._transaction is not None:
            return self._transaction.append((method, settle))
        tag = method.delivery_tag
        if tag and not any(tag in consumer.unacked for _, consumer in self._subscriptions):
            raise Refusal(406, f"unknown delivery tag {tag}")
        for queue, consumer in self._subscriptions:
            settle(queue, consumer, tag or 2**62, method.multiple)
        return None

    def _tx_select(self, method):
        self._transaction = []
        return spec.Tx.SelectOk()

    def _tx_rollback(self, method):
        self._transaction = []
        return spec.Tx.RollbackOk()

    def _tx_commit(self, method):
        pending, self._transaction = self._transaction, None
        for each in pending:
            self._settle(*each)
        self._transaction = []
        return spec.Tx.CommitOk()

    def _confirm_select(self, method):
        self._confirms = count(1)
        return spec.Confirm.SelectOk()

    def _basic_publish(self, method, message):
        self._require("write", "exchange", method.exchange)
        if method.exchange and self.node.exchange(method.exchange).internal:
            raise Refusal(403, f"cannot publish to internal exchange '{method.exchange}'")
        is_routed, is_taken = self.node.publish(message)
        if method.mandatory and not is_routed:
            self._send(spec.Basic.Return(312, "NO_ROUTE", method.exchange, message.key), message)
        if self._confirms:
            self._send((spec.Basic.Ack if is_taken else spec.Basic.Nack)(next(self._confirms)))
