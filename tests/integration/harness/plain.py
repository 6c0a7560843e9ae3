"""A consumer that is not sacctl's."""

import socket
import threading
import time
from contextlib import suppress

import pika


class Plain(threading.Thread):
    """An application's own pika consumer."""

    def __init__(
        self, url, queue, tag, prefetch=1, priority=None, auto_ack=False, reply="ack", **more
    ):
        """`queue` may be a list, with a `priority` by queue.

        It can also have a connection's `name`, and `work` to do.
        """
        super().__init__(daemon=True)
        self.tag, self.reply, self.bodies, self.work = tag, reply, [], more.get("work", 0)
        parameters = pika.URLParameters(url)
        parameters.client_properties = {"connection_name": more["name"]} if "name" in more else {}
        self._connection = pika.BlockingConnection(parameters)
        self._socket = self._connection._impl._transport._sock
        self.peer = "{}:{}".format(*self._socket.getsockname())
        self._channel = self._connection.channel()
        self._channel.basic_qos(prefetch_count=prefetch)
        for each in [queue] if isinstance(queue, str) else queue:
            rank = priority.get(each) if isinstance(priority, dict) else priority
            arguments = {} if rank is None else {"x-priority": rank}
            self._channel.basic_consume(
                each,
                self._take,
                auto_ack=auto_ack,
                consumer_tag=tag if isinstance(queue, str) or not tag else f"{tag}-{each}",
                arguments=arguments,
            )
        self._auto_ack = auto_ack
        self.start()

    def _take(self, channel, method, properties, body):
        self.bodies.append(body)
        time.sleep(self.work)
        reply = self.reply(body) if callable(self.reply) else self.reply
        if reply in ("ack", "ack-all") and not self._auto_ack:
            channel.basic_ack(method.delivery_tag, multiple=reply == "ack-all")
        elif reply == "reject":
            channel.basic_reject(method.delivery_tag, requeue=False)
        elif reply == "nack":
            self._connection.sleep(0.05)
            channel.basic_nack(method.delivery_tag)

    def run(self):
        with suppress(pika.exceptions.AMQPError):
            self._channel.start_consuming()

    def kill(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.join(10)
