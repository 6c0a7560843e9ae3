"""When the head of a queue may be taken and given back, and with what prefetch."""

from sacctl.base.errors import AnswerIsNo, BadUsage, CannotTell, Refused, Unknown, WrongKind
from sacctl.base.text import counted
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import NewQueueFix
from sacctl.rabbit.hazards import at_limit, lift_delivery_limit, refuse_hazards
from sacctl.rabbit.returns import LARGEST_PREFETCH, UNLIMITED
from sacctl.status.logic.observation import Observation

_UNTOUCHED = "The queue was not touched."


def require_harmless(behaviour: Behaviour) -> None:
    """Refuse if taking a message and giving it back could lose or reorder it.

    Any delivery limit is refused, as a message's count of returns shows only once it is taken.
    """
    queue = behaviour.queue
    if queue.auto_delete:
        raise WrongKind(f"'{queue.name}' is auto-delete, so leaving could delete it", _UNTOUCHED)
    if isinstance(behaviour.delivery_limit, Unknown):
        raise CannotTell(
            "a message that sacctl takes and gives back counts towards the delivery limit, "
            f"and that of '{queue.name}' cannot be read",
            f"{_UNTOUCHED} Check --api, and that the user has the management tag.",
        )
    if isinstance(limit := behaviour.delivery_limit, int):
        cause = (
            "this takes messages and gives them back, which RabbitMQ counts as a return, "
            f"and on '{queue.name}' {at_limit(behaviour, limit)}"
        )
        fix = lift_delivery_limit(behaviour)
        if queue.is_sac or not isinstance(fix, NewQueueFix):
            raise AnswerIsNo(cause, f"{_UNTOUCHED} To lift the limit:", fix)
        # That fix is a new SAC queue, which is no way out for a dead-letter queue.
        raise AnswerIsNo(cause, f"{_UNTOUCHED} No policy can lift its own x-delivery-limit.")
    if behaviour.delays_returns and behaviour.setting("delayed-retry-type") != "returned":
        cause = f"'{queue.name}' delays returned messages, so later ones would overtake the head"
        raise AnswerIsNo(cause, f"{_UNTOUCHED} Turn its delayed-retry-type off first.")


def require_alone(queue: str, others: int) -> None:
    """Refuse a plain queue with consumers, since nobody there can be asked to step aside."""
    if others > 0:
        raise WrongKind(
            f"'{queue}' is a plain queue with {counted(others, 'consumer')}, "
            "which may hold its first message, and would overtake those that sacctl takes",
            "Stop its consumers, and run this again.",
        )


def require_no_alarm(alarms: list[str], effect: str) -> None:
    if alarms:
        raise Refused(
            f"the broker blocks all publishers ({', '.join(alarms)}), so {effect}",
            "Clear the alarm first: free memory or disk. See `rabbitmq-diagnostics status`.",
        )


def needs_fresh_size(observation: Observation) -> bool:
    """Whether a limit in bytes could drop an unacked message once it is returned."""
    behaviour = observation.evidence.behaviour
    is_limited = behaviour.drops_head is True and behaviour.setting("max-length-bytes") is not None
    return is_limited and observation.status.state != "no-consumers"


def require_survives_return(observation: Observation) -> None:
    """Refuse if a TTL or a length limit could drop an unacked message once it is returned."""
    status, evidence = observation.status, observation.evidence
    if status.state == "no-consumers" or status.unacked == 0:
        return
    if not evidence.queue.policy_is_known:
        raise CannotTell(
            f"a policy could drop what is given back to '{status.name}', and none can be read",
            f"{_UNTOUCHED} Check --api, and that the user has the management tag.",
        )
    if status.active and status.active.in_hand and status.active.in_hand.expires:
        cause = (
            f"an unacked message on '{status.name}' has an expiration, "
            "so RabbitMQ could drop it when it is given back"
        )
        raise AnswerIsNo(cause, f"{_UNTOUCHED} Its worker can park it: --on-failure park.")
    count = None if status.ready is None else status.ready + (status.unacked or 1)
    is_full = evidence.behaviour.is_nearly_full(count, evidence.statistics.size_at(count))
    refuse_hazards(
        evidence.behaviour,
        ["message-ttl", *["length-limit"] * is_full],
        "the first message could be lost when it is given back",
    )


def knows_returns(observation: Observation) -> bool:
    """Whether a safe prefetch is known without the broker's count of returned messages.

    Our workers' prefetch covers all that they return, and a classic queue keeps no such list.
    """
    status = observation.status
    is_ours = status.active is not None and all(each.answers for each in status.consumers)
    return is_ours or not observation.evidence.behaviour.may_be_quorum


def safe_prefetch(observation: Observation, count: int, given: int | None) -> int:
    """The prefetch for a visit.

    On a quorum queue it must cover all messages that are or will be returned, to keep their order.
    Beyond that, it is no larger than the prefetch of the queue's consumers.
    """
    evidence, status = observation.evidence, observation.status
    if not evidence.behaviour.may_be_quorum:
        return min(count, LARGEST_PREFETCH)
    statistics = evidence.statistics
    in_sight = [status.active] if status.active else status.consumers
    theirs = [each.prefetch for each in in_sight if each.prefetch is not None]
    returned = statistics.returned
    if returned is not None and not knows_returns(observation):
        # Do not add the counts, which may be of the same messages at different moments. Too small
        # a prefetch is corrected later, but too large a one lengthens the list of returns for good.
        returned = max(returned, statistics.unacked or 0)
    if not evidence.queue.is_sac:  # A plain queue has no consumers' prefetch to match.
        given = given or count
    # 4.x also puts a standby with a smaller prefetch behind the others for good.
    least = min(theirs, key=lambda prefetch: prefetch or LARGEST_PREFETCH + 1, default=given)
    if least == UNLIMITED or (returned or 0) > LARGEST_PREFETCH:
        return UNLIMITED
    if least is None and returned is None and (status.ready is None or status.ready > 1):
        raise BadUsage(
            f"this broker does not say how many returned messages wait on '{status.name}'",
            f"{_UNTOUCHED} Give --prefetch with the number that its consumers use, "
            "or 1 if it has had none.",
        )
    return max(least or 1, returned or 0)
