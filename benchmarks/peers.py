"""What sacctl is measured against. Each peer does the same work with the same properties.

python peers.py NAME QUEUE COUNT [PREFETCH]
"""

import asyncio
import itertools
import json
import os
import sys
import threading
import time

import pika

URL = os.environ["SACCTL_URL"].split(",")[0]


def messages(count):
    for seq in range(1, count + 1):
        body = json.dumps({"run": "peer", "seq": seq, "total": count}).encode()
        headers = {"sacctl-run": "peer", "sacctl-seq": seq, "sacctl-total": count}
        yield body, {"headers": headers, "delivery_mode": 2, "message_id": f"peer-{seq}"}


def connect(on_channel):
    connection = pika.SelectConnection(
        pika.URLParameters(URL),
        lambda opened: opened.channel(on_open_callback=on_channel),
        on_close_callback=lambda closed, _: closed.ioloop.stop(),
    )
    connection.ioloop.start()


def publish_aio_pika(queue, count):
    import aio_pika

    async def publish():
        async with await aio_pika.connect(URL) as connection:
            exchange = (await connection.channel()).default_exchange
            began, pending = time.monotonic(), []
            for body, properties in messages(count):
                pending.append(exchange.publish(aio_pika.Message(body, **properties), queue))
                if len(pending) == 500:
                    await asyncio.gather(*pending)
                    pending = []
            await asyncio.gather(*pending)
            print(json.dumps({"seconds": time.monotonic() - began}))

    asyncio.run(publish())


def publish_pika(queue, count):
    source, unconfirmed = enumerate(messages(count), 1), {}

    def on_channel(channel):
        began = time.monotonic()

        def fill_window(frame):
            method = frame.method
            if isinstance(method, pika.spec.Basic.Ack):
                tag = method.delivery_tag
                for number in range(next(iter(unconfirmed)) if method.multiple else tag, tag + 1):
                    unconfirmed.pop(number, None)
            for number, (body, properties) in source:
                channel.basic_publish("", queue, body, pika.BasicProperties(**properties), True)
                unconfirmed[number] = None
                if len(unconfirmed) >= 1000:
                    break
            if not unconfirmed:
                print(json.dumps({"seconds": time.monotonic() - began}))
                channel.connection.close()

        channel.confirm_delivery(fill_window, fill_window)

    connect(on_channel)


def write_record(queue, method, properties, body):
    now, headers = time.time(), properties.headers
    record = {
        "v": 1,
        "queue": queue,
        "consumer": "peer",
        "started": now,
        "finished": now,
        "outcome": "done",
        "redelivered": method.redelivered,
        "routing_key": method.routing_key,
        "headers": headers,
        "turn": "peer.1",
        "properties": {"delivery_mode": 2, "message_id": properties.message_id},
        "run": headers["sacctl-run"],
        "seq": headers["sacctl-seq"],
        "total": headers["sacctl-total"],
        "body": body.decode(),
    }
    os.write(1, json.dumps(record).encode() + b"\n")


def consume_pika(queue, count, prefetch):
    """Writes each message's record to stdout, and acks it."""
    handled = 0

    def on_message(channel, method, properties, body):
        nonlocal handled
        write_record(queue, method, properties, body)
        channel.basic_ack(method.delivery_tag)
        handled += 1
        if handled == count:
            channel.connection.close()

    def on_channel(channel):
        channel.basic_qos(prefetch_count=prefetch)
        channel.basic_consume(queue, on_message, callback=lambda _: os.write(2, b"waiting on\n"))

    connect(on_channel)


def park_pika(queue, count):
    """The least that parking takes: a persistent copy, its confirm, and then the ack."""
    held, handled = [], itertools.count(1)

    def on_channel(channel):
        def on_message(_, method, properties, body):
            held.append((method, properties, body))
            channel.basic_publish("", f"{queue}.parked", body, properties, True)

        def on_confirm(_):
            method, properties, body = held.pop()
            write_record(queue, method, properties, body)
            channel.basic_ack(method.delivery_tag)
            if next(handled) == count:
                channel.connection.close()

        channel.confirm_delivery(on_confirm)
        channel.basic_qos(prefetch_count=1)
        channel.basic_consume(queue, on_message)

    connect(on_channel)


def consume_threads(queue, count, threads):
    """Each has a connection of its own and spends 20 ms on a message, with no order among them."""
    numbers, done = itertools.count(1), threading.Event()

    def on_message(channel, method, properties, body):
        time.sleep(0.02)
        write_record(queue, method, properties, body)
        channel.basic_ack(method.delivery_tag)
        if next(numbers) == count:
            done.set()

    def on_channel(channel):
        channel.basic_qos(prefetch_count=8)
        channel.basic_consume(queue, on_message)

    for _ in range(threads):
        threading.Thread(target=connect, args=[on_channel], daemon=True).start()
    done.wait()


def commit_pika(queue, count, size):
    """Commits each batch, and acks it at once. The next batch is prefetched meanwhile."""
    from receivers import Meter, Store

    accounts, meter, events = Store(), Meter(count), []

    def on_message(channel, method, properties, body):
        events.append(json.loads(body))
        if len(events) == size:
            accounts.apply(events)
            channel.basic_ack(method.delivery_tag, multiple=True)
            events.clear()
            if meter.note(size):
                channel.connection.close()

    def on_channel(channel):
        channel.basic_qos(prefetch_count=2 * size)
        channel.basic_consume(queue, on_message)

    connect(on_channel)


def post_aiohttp(queue, count, parallel, port):
    """Posts each body as it arrives, with no order among them."""
    import aio_pika
    import aiohttp

    async def main():
        numbers, done = itertools.count(1), asyncio.Event()

        async def on_message(message):
            headers = {"Idempotency-Key": message.message_id}
            async with session.post(url, data=message.body, headers=headers) as answer:
                answer.raise_for_status()
            await message.ack()
            if next(numbers) == count:
                done.set()

        url, pool = f"http://127.0.0.1:{port}/", aiohttp.TCPConnector(limit=parallel)
        async with (
            await aio_pika.connect(URL) as link,
            aiohttp.ClientSession(connector=pool) as session,
        ):
            channel = await link.channel()
            await channel.set_qos(prefetch_count=8 * parallel)
            await (await channel.get_queue(queue)).consume(on_message)
            await done.wait()

    asyncio.run(main())


def hold_queues(prefix, count):
    """Not a peer but a setting: many SAC queues, every other one with an idle consumer."""

    def on_channel(channel):
        for index in range(count):
            name = f"{prefix}-{index}"
            channel.queue_declare(name, durable=True, arguments={"x-single-active-consumer": True})
            if index % 2:
                channel.basic_consume(name, print)
        channel.basic_qos(callback=lambda _: os.write(2, b"waiting on\n"))

    connect(on_channel)


def application(queues, acks):
    """Not a peer but a setting: a consumer of each of these queues, which acks or hangs."""

    def take(channel, method, properties, body):
        if acks:
            channel.basic_ack(method.delivery_tag)

    def on_channel(channel):
        channel.basic_qos(prefetch_count=10)
        for name in queues.split(","):
            channel.basic_consume(name, take)
        channel.basic_qos(prefetch_count=10, callback=lambda _: os.write(2, b"waiting on\n"))

    connect(on_channel)


if __name__ == "__main__":
    name, queue, *numbers = sys.argv[1:]
    globals()[name](queue, *map(int, numbers))
