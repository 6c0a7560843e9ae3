from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from sacctl.base.errors import AnswerIsNo, BadUsage, SacctlError
from sacctl.base.options import option
from sacctl.base.text import Dialogue, counted
from sacctl.cli.connection import with_broker
from sacctl.cli.options import DRY_RUN, JSON, QUEUE, YES, at_most_one, queue_name
from sacctl.cli.terminal import asking_unless, progress, run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.hazards import delivery_limit
from sacctl.rabbit.origins import FAILED
from sacctl.rabbit.queues import PARKED_SUFFIX, check_name

if TYPE_CHECKING:
    from sacctl.messages.replay import ReplayPlan
    from sacctl.messages.transfer import TransferCounts

_LATE = "behind the messages that were published later."
_MOST_ORIGINS = 20


@with_broker
def replay(
    broker: Broker,
    queue: str | None = QUEUE,
    source: str | None = option(
        None,
        "Send back the dead letters in this queue, in place of parked messages.",
        flag="--from",
        metavar="QUEUE",
    ),
    died_on: tuple[str, ...] = option(
        (), "With --from, also send the messages that died on this other queue.", metavar="QUEUE"
    ),
    count: int | None = option(None, "Send only the first N messages.", min=1),
    unknown_origin: bool = option(
        False, "With --from, also send the messages that do not show which queue they came from."
    ),
    identities: tuple[str, ...] = option(
        (),
        "Send only the message with this id, as peek shows it. Repeat it for several.",
        flag="--id",
        metavar="ID",
    ),
    force: bool = option(
        False, "Send them even if the queue is blocked, their key is held, or they may expire."
    ),
    dry_run: bool = DRY_RUN,
    yes: bool = YES,
    as_json: bool = JSON,
) -> None:
    """Send parked messages or dead letters back. They go to the tail of their queue.

    \b
    Examples:
      sacctl replay orders
      sacctl replay orders --id 4711 --yes
      sacctl replay orders --from orders.dlq --dry-run
    """
    from sacctl.messages import replay as operation
    from sacctl.messages.transfer import TransferCounts

    name = queue_name(queue)
    at_most_one(count=count, id=identities)
    if source is None and name.endswith(PARKED_SUFFIX):
        cause = "replay takes the name of the queue that they came from"
        raise BadUsage(cause, f"Give '{name.removesuffix(PARKED_SUFFIX)}'.")
    if (died_on or unknown_origin) and source is None:
        option = "--died-on" if died_on else "--unknown-origin"
        raise BadUsage(f"{option} is only for dead letters", "Name their queue with --from.")
    user = Dialogue(say, asking_unless(yes, dry_run))
    source = None if source is None else check_name(source)
    identities = tuple(dict.fromkeys(identities))
    request = operation.ReplayRequest(
        name, source, died_on, count, identities, dry_run, force, unknown_origin
    )
    tally, sees_all = TransferCounts(), dry_run or not (count or identities)

    async def go() -> "ReplayPlan":
        plan = await operation.make_plan(broker, request, say)
        say(*_plan_lines(plan))
        if not plan.waiting or (dry_run and source is None):
            return plan
        if user.confirm:
            await operation.confirm_plan(broker, plan, _origin_lines, user)
        with progress("looked at" if dry_run else "replayed") as show_done:
            show_done(0, whole := plan.waiting if sees_all else request.most(plan.waiting))
            tally.on_change = lambda now: show_done(now.moved + now.passed * sees_all, whole)
            await operation.replay(broker, plan, tally, only_look=dry_run)
        return plan

    try:
        plan = run(go())
        operation.require_none_kept_back(plan)
        _require_complete(plan, tally)
    except SacctlError as error:
        if tally.moved:
            rest = f"The rest stay {f'in {source!r}' if source else 'parked'}."
            error.advice = f"Replayed so far: {tally.moved:,}. {rest}", *error.advice
        raise
    if as_json:
        show_json(_document(plan, tally))
    else:
        show(*_result_lines(plan, tally))


def _plan_lines(plan: "ReplayPlan") -> Iterator[str]:
    request = plan.request
    for backlog, _ in plan.backlogs:
        yield f"'{backlog.name}' holds {counted(backlog.waiting, 'message')}"
    if not plan.waiting:
        return
    which = counted(request.most(plan.waiting), "message")
    if request.identities:
        noun = "messages" if len(request.identities) > 1 else "message"
        which = f"{noun} {_quoted(request.identities)}"
    elif request.source:
        which = f"up to {which}"
    yield f"Plan: send {which} back to the tail of '{request.queue}', behind later ones."
    if not request.force and plan.has_held_keys:
        yield "That queue has held keys. Messages that may belong to one of them are not sent."
    if request.source:
        names = [request.queue, *sorted(plan.own_names - {request.queue, *plan.target.queues})]
        yield f"It sends those that came from {' or '.join(map(repr, names))}."
        if request.identities:
            yield "One of unknown origin goes too if it is named. Other queues' dead letters stay."
        elif request.unknown_origin:
            yield "Those of unknown origin go too. Other queues' dead letters stay."
        else:
            yield "Other queues' dead letters stay, and so do those of unknown origin."


