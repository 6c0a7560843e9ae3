"""The consumer that most tutorials arrive at. It reorders messages whenever it is stopped.

    sacctl sandbox -- sacctl drill --worker 'python examples/textbook_consumer.py'

pika's close() cancels the subscription first. RabbitMQ then gives the standby the *next*
messages, and only afterwards the ones that this process had prefetched.
"""

import os
import signal
import time

import pika

connection = pika.BlockingConnection(pika.URLParameters(os.environ["SACCTL_URL"]))
channel = connection.channel()
stop_requests = []


def handle(channel, method, properties, body):
    time.sleep(0.005)
    print(body.decode(), flush=True)
    channel.basic_ack(method.delivery_tag)
    if stop_requests:
        channel.stop_consuming()


signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))
channel.basic_qos(prefetch_count=10)
channel.basic_consume(os.environ["SACCTL_QUEUE"], handle)
channel.start_consuming()
connection.close()
