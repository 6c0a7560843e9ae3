"""An AMQP connection and its channels, with awaitable requests that never hang."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import pika
import pika.channel
from pika import exceptions, spec
from pika.credentials import ExternalCredentials, PlainCredentials

from sacctl.base.errors import (
    Cancelled,
    Missing,
    Refused,
    SacctlError,
    Silent,
    SilentLeader,
    Unknown,
    Unreachable,
)
from sacctl.broker.failures import channel_failure, connect_failure, link_failure, other_product
from sacctl.broker.tls import tls_context
from sacctl.broker.wire import Receiver, Wire, ack_frame, method_frames
from sacctl.host.clock import monotonic
from sacctl.host.loop import within
from sacctl.rabbit.behaviour import NEWEST, crashes_on_missing
from sacctl.rabbit.endpoints import Broker, Login, Node, join_address
from sacctl.rabbit.queues import Version, parse_version
from sacctl.rabbit.statistics import Counts

HEARTBEAT = 10
_CONNECT_TIMEOUT = 4.0
_ALL_NODES_TIMEOUT = 8.0
_REQUEST_TIMEOUT = 15.0
_CLOSE_TIMEOUT = 2.0
_HANDSHAKE_STEPS = 3
_TOKEN_CHECK_INTERVAL = 1.0
LEADER_TIMEOUT = 0.24
"""The broker waits 250 ms for a quorum queue's leader, and then answers with counts of zero."""

# pika logs the errors that it also raises, and we word those ourselves.
logging.getLogger("pika").disabled = True
logging.getLogger("pika").propagate = False

_TX: Any = spec.Tx
_TX_SELECT, _TX_ROLLBACK, _TX_COMMIT = _TX.Select(), _TX.Rollback(), _TX.Commit()
_ALL_DELIVERED = 0
"""In an ack with `multiple` set, this tag means every delivery so far."""

Table = dict[str, Any] | None


async def connect(broker: Broker, name: str, heartbeat: int = HEARTBEAT, first: int = 0) -> "Link":
    """Connect to the first node that answers, starting with node number `first`."""
    nodes = broker.nodes
    timeout = max(1.5, min(_CONNECT_TIMEOUT, _ALL_NODES_TIMEOUT / len(nodes)))
    failures = []
    for step in range(len(nodes)):
        link = Link(broker, (first + step) % len(nodes), name, heartbeat)
        try:
            await link.open(timeout)
            return link
        except Unreachable as failure:
            failures.append(failure)
    raise Unreachable("; ".join(failure.cause for failure in failures), *failures[0].advice)


