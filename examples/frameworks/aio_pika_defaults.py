import asyncio

import aio_pika
from work import QUEUE, SAC, URL, report, seconds_for


async def handle(message):
    async with message.process():
        await asyncio.sleep(seconds_for(message.body))
        report(message.body)


async def main():
    connection = await aio_pika.connect_robust(URL)
    channel = await connection.channel()
    queue = await channel.declare_queue(QUEUE, durable=True, arguments=SAC)
    await queue.consume(handle)
    await asyncio.Future()


asyncio.run(main())
