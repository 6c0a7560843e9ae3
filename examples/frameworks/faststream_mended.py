import asyncio
import os

from faststream import FastStream
from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitMessage, RabbitQueue
from work import QUEUE, SAC, URL, report, seconds_for

# FastStream always names a type when it declares, so the drill's --type cannot choose it.
kind = QueueType(os.environ.get("QUEUE_TYPE", "classic"))
broker = RabbitBroker(URL, default_channel=Channel(prefetch_count=1))


@broker.subscriber(RabbitQueue(QUEUE, kind, arguments=SAC))
async def handle(message: RabbitMessage):
    await asyncio.sleep(seconds_for(message.body))
    report(message.body)


app = FastStream(broker)
app.on_shutdown(lambda: os._exit(0))
asyncio.run(app.run())