class Link:
    def __init__(self, broker: Broker, index: int, name: str, heartbeat: int) -> None:
        self.index = index
        self.node: Node = broker.nodes[index]
        self.vhost = broker.vhost
        self.failure: SacctlError | None = None
        self.blocked: str | None = None
        """The broker's reason, while an alarm stops it from reading what we send."""
        self.ended = asyncio.Event()
        self.request_timeout: float | None = _REQUEST_TIMEOUT
        """A worker sets this to None, since its lease already detects a silent connection."""
        self.round_trip = _CONNECT_TIMEOUT
        """The shortest round trip measured so far, in seconds."""
        self.mark = secrets.token_hex(8)
        """A client property by which we can find this connection in the management API."""
        self.broker = broker
        self.channels: set[Channel] = set()
        self._handshake: asyncio.Future[BaseException | None] = _future()
        login = self.node.login
        self._secret = login.password() if login else ""
        parameters = pika.ConnectionParameters(
            virtual_host=broker.vhost,
            credentials=PlainCredentials(login.username, self._secret)
            if login
            else ExternalCredentials(),
            heartbeat=heartbeat,
            client_properties={"connection_name": name, "product": "sacctl", "mark": self.mark},
        )
        self.wire = Wire(parameters, lambda _: _resolve(self._handshake, None), self._on_end)

    @property
    def user(self) -> str | None:
        return self.node.login.username if self.node.login else None

    async def open(self, timeout: float) -> None:
        node, loop = self.node, asyncio.get_running_loop()
        context = tls_context(self.broker) if node.tls else None
        error: BaseException | None = asyncio.CancelledError()
        name = self.broker.tls_server_name if context else None
        try:
            async with asyncio.timeout(timeout):
                await loop.create_connection(
                    lambda: self.wire, node.host, node.port, ssl=context, server_hostname=name
                )
            error = await self._shake_hands(timeout)
        except OSError as failure:
            error = failure
        finally:
            if error and hasattr(self.wire, "transport"):
                self.wire.transport.abort()
        if error:
            raise connect_failure(node, self.vhost, error)
        connection = self.wire.connection
        connection.add_on_connection_blocked_callback(self._on_block)
        connection.add_on_connection_unblocked_callback(self._on_block)
        about = connection.server_properties or {}
        self.is_rabbitmq = not other_product(about)
        self.version: Version = (
            parse_version(str(about.get("version"))) if self.is_rabbitmq else NEWEST
        )
        self.cluster = str(about.get("cluster_name"))
        self.address = join_address(*self.wire.transport.get_extra_info("sockname")[:2])
        if node.login and node.login.is_token:
            self._renew_token(node.login)

    async def _shake_hands(self, timeout: float) -> BaseException | None:
        """Wait for the handshake for as long as the broker keeps talking, however slow the link."""
        began, connection = monotonic(), self.wire.connection
        for _ in range(_HANDSHAKE_STEPS):
            heard = connection.bytes_received
            await asyncio.wait([self._handshake], timeout=timeout)
            if self._handshake.done():
                self.round_trip = (monotonic() - began) / _HANDSHAKE_STEPS
                return self._handshake.result()
            if connection.bytes_received == heard:
                break
        return TimeoutError()

    def _renew_token(self, login: Login) -> None:
        """Pass each new token to the broker, or the connection loses its rights on expiry."""
        if self.failure or not self.wire.connection.is_open:
            return
        if (token := login.password()) != self._secret:
            self._secret = token
            self.wire.connection.update_secret(token, "a new token")
        asyncio.get_running_loop().call_later(_TOKEN_CHECK_INTERVAL, self._renew_token, login)

    async def channel(self) -> "Channel":
        if self.failure or not self.wire.connection.is_open:
            await self.ended.wait()
            raise self.failure or AssertionError("an ended link has a failure")
        channel = Channel(self)
        self.channels.add(channel)
        began = monotonic()
        try:
            await channel.open()
            self.round_trip = min(self.round_trip, monotonic() - began)
        except exceptions.NoFreeChannels:
            self.channels.discard(channel)
            raise Refused(
                "the broker allows too few channels on a connection",
                "Raise channel_max in the broker's configuration above the number of partitions.",
            ) from None
        return channel

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator["Channel"]:
        """A channel for requests that may fail, since every failure closes its channel."""
        channel = await self.channel()
        try:
            yield channel
        finally:
            await channel.close()

    @asynccontextmanager
    async def asking_about(self, name: str) -> AsyncIterator["Channel"]:
        """A channel for a passive declare of something that may not exist."""
        if not crashes_on_missing(self.version, name):
            async with self.borrowed() as channel:
                yield channel
            return
        spare = await connect(self.broker, "sacctl lookup", first=self.index)
        try:
            yield await spare.channel()
        except Unreachable as failure:
            if "INTERNAL_ERROR" not in failure.cause:
                raise
            raise Missing(f"no queue or exchange '{name}' in the vhost '{self.vhost}'") from None
        finally:
            await spare.close()

    async def close(self) -> None:
        if not self.failure and not self.blocked and self.wire.connection.is_open:
            self.wire.connection.close()
            await within(_CLOSE_TIMEOUT + 4 * self.round_trip, self.ended.wait())
        self.abort(Unreachable(f"the connection to {self.node} is closed"))

    def abort(self, failure: SacctlError) -> None:
        """Drop the connection at once. All its channels have failed by the time this returns."""
        if self.failure:
            return
        self.failure = failure
        for channel in list(self.channels):
            channel.fail(failure)
        self.wire.transport.abort()
        self.ended.set()

    def _on_end(self, _: object, error: BaseException) -> None:
        _resolve(self._handshake, error)
        self.abort(link_failure(self.node, error))

    def _on_block(self, _: object, frame: Any) -> None:
        self.blocked = getattr(frame.method, "reason", None)


