"""The commands that `peek` prints under the messages that it has shown."""

from collections.abc import Iterator

from sacctl.messages.park import doubt_about
from sacctl.messages.safety import knows_returns
from sacctl.messages.visit import Visit
from sacctl.rabbit.findings import command
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.origins import origin_of
from sacctl.rabbit.queues import HELD_SUFFIX, PARKED_SUFFIX
from sacctl.status.logic.progress import ADD_HOLD, could_hold


def next_steps(visit: Visit, messages: list[Delivery]) -> Iterator[str]:
    queue = visit.observation.evidence.queue
    if queue.holds_parked and queue.is_sac:
        yield "To send the parked messages back:"
        yield f"  {command('replay', queue, name=queue.name.removesuffix(PARKED_SUFFIX))}"
        return
    if visit.is_plain or not visit.has_consumers:
        yield from _replaying(visit, messages)
    if queue.is_sac:
        yield from _parking(visit, messages[0])


def _replaying(visit: Visit, messages: list[Delivery]) -> Iterator[str]:
    queue = visit.observation.evidence.queue
    origins = [_likely_queue(each) for each in messages]
    for origin in dict.fromkeys(filter(None, origins)):
        if origin != queue.name:
            yield f"To send back those that died on '{origin}':"
            yield f"  {command('replay', queue, '--from', queue.name, name=origin)}"
    if visit.is_plain and not any(origins):
        yield "No header names the queue that they came from. To see which would go to a queue:"
        yield f"  {command('replay', queue, '--from', queue.name, '--dry-run', name='QUEUE')}"


def _likely_queue(message: Delivery) -> str | None:
    """It is only advice: `replay` finds out for itself."""
    if (origin := origin_of(message)) is None or origin.is_wrapped:
        return None
    queue = origin.rejected_before.queue if origin.rejected_before else origin.queue
    return queue and queue.removesuffix(HELD_SUFFIX).removesuffix(PARKED_SUFFIX)


def _parking(visit: Visit, head: Delivery) -> Iterator[str]:
    evidence, words = visit.observation.evidence, [f"--id={head.identity}"]
    if visit.force:
        words.append("--force")
    is_counted = knows_returns(visit.observation) or evidence.statistics.returned is not None
    if visit.prefetch and not is_counted:  # `park` may find no consumer to learn it from.
        words += "--prefetch", str(visit.prefetch)
    active = visit.observation.status.active
    if active and could_hold(evidence, active):
        yield "Parking lets the key's later messages pass this one."
        yield f"If they depend on it, {ADD_HOLD}."
    if doubt := doubt_about(visit):
        yield f"Make sure that the head is at fault, as {doubt}."
    elif not visit.has_consumers:
        yield "Nobody consumes now, so check in a consumer's log that the head is at fault."
    yield f"To park the head, {head.label}, and no other:"
    yield f"  {command('park', evidence.queue, *words)}"
