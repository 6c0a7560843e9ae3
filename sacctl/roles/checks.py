"""What every command checks before it moves a role: held messages, pauses and connections."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, CannotTell, Unknown
from sacctl.base.text import counted
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.held_records import losing_settings
from sacctl.rabbit.protocol import PAUSE_TAG
from sacctl.rabbit.queues import held_name
from sacctl.rabbit.statistics import Connection
from sacctl.status.logic.held import holders
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Consumer
from sacctl.status.survey import Survey

_UNCHANGED = "Nothing was changed."
_MOST_SHOWN = 10


def refuse_held_role(seen: Observation) -> None:
    """Taking the role from `pause` would end the pause behind its user's back."""
    if any(each.tag == PAUSE_TAG for each in seen.likely.consumers):
        cause = f"'{seen.status.name}' is paused, and `sacctl pause` holds its active role"
        raise AnswerIsNo(cause, f"{_UNCHANGED} `sacctl status` shows who paused it, and why.")


@dataclass(frozen=True)
class Closing:
    """A connection that is to be closed, and what goes with it."""

    title: str
    consumers: tuple[tuple[str, str], ...]
    """The queue and tag of each."""


async def casualties(survey: Survey, seen: Observation, consumer: Consumer) -> Closing:
    """Check that this consumer's connection can be closed, and find what that would end."""
    management, vhost, connection = survey.management, seen.status.vhost, consumer.connection
    if no_api := seen.evidence.no_api:
        cause = f"only the API can close a connection, and {no_api.cause}"
        raise type(no_api)(cause, _UNCHANGED, *no_api.advice)
    if connection is None:
        cause = f"the API does not show the connection of {consumer.label}"
        cause += ", as it never does for such a consumer" * consumer.has_no_channel
        raise CannotTell(cause, f"{_UNCHANGED} Stop that process on its host.")
    await management.require_may_close(seen.evidence.connections.get(connection, Connection()).user)
    name = f" ({consumer.connection_name})" * bool(consumer.connection_name)
    channels = counted(await survey.once_per_look(management.channels_on, connection), "channel")
    consumers = await survey.once_per_look(management.consumers_by_connection, vhost)
    title = f"the connection {connection}{name}, with {channels}"
    return Closing(title, consumers.get(connection, ()))


def closing_lines(closings: Iterable[tuple[Observation, Closing]]) -> Iterator[str]:
    """Describe each connection once, with its consumers on queues other than these."""
    by_title, planned = dict[str, Closing](), defaultdict[str, set[str]](set)
    for seen, closing in closings:
        by_title[closing.title] = closing
        planned[closing.title].add(seen.status.name)
    for title, closing in by_title.items():
        yield f"  {title}"
        others = [each for each in closing.consumers if each[0] not in planned[title]]
        for queue, tag in others[:_MOST_SHOWN]:
            yield f"  its consumer '{tag}' on the queue '{queue}'"
        if len(others) > _MOST_SHOWN:
            yield f"  and {len(others) - _MOST_SHOWN:,} more of its consumers"
        if others:
            yield "  Those do not finish first, so their messages can be repeated."


def needs_hold_worker(observation: Observation) -> bool:
    """Whether only a `--hold` worker may get the role.

    If it is uncertain that keys are held, this is true only if such a worker answers.
    """
    held, answers = observation.status.held, observation.evidence.answers or []
    return held is not None and (not held.doubt or any(each.report.holds for each in answers))


async def require_held_survive(survey: Survey, seen: Observation, force: bool) -> None:
    """Refuse to move a worker whose held messages could be dropped when it returns them."""
    if seen.status.held is None or seen.evidence.held_queue.exists is False:
        return
    name = held_name(seen.status.name)
    found = await survey.amqp(seen.status.vhost).gateway.statistics((name,))
    if isinstance(found, Unknown) or not found[0].queue.policy_is_known:
        if force:
            return
        cause = f"cannot tell whether a policy would drop messages from '{name}'"
        raise CannotTell(cause, f"{_UNCHANGED} Check --api, or give --force to risk that.")
    held = Behaviour(found[0].queue, seen.evidence.broker.version)
    told = [keys for _, keys in holders(seen.evidence) if keys.keys]
    limit = held.visible_delivery_limit or 0
    can_return = bool(told) and all(k.returns is not None and k.returns < limit for k in told)
    for finding in losing_settings(held, seen.evidence.behaviour):
        if finding.code != "delivery-limit" or not can_return:
            cause = f"moving the role could lose held messages: on '{name}', {finding.message}"
            raise AnswerIsNo(cause, f"{_UNCHANGED} To lift that:", finding.fix)
    if any(keys.may_expire for keys in told):
        cause = f"messages in '{name}' still have the TTL under which they were written"
        raise AnswerIsNo(cause, f"{_UNCHANGED} The worker writes them again, so try in a moment.")