class Channel:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.failure: SacctlError | None = None
        self.on_lost: Callable[[SacctlError], None] | None = None
        """Called when the channel ends, or when the broker cancels its consumer."""
        self.is_cancelled = False
        self._requests: set[asyncio.Future[Any]] = set()
        self._pika: pika.channel.Channel
        self._is_pipelined = self._is_transactional = self._is_timeout_paused = False

    async def open(self) -> None:
        def start(callback: Callable[[Any], None]) -> None:
            self._pika = self.link.wire.connection.channel(on_open_callback=callback)
            self._pika.add_on_close_callback(self._on_close)
            self._number = self._pika.channel_number

        await self._request(start)

    @asynccontextmanager
    async def pipelined(self) -> AsyncIterator[None]:
        """Declares and binds in this block do not wait, so together they take one round trip.

        A subscription may come last. The first failure is raised at the end.
        """
        self._is_pipelined = True
        try:
            yield
        finally:
            is_unanswered, self._is_pipelined = self._is_pipelined, False
        if is_unanswered:
            await self.set_prefetch(0)

    async def counts(self, queue: str) -> Counts | Unknown:
        """A passive declare. Its answer also proves that the queue has all we sent before it."""
        began = monotonic()
        reply = (await self._call("queue_declare", queue, passive=True)).method
        came_late = monotonic() - began > LEADER_TIMEOUT + 0.8 * self.link.round_trip
        counts = Counts(reply.message_count, reply.consumer_count)
        return silent_leader(queue) if came_late and counts.is_blank else counts

    async def declare_queue(self, queue: str, arguments: dict[str, Any], **flags: bool) -> None:
        await self._call("queue_declare", queue, arguments=arguments, **flags)

    async def delete_queue(self, queue: str, **flags: bool) -> None:
        await self._call("queue_delete", queue, **flags)

    async def declare_exchange(
        self, exchange: str, kind: str, arguments: Table = None, **flags: bool
    ) -> None:
        await self._call("exchange_declare", exchange, kind, arguments=arguments, **flags)

    async def delete_exchange(self, exchange: str, **flags: bool) -> None:
        await self._call("exchange_delete", exchange, **flags)

    async def bind(self, queue: str, exchange: str, key: str, arguments: Table = None) -> None:
        await self._call("queue_bind", queue, exchange, key, arguments)

    async def unbind(self, queue: str, exchange: str, key: str, arguments: Table = None) -> None:
        await self._call("queue_unbind", queue, exchange, key, arguments)

    async def bind_exchange(
        self, destination: str, source: str, key: str, arguments: Table = None
    ) -> None:
        await self._call("exchange_bind", destination, source, key, arguments)

    async def unbind_exchange(
        self, destination: str, source: str, key: str, arguments: Table = None
    ) -> None:
        await self._call("exchange_unbind", destination, source, key, arguments)

    async def set_prefetch(self, count: int) -> None:
        await self._call("basic_qos", prefetch_count=count)

    async def consume(
        self, queue: str, receiver: Receiver, prefetch: int | None = None, **options: Any
    ) -> None:
        """Use one consumer per channel, so that closing the channel leaves only that queue."""
        self._is_pipelined = False
        if prefetch is not None:
            self._send_methods(spec.Basic.Qos(prefetch_count=prefetch))
        self.receive(receiver)
        self._pika.add_on_cancel_callback(lambda _: self.take_as_cancelled())
        await self._call("basic_consume", queue, lambda *_: None, **options)

    async def commit_subscription(self, queue: str, tag: str, prefetch: int) -> None:
        """Subscribe in one round trip, and return once the queue has recorded it.

        A quorum queue's channel answers a subscription at once, but the next request only after a
        majority has committed it.
        """
        consume = spec.Basic.Consume(0, queue, tag, nowait=True)
        self._send_methods(spec.Basic.Qos(prefetch_count=prefetch), consume)
        await self.counts(queue)

    def receive(self, receiver: Receiver) -> None:
        self.link.wire.receivers[self._number] = receiver

    def cancel(self, consumer_tag: str) -> None:
        """After a cancel on a SAC queue, the standby overtakes whatever we still have unacked."""
        self._send_methods(spec.Basic.Cancel(consumer_tag, nowait=True))

    def cancel_and_ack(self, consumer_tag: str, tag: int) -> None:
        """The ack must cover all that is unacked, or the standby would overtake the rest."""
        cancel = spec.Basic.Cancel(consumer_tag, nowait=True)
        self._settle(method_frames(self._number, cancel, spec.Basic.Ack(tag, True)))

    async def confirm(
        self, on_answer: Callable[[int, bool, bool], None], on_return: Receiver
    ) -> None:
        """Turn confirms on. `on_answer` gets the number, `multiple`, and whether it is an ack."""

        def answered(frame: Any) -> None:
            method = frame.method
            on_answer(method.delivery_tag, method.multiple, isinstance(method, spec.Basic.Ack))

        self.receive(on_return)
        await self._call("confirm_delivery", answered)

    def frames(self, exchange: str, key: str, props: bytes, body: bytes, mandatory: bool) -> bytes:
        return self.link.wire.publish_frames(self._number, exchange, key, mandatory, props, body)

    def send(self, frames: bytes) -> None:
        if self._usable:
            self.link.wire.send(frames)

    def ack(self, tag: int) -> None:
        self.ack_many([(tag, False)])

    def ack_many(self, acks: Iterable[tuple[int, bool]]) -> None:
        """Each ack is a delivery tag and its `multiple` flag."""
        self._settle(b"".join([ack_frame(self._number, *each) for each in acks]))

    def give_back(self, last_tag: int) -> None:
        """Requeue that message and all earlier unacked ones, with a single nack."""
        self._settle(method_frames(self._number, spec.Basic.Nack(last_tag, True, requeue=True)))

    def pause_timeout(self) -> None:
        """Exempt all deliveries so far from the consumer timeout. For RabbitMQ before 4.3.

        In those versions the channel enforces the timeout, and skips messages that are acked in an
        open transaction. We never commit that ack, so it removes nothing from the queue: it is
        rolled back before each real ack, or discarded when the channel closes.
        """
        if not self._is_transactional:
            self._send_methods(_TX_SELECT)
        self._is_transactional = self._is_timeout_paused = True
        self.send(ack_frame(self._number, _ALL_DELIVERED, True))

    def resume_timeout(self) -> None:
        self._is_timeout_paused = False
        self._send_methods(_TX_ROLLBACK)

    def _settle(self, frames: bytes) -> None:
        """Every real ack and nack must go through here, because of `pause_timeout`."""
        if self._is_transactional:
            number = self._number
            rollback, commit = (method_frames(number, m) for m in (_TX_ROLLBACK, _TX_COMMIT))
            pause = ack_frame(number, _ALL_DELIVERED, True) if self._is_timeout_paused else b""
            frames = rollback + frames + commit + pause
        self.send(frames)

    def take_as_cancelled(self) -> None:
        self.is_cancelled = True
        self.link.wire.receivers.pop(self._number, None)
        if self.on_lost:
            self.on_lost(Cancelled("the broker cancelled the subscription"))

    async def close(self) -> None:
        """Close without a cancel, so that unacked messages return before a standby takes over."""
        self.on_lost = None
        if self._usable:
            self.link.wire.receivers.pop(self._number, None)
            with suppress(SacctlError):
                await self._request(lambda _: self._pika.close())

    def fail(self, failure: SacctlError) -> None:
        if self.failure:
            return
        self.failure = failure
        self.link.channels.discard(self)
        self.link.wire.receivers.pop(self._number, None)
        for request in self._requests:
            _resolve(request, failure)
        if self.on_lost:
            self.on_lost(failure)

    @property
    def _usable(self) -> bool:
        return not self.failure and self._pika.is_open

    def _send_methods(self, *methods: Any) -> None:
        self.send(method_frames(self._number, *methods))

    async def _call(self, method: str, *args: Any, **options: Any) -> Any:
        if not self._usable:
            raise self.failure or Unreachable(f"the connection to {self.link.node} is closing")
        send = getattr(self._pika, method)
        if self._is_pipelined:
            return send(*args, **options)  # With no callback, pika asks for no answer.
        return await self._request(lambda done: send(*args, callback=done, **options))

    async def _request(self, start: Callable[[Callable[[Any], None]], object]) -> Any:
        reply, timeout = _future(), self.link.request_timeout
        self._requests.add(reply)
        try:
            start(lambda value: _resolve(reply, value))
            async with asyncio.timeout(timeout):
                result = await reply
        except TimeoutError:
            result = Silent(f"{self.link.node} did not answer a request in {timeout:g} s")
            self.link.abort(result)
        finally:
            self._requests.discard(reply)
        if isinstance(result, SacctlError):
            raise result
        return result

    def _on_close(self, _: object, error: BaseException) -> None:
        if isinstance(error, exceptions.ChannelClosedByBroker):
            self.fail(channel_failure(error.reply_code, error.reply_text, self.link.version))
        elif isinstance(error, exceptions.ChannelClosedByClient):
            self.fail(Unreachable("the channel is closed"))
        else:
            self.link.abort(link_failure(self.link.node, error))


def silent_leader(queue: str) -> Unknown:
    return Unknown(SilentLeader(f"'{queue}' does not say what it holds", "See `sacctl status`."))


def _future() -> "asyncio.Future[Any]":
    return asyncio.get_running_loop().create_future()


def _resolve(future: "asyncio.Future[Any]", value: object) -> None:
    if not future.done():
        future.set_result(value)
