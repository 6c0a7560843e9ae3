"""What `delete` does about `QUEUE.held` and the mark."""

from contextlib import suppress
from dataclasses import dataclass

from sacctl.broker.link import Link
from sacctl.broker.management import Management
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, Forbidden, Missing
from sacctl.core.observing.observation import Observation
from sacctl.core.queues import Queue, held_name
from sacctl.core.text import Say
from sacctl.ops.held.lookup import ways_to_held
from sacctl.ops.held.mark import has_held_mark, set_held_mark

_OR_FORCE = "Nothing was deleted. --force deletes them all the same."


@dataclass(frozen=True)
class HeldQueue:
    owner: str
    exists: bool
    """False also if the queue of that name is an application's, or the user named it itself."""
    is_marked: bool

    @property
    def name(self) -> str:
        return held_name(self.owner)

    @property
    def description(self) -> str:
        return f"'{self.name}'" + " with its held messages" * self.is_marked


async def find_held_queues(
    broker: Broker, link: Link, api: Management, observations: list[Observation]
) -> list[HeldQueue]:
    found = []
    for queue in (each.evidence.queue for each in observations):
        owner, name = queue.holds_for or queue.name, held_name(queue.name)
        listed = await api.queue(link.vhost, name) if len(name.encode()) <= 255 else None
        is_ours = listed is not None and listed.queue.holds_for == owner
        found.append(HeldQueue(owner, is_ours, await has_held_mark(broker, link, owner)))
    return found


async def require_none_held(broker: Broker, link: Link, queues: list[HeldQueue]) -> None:
    for each in (each for each in queues if each.exists):
        is_marked, is_unused = await has_held_mark(broker, link, each.owner), False
        with suppress(Forbidden):
            counts = await link.counts(each.name)
            is_unused = counts.is_blank and not counts.tells_nothing
            if counts.ready and not (is_marked or counts.consumers):
                way = "A worker with --hold handles what is held there, and clears the rest away."
                raise AnswerIsNo(f"'{each.name}' is not empty", way, _OR_FORCE)
        if is_marked and not is_unused:
            ways = ways_to_held(Queue(each.owner, link.vhost))
            raise AnswerIsNo(f"'{each.owner}' has held messages in '{each.name}'", _OR_FORCE, *ways)


async def remove_held_queues(link: Link, queues: list[HeldQueue], say: Say) -> None:
    """Call this after deleting the main queues, or their workers would declare these again.

    Each mark goes last.
    """
    for each in queues:
        try:
            if each.exists:
                async with link.borrowed() as channel:
                    await channel.delete_queue(each.name)
            with suppress(Missing):
                await set_held_mark(link, each.owner, False)
        except Forbidden as refusal:
            if each.is_marked:
                cause = f"the queue is deleted, but not all that it held: {refusal.cause}"
                way = "A new queue of that name would inherit it. See: sacctl docs permissions"
                raise Forbidden(cause, way) from None
            if each.exists and "queue '" in refusal.cause:
                say(f"'{each.name}' stays: {refusal.cause}")
