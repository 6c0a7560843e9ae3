"""Let a queue go on although some of its held messages are missing."""

from sacctl.base.errors import AnswerIsNo, CannotTell
from sacctl.broker.markers import remove_marker
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.protocol import AcceptLoss, Loss
from sacctl.rabbit.queues import Selection, held_name
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import PATIENCE, Survey, surveying

_UNCHANGED = "Nothing was changed."


async def resume(broker: Broker, queues: Selection, accept_loss: bool) -> list[Observation]:
    """Return the observations from before any loss was accepted."""
    async with surveying(broker, queues) as survey:
        seen = await survey.settle(thorough=False)
        for missing in survey.missing:
            raise missing
        for each in seen:
            _require_answer(each, accept_loss)
        lost = {each.status.key: each for each in seen if loss_of(each)}
        for each in lost.values():
            await _accept(survey, each)
        if not lost:
            return seen
        async for after in survey.looks(PATIENCE, thorough=False):
            left = [each for each in after if each.status.key in lost and not _has_gone_on(each)]
            if not left:
                return seen
    cause = f"'{left[0].status.name}' is not confirmed to have gone on"
    raise CannotTell(cause, "See `sacctl status`, and run this again.")


def loss_of(seen: Observation) -> Loss | None:
    return seen.status.held.loss if seen.status.held else None


def _require_answer(seen: Observation, accept_loss: bool) -> None:
    name, held, loss = seen.status.name, seen.status.held, loss_of(seen)
    if loss and not accept_loss:
        way = command("resume", seen.evidence.queue, "--accept-loss")
        raise AnswerIsNo(
            loss.describe(held_name(name)), f"{_UNCHANGED} To go on without them: {way}"
        )
    if held and held.key_count is None and not loss:
        raise CannotTell(
            f"only a worker with --hold can tell whether '{held_name(name)}' has all its messages",
            f"{_UNCHANGED} Start one, see `sacctl status`, and run this again.",
        )


def _has_gone_on(seen: Observation) -> bool:
    held = seen.status.held
    return held is None or (held.key_count is not None and not held.loss)


async def _accept(survey: Survey, seen: Observation) -> None:
    name, amqp = seen.status.name, survey.amqp()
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
