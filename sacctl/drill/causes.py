"""Why a consumer lost or reordered messages, and what to change.

A cause is reported only if it demonstrably harmed a message. For example, a consumer that cancels
is blamed for that only if one of its unacked messages was then overtaken.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

import msgspec

from sacctl.base.text import counted
from sacctl.drill import conduct
from sacctl.verify.checker import Judgement

_SUMMARIES_AND_REMEDIES = {
    "concurrent": (
        "its handler runs concurrently",
        "Set the prefetch to 1, so that the next message comes only after the ack.",
    ),
    "cancel": (
        "it cancels its subscription before it closes",
        "On shutdown, close the connection without basic.cancel. Where the library's close() "
        "cancels first, end the process without calling it.",
    ),
    "early-ack": (
        "it acks before the work is done",
        "Turn automatic acks off, and ack after the handler has finished. If it does so already, "
        "check that it prints and flushes its line before the ack.",
    ),
    "requeue": (
        "it requeues messages",
        "Retry inside the handler, or end the process, in place of a nack or reject with requeue.",
    ),
    "reject": (
        "it rejects messages without requeue",
        "Some libraries do so when a handler raises, so look at its stderr in the logs. Retry "
        "inside the handler, or end the process.",
    ),
    "stale": (
        "it works on through its prefetched messages after it has been replaced",
        "Set the prefetch to 1, so that it has nothing to go on with.",
    ),
    "delivery-limit": (
        "the queue's delivery limit dropped a message",
        "Raise the limit. Each failover counts towards it, also for a message that was only "
        "prefetched.",
    ),
    "unknown": ("not known", "Look at the logs, around the first violation."),
}


class Cause(msgspec.Struct):
    code: str
    summary: str
    evidence: str
    """Describes the first time that this cause was seen to do harm."""
    remedy: str
    consumer: str | None = None
    round: int | None = None
    """The round in which `fault` struck that consumer. Both are None if no fault came first."""
    fault: str | None = None


@dataclass(slots=True)
class _Subscription:
    """Here and below, a time is an index into the sightings, and `inf` means never."""

    process: conduct.Process
    began: int
    cancelled: float = inf
    last_print: float = -inf
    strikes: list[tuple[int, conduct.Struck]] = field(default_factory=list)


@dataclass(slots=True)
class _Delivery:
    subscription: _Subscription
    message: conduct.MessageName
    at: int
    printed: float = inf
    settled: float = inf
    act: conduct.Act | None = None

    @property
    def was_acked_early(self) -> bool:
        return self.act in ("ack", "auto-ack") and self.settled < self.printed

    @property
    def was_unacked_at_cancel(self) -> bool:
        """pika requeues unstarted messages just before it cancels, so those count as unacked."""
        own = self.subscription
        is_part_of_cancel = self.act == "requeue" and self.settled > own.last_print
        return own.cancelled < inf and (self.settled > own.cancelled or is_part_of_cancel)


@dataclass(slots=True)
class _Harm:
    code: str
    subscription: _Subscription
    at: float
    """When the harm was done. A later fault is not blamed for it."""
    what: str
    is_loss: bool = False


@dataclass
class _Account:
    """Each message's deliveries and printed lines, rebuilt from the sightings."""

    deliveries: dict[conduct.MessageName, list[_Delivery]] = field(
        default_factory=lambda: defaultdict(list)
    )
    first_prints: dict[conduct.MessageName, tuple[int, _Delivery | None]] = field(
        default_factory=dict
    )
    printed: list[_Delivery] = field(default_factory=list)

    def last_before(self, message: conduct.MessageName, other: _Delivery) -> _Delivery | None:
        deliveries = reversed(self.deliveries.get(message, []))
        return next((each for each in deliveries if each.at < other.at), None)


