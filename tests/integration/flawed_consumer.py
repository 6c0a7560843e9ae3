"""A consumer that keeps order but for the flaws that its arguments name.

The first argument is JSON: what it declares its queue with, or null if it declares none.
"""

import json
import os
import signal
import sys
import time

import pika

declaration, flaws = json.loads(sys.argv[1]), sys.argv[2:]
queue = os.environ["SACCTL_QUEUE"]
connection = pika.BlockingConnection(pika.URLParameters(os.environ["SACCTL_URL"]))
channel = connection.channel()
stop_requests, buffered = [], []


def finish(method, body):
    print(body.decode(), flush=True)
    channel.basic_ack(method.delivery_tag)


def wait_for_successor():
    counts = set()
    while len(counts - {0}) < 5:
        counts.add(channel.queue_declare(queue, passive=True).method.message_count)
        time.sleep(0.02)


def handle(channel, method, properties, body):
    is_tenth = json.loads(body)["seq"] % 10 == 0
    if stop_requests and "cancel" in flaws:
        channel.basic_cancel(method.consumer_tag)
        wait_for_successor()
        finish(method, body)
        os._exit(0)
    elif stop_requests:
        pass
    elif "concurrent" in flaws and is_tenth:
        connection.call_later(0.05, lambda: finish(method, body))
    elif "requeue" in flaws and is_tenth and not method.redelivered:
        channel.basic_nack(method.delivery_tag, requeue=True)
    elif "reject" in flaws and is_tenth:
        channel.basic_reject(method.delivery_tag, requeue=False)
    elif "silent" in flaws and is_tenth:
        pass
    elif "stale" in flaws:
        buffered.append((method, body))
    else:
        time.sleep(0.005)
        finish(method, body)


signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))
if declaration is not None:
    channel.queue_declare(queue, **{"durable": True} | declaration)
channel.basic_qos(prefetch_count=1 if flaws in ([], ["cancel"]) else 100)
channel.basic_consume(queue, handle)
try:
    while not stop_requests or "cancel" in flaws:
        connection.process_data_events(time_limit=0.005 if buffered else 0.1)
        if buffered:
            time.sleep(0.005)
            finish(*buffered.pop(0))
except pika.exceptions.AMQPError:
    for _, body in buffered[:50]:
        time.sleep(0.1)
        print(body.decode(), flush=True)
os._exit(0)
