"""The textbook consumer with two changes, which make it keep order.

    sacctl sandbox -- sacctl drill --worker 'python examples/mended_consumer.py'

1. It leaves without cancelling, so RabbitMQ takes back what it holds before it moves on.
2. It prefetches one message, so it has nothing to go on with after it has been replaced.
"""

import os
import signal
import time

import pika

queue = os.environ["SACCTL_QUEUE"]
connection = pika.BlockingConnection(pika.URLParameters(os.environ["SACCTL_URL"]))
channel = connection.channel()
stop_requests = []


def handle(channel, method, properties, body):
    if not stop_requests:
        time.sleep(0.005)
        print(body.decode(), flush=True)
        channel.basic_ack(method.delivery_tag)


signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))
channel.basic_qos(prefetch_count=1)
channel.basic_consume(queue, handle)
while not stop_requests:
    connection.process_data_events(time_limit=0.1)
channel.queue_declare(queue, passive=True)  # A round trip, so that the last ack has arrived.
os._exit(0)  # Shuts the socket. Every close() of pika's would cancel first.
