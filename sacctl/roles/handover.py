"""Carry out the plans of a handover, and confirm who took each role."""

import asyncio

from msgspec.structs import replace

from sacctl.base.errors import AnswerIsNo, CannotTell, Refused
from sacctl.base.text import Say, listed_briefly
from sacctl.broker.markers import note_own_act
from sacctl.rabbit.protocol import VISITOR_TAG
from sacctl.roles.handover_plan import HandoverPlan, Wish
from sacctl.roles.moves import send_to_back
from sacctl.roles.preemption import Claim, claiming, risk_of_outranking, until_roles
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Consumer, Status
from sacctl.status.survey import PATIENCE, POLL, Survey

REJOIN_TIMEOUT = 10.0
MESSAGE_TIMEOUT = 60.0


async def hand_over(
    survey: Survey, plans: list[HandoverPlan], wish: Wish, timeout: float | None, say: Say
) -> list[Status]:
    """Return the statuses that confirm the successors."""
    await asyncio.gather(*(_make_way(survey, each, wish) for each in plans))
    claims = [_claim_for(each.seen) for each in plans if each.is_gentle]
    async with claiming(survey.broker, "sacctl handover", claims, say):
        if claims:
            await _let_finish(survey, claims, timeout, say)
        others = [each for plan in plans for each in plan.passed_over if not each.answers]
        actives = [each.active for each in plans if each.by_force]
        closed = await _close(survey, [*others, *actives], say)
        asked = [each for each in plans if not each.by_force]
        patience = timeout or MESSAGE_TIMEOUT
        moved = await asyncio.gather(*(_to_back(survey, p, [p.active], patience) for p in asked))
        if late := [plan for plan, has_moved in zip(asked, moved, strict=True) if not has_moved]:
            if not all(each.active.connection in each.casualties for each in late):
                raise AnswerIsNo(
                    f"{late[0].active.label} has not finished its message after {patience:g} s",
                    "It will still step aside when it has. --force would close its connection.",
                )
            await _close(survey, [each.active for each in late], say)
        if claims:
            await _until_gone(survey, closed)
    for plan in plans:
        if link := survey.amqp(plan.seen.status.vhost).link:
            await note_own_act(link, plan.seen.status.name)
    return await _confirm(survey, plans, wish, say)


def _claim_for(seen: Observation) -> Claim:
    above = max(each.priority for each in seen.status.consumers) + 1
    return Claim(seen, VISITOR_TAG, max(1, seen.evidence.statistics.returned or 0), above)


async def _make_way(survey: Survey, plan: HandoverPlan, wish: Wish) -> None:
    workers, successor = [each for each in plan.passed_over if each.answers], plan.successor
    is_clear = await _to_back(survey, plan, workers, REJOIN_TIMEOUT)
    if is_clear and successor and wish.to is not None:
        (now,) = await survey.look(thorough=False)
        is_clear = any(_is_same(successor, each) for each in now.status.consumers)
    if not is_clear:
        raise AnswerIsNo(
            f"the standbys of '{plan.seen.status.name}' have changed, and are not in order",
            f"{plan.active.label} was not asked to step aside. Try again.",
        )


async def _to_back(
    survey: Survey, plan: HandoverPlan, workers: list[Consumer], patience: float
) -> bool:
    status, topics = plan.seen.status, plan.seen.evidence.queue.topics
    asker, answers = survey.amqp(status.vhost).asker, {status.name: [*map(plan.answer_of, workers)]}
    return not workers or bool(asker and await send_to_back(asker, topics, answers, patience))


async def _let_finish(survey: Survey, claims: list[Claim], timeout: float | None, say: Say) -> None:
    say(f"letting {_names([each.seen.status.active for each in claims])} finish what it holds")
    if not (late := [each.seen for each in await until_roles(survey, claims, timeout, say)]):
        return
    who = _names([each.status.active for each in late])
    if risk := risk_of_outranking(late):
        raise AnswerIsNo(
            f"{who} has not finished, and closing it now would leave no consumer active",
            "Nothing was closed. It gets no more messages until it has acked all that it holds.",
            *risk,
        )
    say(f"{who} has not finished")


