"""Carries out what a worker decides about held keys: their mark, their queue and their copies."""

import asyncio
from collections.abc import Callable

from sacctl.base.errors import BadUsage, CannotTell, Forbidden, Missing, SacctlError, Unknown
from sacctl.base.text import Say, warning
from sacctl.broker.asker import Asker
from sacctl.broker.copier import Copier
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.markers import has_marker, remove_marker, set_marker
from sacctl.host.loop import together
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.held_records import losing_settings
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.protocol import Ask
from sacctl.rabbit.queues import Queue, check_name, held_name
from sacctl.rabbit.statistics import Statistics
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.events import Event
from sacctl.worker.logic.options import Options


class Holding:
    def __init__(
        self, broker: Broker, options: Options, report: Callable[[Event], None], say: Say
    ) -> None:
        self._options, self._report, self._say = options, report, say
        purpose = f"sacctl holding for {options.identity.name}"
        self._writer = Copier(
            broker, purpose, lambda why: say(warning(f"cannot hold keys yet: {why}"))
        )
        self._in_order: dict[str, asyncio.Lock] = {}
        self._gateway: Gateway | None = None
        self._has_warned = False

    async def read_mark(self, link: Link, queue: Queue, action: actions.ReadHeldMark) -> None:
        async with self._in_order.setdefault(queue.name, asyncio.Lock()):
            try:
                answer = events.HeldMark(action.tag, await self._is_marked(link, queue))
            except SacctlError as failure:
                answer = events.HeldMark(
                    action.tag, None, ". ".join([failure.cause, *failure.advice])
                )
            if not link.failure:
                self._report(answer)

    async def set_mark(self, link: Link, queue: Queue, action: actions.SetHeldMark) -> None:
        async with self._in_order.setdefault(queue.name, asyncio.Lock()):
            answer = events.HeldMark(action.tag, action.is_marked)
            try:
                change = set_marker if action.is_marked else remove_marker
                await change(link, Marker.HELD, queue.name)
            except SacctlError as failure:
                answer = events.HeldMark(action.tag, None, failure.cause)
            if not link.failure:
                self._report(answer)

    async def write(self, link: Link, queue: Queue, action: actions.WriteHeld) -> bool:
        """True if the contents are in the queue, and should be delivered to this worker."""
        try:
            await self._writer.hold(queue.name, action.contents, link.index, not action.is_active)
        except SacctlError as failure:
            self._report(events.HeldWritten(action.tag, failure.cause))
            return False
        self._report(events.HeldWritten(action.tag, None))
        return action.is_active

    async def look(
        self, link: Link, queue: Queue, action: actions.LookForHeldKeys, asker: Asker | None
    ) -> None:
        if action.after:
            await asyncio.sleep(action.after)
        seen = events.HeldKeysSeen(action.tag, action.asked, None)
        try:
            found = await together(self._is_marked(link, queue), self._has_copies(link, queue))
            seen.is_held = any(found)
        except SacctlError as failure:
            seen.cause = ". ".join([failure.cause, *failure.advice])
        if seen.is_held and self._options.hold and asker and asker.usable:
            for answer in await asker.ask(queue.topics, Ask(), None, asker.patience(0.3)):
                seat = answer.seat(queue.name)
                if seat and seat.held_keys and seat.held_keys.keys:
                    seen.key = answer.report.key
        if not link.failure:
            self._report(seen)

    async def inspect(self, link: Link, queue: Queue, action: actions.InspectHeld) -> None:
        found = await self._gateway_over(link).statistics((held_name(queue.name), queue.name))
        if isinstance(found, Unknown) or not found[0].queue.policy_is_known:
            cause = found.cause if isinstance(found, Unknown) else "its policy is not known yet"
            risk = f"without the management API, a policy could drop messages unseen ({cause})"
            self._report(events.HeldInspected(action.tag, risk, may_limit=True, is_known=False))
            return
        held, main = (Behaviour(each.queue, link.version) for each in found)
        risks = (
            f"{each.message}. To lift that: {each.fix}" for each in losing_settings(held, main)
        )
        has_limit, has_ttl = (
            held.delivery_limit is not None,
            held.setting("message-ttl") is not None,
        )
        self._report(events.HeldInspected(action.tag, next(risks, None), has_limit, has_ttl))

    async def close(self) -> None:
        await self._writer.close()

    def _gateway_over(self, link: Link) -> Gateway:
        if self._gateway is None or self._gateway.link is not link:
            self._gateway = Gateway.over(link)
        return self._gateway

    async def _has_copies(self, link: Link, queue: Queue) -> bool:
        """Whether copies wait for a reader. That is a second sign, for a mark that was deleted."""
        gateway, name = self._gateway_over(link), held_name(queue.name)
        try:
            counts = await gateway.counts(check_name(name))
        except (BadUsage, Missing):
            return False
        except Forbidden:
            counts = Unknown(CannotTell(f"the user may not read '{name}'"))
        # A copy comes with a commit. A single message is a probe or a commit that a kill has left.
        if not isinstance(counts, Unknown) and counts.ready < 2:
            return False
        listed = await gateway.ask(lambda api: api.own_counts(link.vhost, name))
        if not (isinstance(listed, Statistics) and listed.queue.holds_for):
            return False
        return not isinstance(counts, Unknown) or (listed.ready or 0) >= 2

    async def _is_marked(self, link: Link, queue: Queue) -> bool:
        is_marked = await has_marker(self._gateway_over(link), Marker.HELD, queue.name)
        if not isinstance(is_marked, Unknown):
            return is_marked
        # A worker that is set up to do without the API would otherwise wait for ever.
        if self._options.hold or not (self._options.assume_sac or queue.is_read_over_amqp):
            raise is_marked.error
        if not self._has_warned:
            self._has_warned = True
            self._say(warning(f"this worker would not notice held keys: {is_marked.cause}"))
        return False
