"""Refuse, before the switch, what sends to OLD by its name."""

import asyncio
import secrets
from time import monotonic

from sacctl.broker.control_exchange import QUEUE_ARGUMENTS
from sacctl.broker.link import Channel, Link
from sacctl.broker.management import Management
from sacctl.core.durations import format_duration
from sacctl.core.errors import AnswerIsNo
from sacctl.core.inflow import Inflow, Reading
from sacctl.core.migration import helper_name
from sacctl.core.observing.role import TAG_LAG
from sacctl.core.text import Say, counted
from sacctl.host.loop import in_thread
from sacctl.ops.migration.plan import Plan

POLL = 1.0
STATISTICS_PATIENCE = 40.0
_WITH_A_PAUSE = "Or move it with a pause: docs/migrating.md"
_TAP_ARGUMENTS = QUEUE_ARGUMENTS | {"x-max-length": 10**6}


def require_no_leads(plan: Plan) -> None:
    if plan.leads:
        raise AnswerIsNo(
            f"messages reach '{plan.old.name}' by its name, and those would not move",
            *(f"{lead.what[0].upper()}{lead.what[1:]}. {lead.change}" for lead in plan.leads),
            f"Nothing was changed. {_WITH_A_PAUSE}",
        )


async def watch_publishers(
    link: Link, api: Management, plan: Plan, seconds: float, say: Say
) -> None:
    if not seconds:
        return
    old, count = plan.old.name, None
    listed = await in_thread(api.queue, link.vhost, plan.old.queues[0])
    if listed and listed.rows is not None:
        say(f"watching for {format_duration(TAG_LAG + seconds)} whether a publisher names '{old}'")
        count = await _count_by_name(link, api, plan, seconds)
        listed = await in_thread(api.queue, link.vhost, plan.old.queues[0])
    if count:
        raise AnswerIsNo(
            f"a publisher names '{old}': {counted(count, 'message')} came by no binding",
            "Have it publish to an exchange that the queue is bound to. For Celery, make the "
            "queue's exchange a topic exchange.",
            f"Nothing was changed. {_WITH_A_PAUSE}",
        )
    if count is None:
        plan.unchecked.append("publishers, as the broker's statistics are off or too slow")
    elif not (await in_thread(api.overview)).keeps_rates:
        plan.unchecked.append("publishers that its consumers keep up with, as rates are off")
    elif listed and listed.has_consumer_without_counters:
        plan.unchecked.append("AMQP 1.0 publishers, as its AMQP 1.0 consumers count nothing")
    else:
        return
    say(f"warning: could not check for {plan.unchecked[-1]}")


async def _count_by_name(link: Link, api: Management, plan: Plan, seconds: float) -> int | None:
    """It ends at the first that it is sure of. None if the statistics are too slow to tell."""
    tap, inflow = helper_name(plan.old.name, f"tap.{secrets.token_hex(4)}"), Inflow()
    async with link.borrowed() as channel:
        await channel.declare_queue(tap, _TAP_ARGUMENTS, exclusive=True)
        for route in plan.routes.old:
            await channel.bind(tap, route.source, route.key, route.arguments)
        began, tapped = monotonic(), 0
        while not inflow.by_name:
            reading = await _read(channel, api, plan, tap, tapped, began)
            inflow.add(reading)
            tapped, base = reading.tapped, inflow.baseline
            if reading.at > (base.at + seconds if base else STATISTICS_PATIENCE):
                break
            await asyncio.sleep(POLL)
        await channel.delete_queue(tap)
    return inflow.by_name if inflow.baseline else None


async def _read(
    channel: Channel, api: Management, plan: Plan, tap: str, tapped: int, began: float
) -> Reading:
    at, listed = monotonic() - began, await in_thread(api.traffic, channel.link.vhost)
    old = [listed[queue] for queue in plan.old.queues if queue in listed]
    ready = sum([(await channel.counts(queue)).ready for queue in plan.old.queues])
    # The API leaves out a counter until something has been counted.
    of_tap = listed.get(tap)
    published = sum(each.published or 0 for each in old) - ((of_tap and of_tap.published) or 0)
    return Reading(
        at,
        tapped + await channel.purge(tap),
        of_tap.revision if of_tap else None,
        max(ready, sum((each.ready or 0) + (each.unacked or 0) for each in old)),
        sum(each.finished or 0 for each in old),
        published,
    )
