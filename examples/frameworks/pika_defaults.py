import time

import pika
from work import QUEUE, SAC, URL, report, seconds_for


def handle(channel, method, properties, body):
    time.sleep(seconds_for(body))
    report(body)
    channel.basic_ack(method.delivery_tag)


channel = pika.BlockingConnection(pika.URLParameters(URL)).channel()
channel.queue_declare(QUEUE, durable=True, arguments=SAC)
channel.basic_consume(QUEUE, handle)
channel.start_consuming()
