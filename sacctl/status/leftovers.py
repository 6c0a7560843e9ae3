"""Tells workers' mailboxes from those that an import, a crash or a dead node has left behind."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from sacctl.base.errors import SacctlError
from sacctl.broker.control_exchange import unbind
from sacctl.rabbit.identity import parse_identity
from sacctl.rabbit.protocol import Addressee
from sacctl.rabbit.statistics import Counts, Statistics
from sacctl.status.amqp_source import REQUEST_PATIENCE, AmqpSource
from sacctl.status.api_source import ApiSource

Askable = dict[str, list[Addressee]]


async def without_leftovers(
    api: ApiSource, amqp: AmqpSource, vhost: str, queues: Collection[Statistics], askable: Askable
) -> Askable:
    """These queues' workers, once each. One that is listed with a connection is not doubted.

    A consumer's row alone proves nothing, as it outlasts the consumer's node.
    """
    topics = {topic for each in queues for topic in each.queue.topics} & askable.keys()
    rows = (row for each in queues for row in each.rows or [] if row.connection)
    listed = {worker.id for row in rows if (worker := parse_identity(row.tag))}
    doubted = {w.mailbox: topic for topic in topics for w in askable[topic] if w.id not in listed}
    left = await _left_behind(api, amqp, vhost, doubted) if doubted else set()
    return {
        topic: [*{each.id: each for each in workers if each.mailbox not in left}.values()]
        for topic, workers in askable.items()
    }


async def _left_behind(
    api: ApiSource, amqp: AmqpSource, vhost: str, topics: dict[str, str]
) -> set[str]:
    """`topics` has each mailbox's topic. A mailbox of which nothing is known is not among them."""
    # A count would wait a minute for a dead node.
    down = {each.queue.name for each in await api.bare_queues(vhost) or [] if each.is_down}
    counts = await amqp.counts(topics.keys() - down)
    unused = {
        mailbox
        for mailbox, count in counts.items()
        if isinstance(count, Counts) and not count.consumers
    }
    if link := amqp.link:
        # No worker returns to a mailbox, and each further count would put off its expiry.
        with suppress(TimeoutError, SacctlError):
            async with asyncio.timeout(REQUEST_PATIENCE + 4 * link.round_trip):
                await asyncio.gather(*(unbind(link, each, [topics[each]]) for each in unused))
    return down | unused