def causes_of(
    judgement: Judgement, sightings: Iterable[conduct.Sighting], delivery_limit: int | None = None
) -> list[Cause]:
    """One cause of each kind that was seen, and `unknown` for what none of them explains."""
    if judgement.verdict != "broken":
        return []
    account, harms = _account_of(sightings), list[_Harm]()
    is_disordered = bool(judgement.reordered or judgement.overlaps)
    if judgement.lost:
        harms += _losses(account, delivery_limit)
    if is_disordered:
        harms += [*_overtakings(account), *_repeats(account), *_work_after_replacement(account)]
    causes: dict[str, Cause] = {}
    for harm in sorted(harms, key=lambda harm: harm.at):
        if harm.code not in causes:
            causes[harm.code] = _cause(harm)
    open_questions = []
    if judgement.lost > 0 and not any(harm.is_loss for harm in harms):
        open_questions.append("the loss")
    if is_disordered and all(harm.is_loss for harm in harms):
        open_questions.append("the break in order")
    if open_questions or not causes:
        what = " or ".join(open_questions) or "this verdict"
        summary, remedy = _SUMMARIES_AND_REMEDIES["unknown"]
        evidence = f"Nothing that the drill saw explains {what}."
        causes["unknown"] = Cause("unknown", summary, evidence, remedy)
    return list(causes.values())


def _cause(harm: _Harm) -> Cause:
    summary, remedy = _SUMMARIES_AND_REMEDIES[harm.code]
    name = harm.subscription.process.name
    cause = Cause(harm.code, summary, f"{name} {harm.what}.", remedy, name)
    if earlier := [struck for at, struck in harm.subscription.strikes if at < harm.at]:
        cause.round, cause.fault = earlier[-1].round, earlier[-1].fault
        cause.evidence = f"In round {cause.round} ({cause.fault}), {cause.evidence}"
    return cause


def _account_of(sightings: Iterable[conduct.Sighting]) -> _Account:
    account = _Account()
    subscriptions: dict[int, _Subscription] = {}
    newest: dict[conduct.Process, _Subscription] = {}
    for at, seen in enumerate(sightings):
        match seen:
            case conduct.SawDelivery(process, number, message):
                if number not in subscriptions:
                    subscriptions[number] = newest[process] = _Subscription(process, at)
                account.deliveries[message].append(_Delivery(subscriptions[number], message, at))
            case conduct.SawSettle(number, message, act):
                own = subscriptions[number]
                for delivery in reversed(account.deliveries[message]):
                    if delivery.subscription is own and delivery.act is None:
                        delivery.settled, delivery.act = at, act
                        break
            case conduct.SawCancel(number) if number in subscriptions:
                subscriptions[number].cancelled = at
            case conduct.Struck(process) if process in newest:
                newest[process].strikes.append((at, seen))
            case conduct.Printed(process, message):
                source = _source_of_line(account.deliveries.get(message, []), process)
                account.first_prints.setdefault(message, (at, source))
                if source:
                    source.printed = source.subscription.last_print = at
                    account.printed.append(source)
    return account


def _source_of_line(deliveries: list[_Delivery], process: conduct.Process) -> _Delivery | None:
    """The delivery behind a printed line. None if a reconnected process has it twice."""
    own = [each for each in deliveries if each.subscription.process == process]
    unprinted = [each for each in own if each.printed == inf]
    candidates = [each for each in unprinted if each.act != "requeue"] or unprinted[-1:]
    return candidates[0] if len(candidates) == 1 else None


def _losses(account: _Account, delivery_limit: int | None) -> Iterator[_Harm]:
    for message, deliveries in account.deliveries.items():
        if message in account.first_prints:
            continue
        last, name = deliveries[-1], _name(message)
        if last.was_acked_early:
            what = f"{_acked(last)}, and nobody ever finished it"
            yield _Harm("early-ack", last.subscription, inf, what, True)
        elif last.act == "reject":
            what = f"rejected {name}, and nobody ever finished it"
            yield _Harm("reject", last.subscription, last.settled, what, True)
        elif delivery_limit is not None and len(deliveries) > delivery_limit:
            times = counted(len(deliveries), "time")
            what = f"was the last to get {name}, which came {times} at a limit of {delivery_limit}"
            yield _Harm("delivery-limit", last.subscription, inf, what, True)


