"""Let a queue go on: end its pause, or accept that some of its held messages are missing."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, CannotTell, Missing, known
from sacctl.base.text import Say
from sacctl.broker.markers import has_marker, remove_marker
from sacctl.host.clock import polling
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.markers import Marker, Pause, keeper_name
from sacctl.rabbit.protocol import PAUSE_TAG, AcceptLoss, Ask, Loss
from sacctl.rabbit.queues import Selection, held_name
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Status
from sacctl.status.survey import PATIENCE, POLL, Survey, surveying

_HOLDER_PATIENCE = 40.0
"""A running `pause` stops its COMMAND first, and the broker drops a frozen one within this time."""


@dataclass(frozen=True)
class Resumed:
    status: Status
    """From before anything was changed."""
    pause: Pause | None
    loss: Loss | None


async def resume(broker: Broker, queues: Selection, accept_loss: bool, say: Say) -> list[Resumed]:
    async with surveying(broker, queues) as survey:
        seen = await survey.look(thorough=False)
        for missing in survey.missing:
            raise missing
        ends = await asyncio.gather(*(_end_pause(survey, each, say) for each in seen))
        ended = {each.status.key: pause for each, pause in zip(seen, ends, strict=True) if pause}
        if ended:
            await tell_workers(survey, [each for each in seen if each.status.key in ended])
            await _until_unpaused(survey, ended.keys())
        if any(each.status.held and not each.settled for each in seen):
            seen = await survey.settle(thorough=False)
        state = "The pause has ended." if ended else "Nothing was changed."
        for each in seen:
            # Without a worker, held messages are no reason to fail a command that ends a pause.
            if loss_of(each) or (each.evidence.is_named and each.status.key not in ended):
                _require_answer(each, accept_loss, state)
        await _accept_losses(survey, [each for each in seen if loss_of(each)])
        return [Resumed(each.status, ended.get(each.status.key), loss_of(each)) for each in seen]


async def tell_workers(survey: Survey, queues: list[Observation]) -> None:
    """Have the workers of these queues read the marker of a pause again."""
    for vhost in {each.status.vhost for each in queues}:
        there = [each.evidence for each in queues if each.status.vhost == vhost]
        workers = {report.worker.id for each in there for report in each.reports}
        if workers and (asker := survey.amqp(vhost).asker):
            topics = {topic for each in there for topic in each.queue.topics}
            await asker.ask(topics, Ask(rereads_pause=True), workers, asker.patience(1))


async def _end_pause(survey: Survey, seen: Observation, say: Say) -> Pause | None:
    """Return the pause that was there, if any."""
    name, amqp = seen.status.name, survey.amqp(seen.status.vhost)
    is_claimed = any(each.tag == PAUSE_TAG for each in seen.likely.consumers)
    if seen.evidence.pause is None and not is_claimed:
        return None
    if amqp.failure:
        raise amqp.failure
    gateway, keeper = amqp.gateway, keeper_name(name)
    was_marked, is_kept = known(await has_marker(gateway, Marker.PAUSED, name)), False
    with suppress(Missing):
        is_kept = known(await gateway.counts(keeper)).consumers > 0
        async with gateway.channel() as channel:
            await channel.delete_queue(keeper)
    if is_kept:  # It takes the marker off once its COMMAND has stopped.
        say(f"waiting for the running `sacctl pause` to let '{name}' go")
        async for _ in polling(_HOLDER_PATIENCE, POLL):
            if not known(await has_marker(gateway, Marker.PAUSED, name)):
                break
    await remove_marker(gateway.link, Marker.PAUSED, name)
    return (seen.status.paused or Pause()) if was_marked or is_kept else None


async def _until_unpaused(survey: Survey, keys: Collection[object]) -> None:
    def is_paused(seen: Observation) -> bool:
        seats = (each.seat(seen.status.name) for each in seen.evidence.answers or [])
        is_claimed = any(row.tag == PAUSE_TAG for row in seen.evidence.statistics.rows or [])
        return is_claimed or any(s and s.unacked and s.pause not in (None, "none") for s in seats)

    async for looks in survey.looks(_HOLDER_PATIENCE, thorough=False):
        if not (left := [each for each in looks if each.status.key in keys and is_paused(each)]):
            return
    cause = f"'{left[0].status.name}' is not confirmed to have gone on"
    raise CannotTell(cause, "See `sacctl status`, and run this again.")


async def _accept_losses(survey: Survey, lost: list[Observation]) -> None:
    for each in lost:
        await _accept(survey, each)
    if keys := {each.status.key for each in lost}:
        async for after in survey.looks(PATIENCE, thorough=False):
            left = [each for each in after if each.status.key in keys and not _has_gone_on(each)]
            if not left:
                return
        cause = f"'{left[0].status.name}' is not confirmed to have gone on"
        raise CannotTell(cause, "See `sacctl status`, and run this again.")


def loss_of(seen: Observation) -> Loss | None:
    return seen.status.held.loss if seen.status.held else None


def _require_answer(seen: Observation, accept_loss: bool, state: str) -> None:
    name, held, loss = seen.status.name, seen.status.held, loss_of(seen)
    if loss and not accept_loss:
        way = command("resume", seen.evidence.queue, "--accept-loss")
        raise AnswerIsNo(loss.describe(held_name(name)), f"{state} To go on without them: {way}")
    if held and held.key_count is None and not loss:
        raise CannotTell(
            f"only a worker with --hold can tell whether '{held_name(name)}' has all its messages",
            f"{state} Start one, see `sacctl status`, and run this again.",
        )


def _has_gone_on(seen: Observation) -> bool:
    held = seen.status.held
    return held is None or (held.key_count is not None and not held.loss)


async def _accept(survey: Survey, seen: Observation) -> None:
    name, amqp = seen.status.name, survey.amqp(seen.status.vhost)
    for answer in seen.evidence.answers or []:
        seat, worker = answer.seat(name), answer.report.worker.id
        if amqp.asker and seat and seat.held_keys and seat.held_keys.loss:
            request = AcceptLoss(worker, seat.tag)
            await amqp.asker.ask(seen.evidence.queue.topics, request, [worker], PATIENCE)
            return
    # No worker has the queue, so the marker is all that is left of its held keys.
    gateway, held = amqp.gateway, held_name(name)
    if await gateway.exists(held) and not (await gateway.sure_counts(held)).is_blank:
        raise AnswerIsNo(f"'{held}' is in use again", "See `sacctl status`, and run this again.")
    await remove_marker(gateway.link, Marker.HELD, name)
