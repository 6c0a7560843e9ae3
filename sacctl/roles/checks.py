"""What every command checks before it moves a role: held messages, pauses and connections."""

from contextlib import suppress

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


def refuse_held_role(seen: Observation) -> None:
    """Taking the role from `pause` would end the pause behind its user's back."""
    if any(each.tag == PAUSE_TAG for each in seen.likely.consumers):
        cause = f"'{seen.status.name}' is paused, and `sacctl pause` holds its active role"
        raise AnswerIsNo(cause, f"{_UNCHANGED} `sacctl status` shows who paused it, and why.")


async def casualties(survey: Survey, seen: Observation, consumer: Consumer) -> list[str]:
    """Describe the channels and other consumers that closing this connection would end."""
    management, status, connection = survey.management, seen.status, consumer.connection
    if no_api := seen.evidence.no_api:
        cause = f"only the API can close a connection, and {no_api.cause}"
        raise type(no_api)(cause, _UNCHANGED, *no_api.advice)
    if connection is None:
        cause = f"the API does not show the connection of {consumer.label}"
        cause += ", as it never does for such a consumer" * consumer.has_no_channel
        raise CannotTell(cause, f"{_UNCHANGED} Stop that process on its host.")
    await management.require_may_close(seen.evidence.connections.get(connection, Connection()).user)
    name = consumer.connection_name
    channels = counted(await management.channels_on(connection), "channel")
    lines = [f"the connection {connection}{f' ({name})' if name else ''}, with {channels}"]
    others = await management.consumers_on(status.vhost, connection)
    with suppress(ValueError):  # Once only: another of its channels may use the same tag.
        others.remove((status.name, consumer.tag))
    return lines + [f"its consumer '{tag}' on the queue '{queue}'" for queue, tag in sorted(others)]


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
