"""An application's consumer that dies on the message "5": crashing_consumer.py URL FILE [AFTER]"""

import os
import sys
import time

import pika


def take(channel, method, properties, body):
    if body == b"5":
        channel.queue_declare("q", passive=True)  # So that its acks have arrived.
        time.sleep(float(sys.argv[3]) if sys.argv[3:] else 0)
        os._exit(1)
    with open(sys.argv[2], "a") as seen:
        print(body.decode(), file=seen)
    channel.basic_ack(method.delivery_tag)


channel = pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel()
channel.basic_qos(prefetch_count=10)
channel.basic_consume("q", take)
channel.start_consuming()
