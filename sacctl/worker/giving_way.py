"""A worker whose own handler or service is down lets a standby try, if one could do better.

Each rejoin returns the unacked messages, so when all workers are down, the active one stays.
"""

import asyncio

from sacctl.base.text import Say
from sacctl.host.clock import clock
from sacctl.rabbit.protocol import Ask
from sacctl.worker.dispatcher import Dispatcher
from sacctl.worker.logic.events import AskedAside
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.worker import Worker

ROUND = 1.0


async def give_way_while_unfit(worker: Worker, dispatcher: Dispatcher, say: Say) -> None:
    """Only for a single queue. In a group, the balancer moves an unfit worker's partitions."""
    has_tried_blindly = False
    while True:
        await asyncio.sleep(ROUND)
        if (trouble := worker.lasting_trouble(clock())) is None:
            has_tried_blindly = False
            continue
        for each in list(worker.subscriptions.values()):
            if each.is_leaving or each.is_near_limit or not each.has_messages:
                continue
            is_one_fit = await _is_a_standby_fit(dispatcher, each)
            # With no control channel nobody can be asked, so a standby gets one chance.
            if is_one_fit or (is_one_fit is None and not has_tried_blindly):
                has_tried_blindly = True
                say(f"letting a standby try, as this worker cannot work: {trouble}")
                dispatcher.report(AskedAside(frozenset([each.tag])))


async def _is_a_standby_fit(dispatcher: Dispatcher, ours: Subscription) -> bool | None:
    asker = dispatcher.control.asker
    if not (asker and asker.usable):
        return None
    answers = await asker.ask(ours.topics, Ask(), None, asker.patience(0.3))
    seats = (answer.seat(ours.queue) for answer in answers if answer.report.trouble is None)
    return any(seat and seat.tag != ours.tag and not seat.leaving for seat in seats)
