import asyncio
import os

from faststream import FastStream
from faststream.rabbit import QueueType, RabbitBroker, RabbitMessage, RabbitQueue
from work import QUEUE, SAC, URL, report, seconds_for

# FastStream always names a type when it declares, so the drill's --type cannot choose it.
kind = QueueType(os.environ.get("QUEUE_TYPE", "classic"))
broker = RabbitBroker(URL)


@broker.subscriber(RabbitQueue(QUEUE, kind, arguments=SAC))
async def handle(message: RabbitMessage):
    await asyncio.sleep(seconds_for(message.body))
    report(message.body)


asyncio.run(FastStream(broker).run())