def _overtakings(account: _Account) -> Iterator[_Harm]:
    """Explain each overtaken message by where it was when its first overtaker was delivered."""
    earliest: dict[str, tuple[int, _Delivery | None]] = {}
    for message in sorted(account.first_prints, reverse=True):
        key, first = message[0], account.first_prints[message]
        if key not in earliest or first[0] < earliest[key][0]:
            earliest[key] = first
        elif passing := earliest[key][1]:
            passed = account.last_before(message, passing)
            previous = account.last_before((key, message[1] - 1), passing)
            if passed and (harm := _why_passed(passed, passing)):
                yield harm
            elif previous and not (passed and passed.at > previous.subscription.began):
                yield from _cancel_on_the_way(previous.subscription, message, passing)


def _cancel_on_the_way(
    own: _Subscription, message: conduct.MessageName, passing: _Delivery
) -> Iterator[_Harm]:
    """A message that is in flight during a cancel never arrives, and is requeued late."""
    if own is not passing.subscription and own.cancelled < passing.at:
        instead = f"{passing.subscription.process.name} got {_name(passing.message)} first"
        what = f"cancelled when {_name(message)} was its next, and {instead}"
        yield _Harm("cancel", own, own.cancelled, what)


def _why_passed(passed: _Delivery, passing: _Delivery) -> _Harm | None:
    own, name, later = passed.subscription, _name(passed.message), _name(passing.message)
    is_alone = passing.subscription is own
    finished = f"{'it' if is_alone else passing.subscription.process.name} finished {later} first"
    if not is_alone and passed.was_unacked_at_cancel and own.cancelled < passing.printed:
        return _Harm("cancel", own, own.cancelled, f"cancelled with {name} unacked, and {finished}")
    if passed.act == "requeue" and passed.settled < passed.printed:
        return _Harm("requeue", own, passed.settled, f"requeued {name}, and {finished}")
    if is_alone and passed.printed < inf:
        return _Harm("concurrent", own, passing.at, f"got {name} before {later}, but {finished}")
    if not is_alone and passed.was_acked_early:
        return _Harm("early-ack", own, passing.printed, f"{_acked(passed)}, and {finished}")
    return None


def _repeats(account: _Account) -> Iterator[_Harm]:
    for message, deliveries in account.deliveries.items():
        for one, again in pairwise(deliveries):
            own, is_twice = one.subscription, max(one.printed, again.printed) < inf
            if is_twice and one.act == "requeue" and again.subscription is own:
                what = f"requeued {_name(message)}, and so finished it twice with no failover"
                yield _Harm("requeue", own, one.settled, what)


def _work_after_replacement(account: _Account) -> Iterator[_Harm]:
    """A replaced consumer may finish its current message, so only two or more late ones count."""
    successors: dict[str, _Subscription] = {}
    late: dict[int, list[_Delivery]] = defaultdict(list)
    for delivery in account.printed:
        own = delivery.subscription
        successor = successors.setdefault(own.process.queue, own)
        if own.began >= successor.began:
            successors[own.process.queue] = own
        elif not delivery.was_acked_early and delivery.act != "requeue":
            late[own.began].append(delivery)
    for first, *others in late.values():
        own = first.subscription
        what = f"finished {len(others) + 1:,} messages after its successor had begun"
        if others and own.cancelled < first.printed:
            yield _Harm("cancel", own, own.cancelled, f"cancelled, and then {what}")
        elif others:
            yield _Harm("stale", own, first.printed, what)


def _acked(delivery: _Delivery) -> str:
    name = _name(delivery.message)
    if delivery.act == "auto-ack":
        return f"got {name} with automatic acks"
    return f"acked {name} before it had finished it"


def _name(message: conduct.MessageName) -> str:
    key, seq = message
    return f"message {seq}" + f" of key '{key}'" * bool(key)
