"""What other commands have to know of held keys, and can learn without disturbing a worker."""

from collections.abc import Iterable

from sacctl.base.errors import AnswerIsNo, CannotTell, WrongKind
from sacctl.base.unknown import Unknown, known
from sacctl.broker.gateway import Gateway
from sacctl.broker.markers import has_marker
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.fixes import command
from sacctl.rabbit.held_records import losing_settings
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.queues import HELD_SUFFIX, Queue, held_name
from sacctl.status.logic.held import holders
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import Survey


async def with_held_keys(gateway: Gateway, queues: Iterable[str]) -> list[str] | Unknown:
    found = []
    for queue in queues:
        if isinstance(is_marked := await has_marker(gateway, Marker.HELD, queue), Unknown):
            return is_marked
        found += [queue] * is_marked
    return found


async def refuse_held_queue(gateway: Gateway, name: str) -> None:
    """Refuse a `QUEUE.held`. The API identifies one; without it, the mark shows one in use."""
    if not name.endswith(HELD_SUFFIX):
        return
    queue = name.removesuffix(HELD_SUFFIX)
    listed = await gateway.statistics((name,))
    if (
        known(await has_marker(gateway, Marker.HELD, queue))
        if isinstance(listed, Unknown)
        else listed[0].queue.holds_for
    ):
        raise WrongKind(
            f"'{name}' has the held keys of '{queue}', and is not to be used directly",
            f"Nothing was changed. Name '{queue}' instead. Its workers with --hold resume them.",
            *ways_to_held(Queue(queue, gateway.vhost)),
        )


async def require_held_survive(survey: Survey, seen: Observation, force: bool) -> None:
    """Refuse to move a worker whose held messages could be dropped when it returns them."""
    if seen.status.held is None or seen.evidence.aside.exists is False:
        return
    name, unchanged = held_name(seen.status.name), "Nothing was changed."
    found = await survey.amqp().gateway.statistics((name,))
    if isinstance(found, Unknown) or not found[0].queue.policy_is_known:
        if force:
            return
        cause = f"cannot tell whether a policy would drop messages from '{name}'"
        raise CannotTell(cause, f"{unchanged} Check --api, or give --force to risk that.")
    held = Behaviour(found[0].queue, seen.evidence.broker.version)
    told = [keys for _, keys in holders(seen.evidence) if keys.keys]
    limit = held.visible_delivery_limit or 0
    can_return = bool(told) and all(k.returns is not None and k.returns < limit for k in told)
    for finding in losing_settings(held, seen.evidence.behaviour):
        if finding.code != "delivery-limit" or not can_return:
            cause = f"moving the role could lose held messages: on '{name}', {finding.message}"
            raise AnswerIsNo(cause, f"{unchanged} To lift that:", finding.fix)
    if any(keys.may_expire for keys in told):
        cause = f"messages in '{name}' still have the TTL under which they were written"
        raise AnswerIsNo(cause, f"{unchanged} The worker writes them again, so try in a moment.")


def ways_to_held(queue: Queue) -> list[str]:
    return [
        "To see a held key's first message, or to skip it:",
        *(f"  {command(verb, queue, '--held', 'KEY')}" for verb in ("peek", "park")),
    ]
