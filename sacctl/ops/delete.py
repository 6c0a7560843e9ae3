"""Remove a queue or a whole group."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from itertools import compress

from sacctl.broker.link import Link, connected
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, CannotTell, Conflict, WrongKind
from sacctl.core.observing.drain import Drain
from sacctl.core.observing.evidence import Evidence
from sacctl.core.observing.fixes import command
from sacctl.core.observing.observation import Observation
from sacctl.core.queues import PARKED_SUFFIX, Target
from sacctl.core.text import Say, counted
from sacctl.ops.held.removal import find_held_queues, remove_held_queues, require_none_held
from sacctl.ops.leads import find_leads
from sacctl.ops.limit_marks import remove_mark
from sacctl.ops.locate import exists
from sacctl.ops.survey.predecessors import read_predecessors
from sacctl.ops.survey.survey import PATIENCE, Survey, surveying

_LOTS_AT_ONCE = 16
_OR_FORCE = "Nothing was deleted. --force deletes it all the same."


async def delete(
    broker: Broker, name: str, force: bool, agree: Callable[[], Awaitable[None]], say: Say
) -> None:
    async with surveying(broker, name, for_drain=True) as survey:
        observations = await survey.look(thorough=False)
        _require_whole(name, observations)
        async with connected(broker, "sacctl delete") as link:
            queues = [each.status.name for each in observations]
            await _require_no_senders(survey, link, Target(name, tuple(queues)), force, say)
            held = await find_held_queues(broker, link, survey.management, observations)
            if not force:
                await require_none_held(broker, link, held)
                await _require_empty(survey)
            lots = await _empty_lots(broker, link, queues, say)
            if not force:
                await _require_no_stranded(link, observations[0].evidence, queues, lots)
            others = [
                *(each.description for each in held if each.exists),
                *map("'{}'".format, lots),
            ]
            say(f"Plan: delete {', '.join([_describe(name, observations), *others])}")
            for other in (
                set(observations[0].evidence.bound or ()) - set(queues) if queues != [name] else ()
            ):
                say(f"'{other}' loses its binding to the group's exchange")
            await agree()
            for queue in [] if force else queues:  # The user may have taken long.
                if not (await link.counts(queue)).is_blank:
                    raise AnswerIsNo(f"'{queue}' is in use again", _OR_FORCE)
            if not force:  # After the counts, as the mark is set before a message is moved.
                await require_none_held(broker, link, held)
            is_classic = observations[0].status.type == "classic"
            await _remove(link, name, queues, if_empty=is_classic and not force)
            await remove_held_queues(link, held, say)
            for lot in lots:
                if (await link.counts(lot)).is_blank:
                    async with link.borrowed() as channel:
                        await channel.delete_queue(lot)


def _require_whole(name: str, observations: list[Observation]) -> None:
    evidence = observations[0].evidence
    if evidence.no_amqp or evidence.no_api:
        raise evidence.no_amqp or evidence.no_api or AssertionError
    if evidence.queue.group not in (None, name) and evidence.bound:
        cause = f"'{name}' is a partition, and deleting it alone would move keys"
        raise WrongKind(cause, f"To delete the whole group, name it: {evidence.queue.group}")
    if unfinished := evidence.migration:
        cause = f"'{unfinished.old}' is being migrated to '{unfinished.new}'"
        advice = "Nothing was deleted. Finish that first, or undo it with `sacctl migrate --abort`."
        raise AnswerIsNo(cause, advice)


async def _require_no_senders(
    survey: Survey, link: Link, target: Target, force: bool, say: Say
) -> None:
    api, vhost = survey.management, link.vhost
    leads = await find_leads(api, vhost, link.version, target)
    signs = [lead.sentence for lead in leads.found]
    if own := [each for each in await api.retirements(vhost) if each.old == target.name]:
        for each in await read_predecessors(api, vhost, own):
            since = f"since it was migrated to '{each.retirement.new}'."
            signs += [f"It has been bound again {since}"] * bool(each.routes)
            if each.received:
                signs.append(f"It has received {counted(each.received, 'message')} {since}")
    if signs and not force:
        cause = f"something may still send to '{target.name}', and those messages would be lost"
        raise AnswerIsNo(cause, *signs, _OR_FORCE)
    for sign in signs:
        say(f"warning: {sign} What is sent from now on will be lost.")
    for what in leads.unchecked:
        say(f"warning: could not check for {what}")


async def _require_no_stranded(
    link: Link, evidence: Evidence, queues: list[str], empty_lots: list[str]
) -> None:
    """Refuse to strand parked messages: `replay` finds them through the migrated queue."""
    for lot in {queue + PARKED_SUFFIX for queue in queues if evidence.successor} - {*empty_lots}:
        if len(lot.encode()) <= 255 and await exists(link, lot):
            replay = command("replay", evidence.queue, name=evidence.successor)
            cause = f"'{lot}' is not empty, and its messages belong to '{evidence.successor}'"
            raise AnswerIsNo(cause, f"Send them there first: {replay}", _OR_FORCE)


async def _require_empty(survey: Survey) -> None:
    drains = defaultdict[str, Drain](Drain)
    async for observations in survey.looks(2 * PATIENCE, thorough=False):
        unmet = None
        for each in observations:
            name, live = each.status.name, each.evidence.live
            if live and not live.is_blank:
                what = counted(live.ready, "message") if live.ready else "a consumer"
                raise AnswerIsNo(f"'{name}' has {what}", _OR_FORCE)
            if each.evidence.statistics.counts_are_live and each.status.unacked:
                raise AnswerIsNo(f"'{name}' has {each.status.unacked:,} unacked", _OR_FORCE)
            reason = drains[name].unmet(each) or (None if live else "no live count")
            unmet = unmet or (reason and f"'{name}' has {reason}")
        if not unmet:
            return
        failure = CannotTell(unmet, _OR_FORCE)
    raise failure


def _describe(name: str, observations: list[Observation]) -> str:
    statuses = [each.status for each in observations]
    what = f"the queue '{name}'"
    if statuses[0].name != name:
        what = f"the group '{name}' of {counted(len(statuses), 'queue')}"
    held = sum((each.ready or 0) + (each.unacked or 0) for each in statuses)
    return f"{what}, with at least {counted(held, 'message')}" if held else what


async def _empty_lots(broker: Broker, link: Link, queues: list[str], say: Say) -> list[str]:
    names = (queue + PARKED_SUFFIX for queue in queues)
    lots = [lot for lot in names if len(lot.encode()) <= 255 and await exists(link, lot)]

    async def is_empty(lot: str) -> bool:
        try:
            async with surveying(broker, lot, for_drain=True) as survey:
                await _require_empty(survey)
        except (AnswerIsNo, CannotTell) as reason:
            say(f"'{lot}' stays: {reason.cause}")
            return False
        return True

    empty = []
    for start in range(0, len(lots), _LOTS_AT_ONCE):
        some = lots[start : start + _LOTS_AT_ONCE]
        empty += list(compress(some, await asyncio.gather(*map(is_empty, some))))
    return empty


async def _remove(link: Link, name: str, queues: list[str], if_empty: bool) -> None:
    """Only a classic queue supports `if_empty`, which saves a message that has just arrived."""
    async with link.borrowed() as channel:
        if queues != [name]:
            await channel.delete_exchange(name)  # First, so that no key moves meanwhile.
        for queue in queues:
            try:
                await channel.delete_queue(queue, if_empty=if_empty, if_unused=if_empty)
            except Conflict:
                raise AnswerIsNo(
                    f"'{queue}' is in use again, and stays", "See `sacctl status`."
                ) from None
            await remove_mark(link, queue)
