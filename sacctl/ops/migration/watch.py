"""Watch OLD's traffic before the switch, through a temporary queue that is bound as OLD is."""

import asyncio
import secrets

from sacctl.broker.control_exchange import QUEUE_ARGUMENTS
from sacctl.broker.link import Channel, Link
from sacctl.broker.management import Management
from sacctl.core.durations import format_duration
from sacctl.core.errors import AnswerIsNo
from sacctl.core.inflow import Inflow, Reading
from sacctl.core.migration import helper_name
from sacctl.core.observing.role import TAG_LAG
from sacctl.core.pause import Sample
from sacctl.core.text import Say, counted
from sacctl.core.visits import require_no_alarm
from sacctl.host.clock import monotonic
from sacctl.ops.migration.checks import OR_WITH_A_PAUSE, UNCHANGED, require_survives_pause
from sacctl.ops.migration.plan import Plan

POLL = 1.0
STATISTICS_PATIENCE = 40.0
_TAP_ARGUMENTS = QUEUE_ARGUMENTS | {"x-max-length": 10**6}


async def watch_traffic(link: Link, api: Management, plan: Plan, seconds: float, say: Say) -> None:
    old, sample = plan.old.name, Sample()
    say(f"watching the traffic of '{old}' for {format_duration(TAG_LAG + seconds)}")
    count = await _count_by_name(link, api, plan, seconds, sample)
    if count:
        raise AnswerIsNo(
            f"a publisher names '{old}': {counted(count, 'message')} came by no binding",
            "Have it publish to an exchange that the queue is bound to. For Celery, that has to "
            "be a topic exchange, so give the queue one with a new name.",
            f"{UNCHANGED} {OR_WITH_A_PAUSE}",
        )
    require_survives_pause(plan, sample)
    listed = await api.queue(link.vhost, plan.old.queues[0])
    if count is None:
        plan.unchecked.append("publishers, as the broker's statistics are off or too slow")
    elif not (await api.overview()).keeps_rates:
        plan.unchecked.append("publishers that its consumers keep up with, as rates are off")
    elif listed and listed.has_consumer_without_counters:
        plan.unchecked.append("AMQP 1.0 publishers, as its AMQP 1.0 consumers count nothing")
    else:
        return
    say(f"warning: could not check for {plan.unchecked[-1]}")


async def _count_by_name(
    link: Link, api: Management, plan: Plan, seconds: float, sample: Sample
) -> int | None:
    """Count the messages sent to OLD by name, and stop as soon as any is certain.

    None if the statistics are too slow to tell.
    """
    tap, inflow = helper_name(plan.old.name, f"tap.{secrets.token_hex(4)}"), Inflow()
    async with link.borrowed() as channel:
        await channel.declare_queue(tap, _TAP_ARGUMENTS, exclusive=True)
        await channel.consume(tap, sample.add, auto_ack=True)
        for route in plan.routes.old:
            await channel.bind(tap, route.source, route.key, route.arguments)
        began = monotonic()
        while not inflow.by_name:
            require_no_alarm(await api.alarms(), "their traffic cannot be watched")
            inflow.add(await _read(channel, api, plan, tap, sample, monotonic() - began))
            sample.seconds, base = monotonic() - began, inflow.baseline
            if sample.seconds > (base.at + seconds if base else STATISTICS_PATIENCE):
                break
            await asyncio.sleep(POLL)
    async with link.borrowed() as channel:
        await channel.delete_queue(tap)
    return inflow.by_name if inflow.baseline else None


async def _read(
    channel: Channel, api: Management, plan: Plan, tap: str, sample: Sample, at: float
) -> Reading:
    listed = await api.traffic(channel.link.vhost)
    old = [listed[queue] for queue in plan.old.queues if queue in listed]
    ready = sum([(await channel.counts(queue)).ready for queue in plan.old.queues])
    # The API leaves out a counter until something has been counted.
    of_tap = listed.get(tap)
    published = sum(each.published or 0 for each in old) - ((of_tap and of_tap.published) or 0)
    still_in_tap = (await channel.counts(tap)).ready
    await channel.set_prefetch(0)  # Answered after the deliveries that were on their way.
    return Reading(
        at,
        sample.count + still_in_tap,
        of_tap.revision if of_tap else None,
        max(ready, sum((each.ready or 0) + (each.unacked or 0) for each in old)),
        sum(each.finished or 0 for each in old),
        published,
    )