def _names(consumers: list[Consumer | None]) -> str:
    return listed_briefly([*dict.fromkeys(each.process_label for each in consumers if each)])


async def _close(survey: Survey, consumers: list[Consumer], say: Say) -> set[str]:
    """Close each connection once, in this order."""
    by_connection = {each.connection: each for each in consumers if each.connection}
    for connection, consumer in by_connection.items():
        say(f"closing the connection of {consumer.process_label}")
        # Where several are closed, the confirmation shows whether one that had gone matters.
        if not await survey.management.close_connection(connection) and len(by_connection) == 1:
            cause = f"the broker no longer has the connection of {consumer.label}"
            raise Refused(cause, "Try again.")
    return {*by_connection}


async def _until_gone(survey: Survey, connections: set[str]) -> None:
    """Wait for the closed consumers to go, as they would get their roles back if we left first."""
    await asyncio.sleep(POLL)
    async for looks in survey.looks(5, thorough=False):
        if not any(c.connection in connections for now in looks for c in now.status.consumers):
            return


async def _confirm(survey: Survey, plans: list[HandoverPlan], wish: Wish, say: Say) -> list[Status]:
    survey.start_over()
    confirmed: dict[object, Status] = {}
    has_told = False
    async for looks in survey.looks(2 * PATIENCE):
        by_key = {each.status.key: each for each in looks}
        for plan in plans:
            key = plan.seen.status.key
            if (
                key in by_key
                and key not in confirmed
                and (status := _after(plan, by_key[key], wish))
            ):
                confirmed[key] = status
        if len(confirmed) == len(plans):
            return [confirmed[each.seen.status.key] for each in plans]
        if not has_told:
            has_told = True
            say("waiting for the API to show the successor")
    plan = next(each for each in plans if each.seen.status.key not in confirmed)
    cause = f"{plan.active.label} has left '{plan.seen.status.name}', but no successor is confirmed"
    raise CannotTell(cause, "See `sacctl status`.")


def _after(plan: HandoverPlan, now: Observation, wish: Wish) -> Status | None:
    """The status, once it shows a successor."""
    old, status = plan.active, now.status
    for halt in (each for each in status.findings if each.code == "no-active"):
        raise AnswerIsNo(f"{old.label} has left, but {halt.message}", f"To mend it: {halt.fix}")
    if status.active is None and (new := _newly_flagged(plan, now)):
        standbys = [each for each in status.standbys if each is not new]
        status = replace(status, state="active", active=new, standbys=standbys)
    new = status.active
    # A consumer with the old tag and no known connection may still be the old one.
    if (
        not new
        or new.tag == VISITOR_TAG
        or (new.tag == old.tag and new.identity in (None, old.identity))
    ):
        return None
    came_back = new.worker_id is not None and new.worker_id == old.worker_id
    is_unwanted = wish.to is not None and plan.successor and new.label != plan.successor.label
    if came_back or is_unwanted or (wish.host and new.is_on(wish.host)):
        cause = f"{new.label} is active on '{status.name}' {'again' if came_back else 'instead'}"
        raise AnswerIsNo(cause, "The expected successor has gone. See `sacctl status`.")
    return status


def _newly_flagged(plan: HandoverPlan, now: Observation) -> Consumer | None:
    """A flag that we saw appear is newer than the queue's tag, which takes twice as long to change.

    Only priorities make a flag stale while its consumer lives.
    """
    statistics, consumers = now.evidence.statistics, now.status.consumers
    flagged = [row for row in statistics.rows or [] if row.flagged]
    before = {
        (row.channel, row.tag)
        for row in plan.seen.evidence.statistics.rows or []
        if not row.flagged
    }
    is_plain = len(flagged) == 1 and not any(each.priority for each in consumers)
    if not is_plain or statistics.active_tag not in (plan.active.tag, VISITOR_TAG):
        return None
    place = flagged[0].channel, flagged[0].tag
    is_live = place[0] is not None and place in before and not statistics.is_down
    return next((each for each in consumers if is_live and (each.channel, each.tag) == place), None)


def _is_same(one: Consumer, other: Consumer) -> bool:
    """A worker has a new tag for each subscription, but other consumers may share a tag."""
    return (one.tag, one.identity) == (other.tag, other.identity)
