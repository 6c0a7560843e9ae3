"""An application's consumer that dies on the message "5": crashing_consumer.py URL FILE"""

import os
import sys

import pika


def take(channel, method, properties, body):
    if body == b"5":
        channel.queue_declare("q", passive=True)  # So that its acks have arrived.
        os._exit(1)
    with open(sys.argv[2], "a") as seen:
        print(body.decode(), file=seen)
    channel.basic_ack(method.delivery_tag)


channel = pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel()
channel.basic_qos(prefetch_count=10)
channel.basic_consume("q", take)
channel.start_consuming()