def _require_complete(plan: "ReplayPlan", tally: "TransferCounts") -> None:
    request = plan.request
    if request.dry_run:
        return
    if missing := [each for each in request.identities if each not in plan.found]:
        what = f"of '{request.queue}' in '{request.source}'" if request.source else "that is parked"
        searched = f"Only the first {tally.passed:,} were searched." * tally.is_cut_short
        cause = f"no message {what} has the id {_quoted(missing)}"
        way = "`sacctl peek` shows their ids, and which queue each belongs to."
        raise AnswerIsNo(cause, searched or way, *_about_wrappers(plan))
    if request.identities:
        return
    if tally.is_cut_short:
        raise AnswerIsNo(
            f"it cannot pass more than {tally.passed:,} dead letters of other queues",
            *(_about_limit(plan, tally) or ["Send those back to their own queues first."]),
        )
    if not tally.moved and (ways := [*_about_unknown(plan), *_about_wrappers(plan)]):
        cause = f"no message in '{request.source}' can be sent to '{request.queue}' as it is"
        raise AnswerIsNo(cause, *_origin_lines(plan), *ways, *_about_limit(plan, tally))


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _about_unknown(plan: "ReplayPlan") -> list[str]:
    stays = any(not (each.queue or each.goes or each.is_wrapped) for each in plan.origins)
    way = "If those of unknown origin belong there, name them with --id, or give --unknown-origin."
    if plan.request.unknown_origin:
        way = "Those of unknown origin that stay name only other queues. --id sends one anyway."
    return [way] if stays and not plan.request.identities else []


def _about_wrappers(plan: "ReplayPlan") -> list[str]:
    own = {None, *plan.own_names}
    way = "EasyNetQ wraps a failed message in a report. Its Hosepipe tool sends the original back."
    is_theirs = (
        each.is_wrapped and each.reason == FAILED for each in plan.origins if each.queue in own
    )
    return [way] if any(is_theirs) else []


def _about_limit(plan: "ReplayPlan", tally: "TransferCounts") -> list[str]:
    finding = delivery_limit(plan.backlogs[0][0].behaviour) if tally.passed else None
    text = (
        f"It passed {counted(tally.passed, 'other dead letter')}, which counts towards the "
        "dead-letter queue's delivery limit. Before the next replay, lift that limit:"
    )
    return [text, finding.fix] if finding else []


def _document(plan: "ReplayPlan", tally: "TransferCounts") -> dict[str, object]:
    request, left = plan.request, plan.waiting - tally.moved
    document: dict[str, object] = {"queue": request.queue, "replayed": tally.moved}
    if request.source is None:
        return document | {"parked": left}
    counts = Counter[tuple[str | None, str | None]]()
    for fate, count in plan.origins.items():
        counts[fate.queue, fate.reason] += count
    origins = [{"queue": q, "reason": why, "count": n} for (q, why), n in counts.most_common()]
    return document | {"from": request.source, "left": left, "origins": origins}


def _result_lines(plan: "ReplayPlan", tally: "TransferCounts") -> Iterator[str]:
    request = plan.request
    if not plan.waiting:
        source = request.source
        yield f"'{source}' is empty." if source else f"Nothing is parked for '{request.queue}'."
        return
    if request.source:
        yield from _origin_lines(plan)
    if request.dry_run:
        yield "This is a dry run, so nothing was changed."
    elif tally.moved:
        yield f"Replayed {counted(tally.moved, 'message')} to '{request.queue}', {_LATE}"
    else:
        yield f"Nothing was replayed, as no message came from '{request.queue}'."
        yield "To send it those of another queue, name that one with --died-on."
    yield from (*_about_unknown(plan), *_about_wrappers(plan), *_about_limit(plan, tally))


def _origin_lines(plan: "ReplayPlan") -> Iterator[str]:
    seen = plan.origins.total()
    yield f"Of the {'first ' * (seen < plan.waiting)}{seen:,}:"
    for fate, count in plan.origins.most_common(_MOST_ORIGINS):
        what = f"{fate.reason} on '{fate.queue}'" if fate.queue else "of unknown origin"
        what += ", but not as they were published" * fate.is_wrapped
        yield f"  {count:>7,}  {what}{'' if fate.goes else ', which stay'}"
    if len(plan.origins) > _MOST_ORIGINS:
        yield "  ... --json has all of them"
