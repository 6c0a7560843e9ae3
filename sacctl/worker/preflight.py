"""What a worker finds out before it subscribes, and what it refuses."""

import asyncio
import resource
from dataclasses import dataclass, replace

from sacctl.base.errors import BadUsage, CannotTell, Unknown, Unreachable, WrongKind
from sacctl.base.text import Say, counted, warning
from sacctl.broker.copier import not_ours_error
from sacctl.broker.gateway import Gateway, settings_by_redeclaring, type_by_subscribing
from sacctl.broker.locate import find_target
from sacctl.broker.markers import is_closed, may_be_closed, read_mark
from sacctl.host.clock import monotonic
from sacctl.host.loop import together
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.hazards import delivery_limit, hazards
from sacctl.rabbit.queues import (
    Queue,
    Target,
    check_name,
    held_name,
    not_sac_error,
    parked_name,
    refuse_stream,
)
from sacctl.rabbit.statistics import Statistics
from sacctl.worker.logic.events import Inspection
from sacctl.worker.logic.lease import SHORTEST_TERM
from sacctl.worker.logic.options import Options

PRIMARY_GRACE = 3.0
SPARE_FILES, FILES_PER_HANDLER = 64, 3
"""A handler needs two pipes, or files for a body and its headers, and gets one to spare."""
FILES_PER_REQUEST = 2
"""A request needs its connection, and one more file for a closing connection or a DNS lookup."""


@dataclass(frozen=True)
class Queues:
    """The queues that a worker serves."""

    target: Target
    behaviours: list[Behaviour]
    statistics: list[Statistics]
    """There is an entry for every queue, or the list is empty."""
    may_be_closed: bool
    """Whether an exchange has the first queue's name, which is how a migration closes it."""

    @property
    def topics(self) -> list[str]:
        """The names under which other workers of these queues may be reached."""
        names = (topic for each in self.behaviours for topic in each.queue.topics)
        return sorted({self.target.name, *names})

    @property
    def listed_active(self) -> dict[str, str]:
        """The tag of each queue's active consumer, according to the management API.

        One that has gone may still be flagged, without a connection, so prefer one that has one.
        """
        return {
            each.queue.name: max(flagged, key=lambda row: bool(row.connection)).tag
            for each in self.statistics
            if (flagged := [row for row in each.rows or [] if row.flagged])
        }

    def lease_term(self, heartbeat: int) -> float:
        term = min(each.lease_term(heartbeat) for each in self.behaviours)
        if term < SHORTEST_TERM:
            raise WrongKind(
                f"'{self.target.name}' replaces a lost consumer sooner than a worker can stop",
                "Its consumer-disconnected-timeout has to be 500 ms or more.",
            )
        return term


async def listed_or_none(gateway: Gateway, queues: tuple[str, ...]) -> list[Statistics]:
    """The API's statistics, or an empty list if it cannot tell. A worker can do without them."""
    listed = await gateway.statistics(queues)
    return [] if isinstance(listed, Unknown) else listed


async def inspect(gateway: Gateway, options: Options, known: Queues | None) -> Queues:
    """Find the queues and their settings, and refuse any but SAC. `known` is the last result."""

    async def locate() -> tuple[Target, bool]:
        target = known.target if known else await find_target(gateway, options.queue)
        return target, await may_be_closed(gateway, target.queues[0])

    # Most names are a single queue's, so ask the API without waiting for `locate`.
    guess = known.target.queues if known else (options.queue,)
    (target, has_namesake), statistics = await together(locate(), listed_or_none(gateway, guess))
    if target.queues != guess:
        statistics = await listed_or_none(gateway, target.queues)
    behaviours = [
        await _behaviour(
            gateway,
            options,
            name,
            listed=statistics[index].queue if statistics else None,
            before=known.behaviours[index].queue if known else None,
        )
        for index, name in enumerate(target.queues)
    ]
    return Queues(target, behaviours, statistics, has_namesake)


async def with_marks(gateway: Gateway, queues: Queues) -> list[Inspection]:
    return [await _with_mark(gateway, behaviour) for behaviour in queues.behaviours]


async def inspect_again(gateway: Gateway, options: Options, before: Behaviour) -> Inspection:
    """Inspect a queue that may have been deleted, redeclared or given other policies since."""
    name = before.queue.name
    live = await gateway.counts(name)
    listed = next(iter(await listed_or_none(gateway, (name,))), None)
    settings = listed.queue if listed else None
    behaviour = await _behaviour(gateway, options, name, settings, before.queue)
    if before.queue.type not in (None, behaviour.queue.type):
        # Reconnect, as the lease, the prefetch and the control channel all depend on the type.
        gateway.link.abort(Unreachable(f"'{name}' is a {behaviour.queue.type} queue now"))
    ready = None if isinstance(live, Unknown) else live.ready
    has_no_returns = not isinstance(live, Unknown) and live.is_blank
    if listed and listed.unacked is not None:
        has_no_returns = listed.unacked == 0 and 0 in (listed.returned, ready)
    found = await _with_mark(gateway, behaviour)
    policy_is_old = behaviour.queue is before.queue
    return replace(found, has_no_returns=has_no_returns, policy_is_old=policy_is_old)


async def _with_mark(gateway: Gateway, behaviour: Behaviour) -> Inspection:
    if behaviour.visible_delivery_limit is None:
        return Inspection(behaviour)
    return Inspection(behaviour, await read_mark(gateway, behaviour.queue.name))


async def _behaviour(
    gateway: Gateway, options: Options, name: str, listed: Queue | None, before: Queue | None
) -> Behaviour:
    queue = listed or await settings_by_redeclaring(gateway.link, name)
    if queue:
        await _require_sac(gateway, queue)
    elif not (before or options.assume_sac):
        raise CannotTell(
            f"cannot tell whether '{name}' is a single-active-consumer queue",
            "That needs the management API, or the configure permission on the queue.",
            "If you are sure that it is, give --assume-sac.",
        )
    kind = queue.type if queue else await type_by_subscribing(gateway.link, name)
    if before and kind in (None, before.type) and not (queue and queue.policy_is_known):
        queue = before
    queue = queue or Queue(name, gateway.vhost, kind, policy_is_known=False)
    return Behaviour(queue, gateway.version)


async def _require_sac(gateway: Gateway, queue: Queue) -> None:
    refuse_stream(queue)
    if queue.holds_for:
        raise WrongKind(
            f"'{queue.name}' has the held keys of '{queue.holds_for}', whose workers resume them",
            "Run those with --hold. `sacctl peek --held` shows a key's first message.",
        )
    if not queue.is_sac:
        raise not_sac_error(queue.name, (await gateway.sure_counts(queue.name)).consumers)


async def check_held_queues(gateway: Gateway, target: Target) -> None:
    """Refuse a `QUEUE.held` that belongs to an application. Only the API can tell that."""
    for queue in target.queues:
        name = check_name(held_name(queue))
        if await gateway.exists(name):
            for each in await listed_or_none(gateway, (name,)):
                if each.queue.holds_for is None:
                    raise not_ours_error(queue)


def check_safety(queues: Queues, options: Options, say: Say) -> None:
    if options.park or options.park_on_exit or options.park_on_status:
        for name in queues.target.queues:
            parked_name(name)
    at_once = options.parallel or len(queues.behaviours)
    if options.command:
        _make_room_for_files(FILES_PER_HANDLER * at_once, counted(at_once, "handler"))
    elif options.post:
        _make_room_for_files(FILES_PER_REQUEST * at_once, counted(at_once, "request"))
    for finding in hazards(queues.behaviours[0]):
        if finding.code == "mirrored":
            say(warning(f"{finding.message}. To mend it: {finding.fix}"))
    _check_delivery_limits(queues, options, say)
    if options.hold and not queues.behaviours[0].queue.policy_is_known:
        say(warning("no key is moved aside while the management API cannot show the policies"))


def _check_delivery_limits(queues: Queues, options: Options, say: Say) -> None:
    refusal = "--on-failure stop is refused"
    advice = "Restarts would use it up. Use --on-failure park, or no --max-attempts."
    stops_at_failure = options.max_attempts is not None and not options.park
    for behaviour in queues.behaviours:
        name = behaviour.queue.name
        if isinstance(behaviour.delivery_limit, Unknown):
            if stops_at_failure:
                cause = f"'{name}' may have a delivery limit, and its policy cannot be read"
                fix = "Or check --api, and give the user the management tag."
                raise BadUsage(f"{refusal}: {cause}", advice, fix)
            if behaviour.visible_delivery_limit is not None:
                say(warning(f"'{name}' may drop a message that failovers return too often"))
                return
        elif finding := delivery_limit(behaviour):
            cause, fix = f"on '{name}', {finding.message}", f"To mend it: {finding.fix}"
            if stops_at_failure:
                raise BadUsage(f"{refusal}: {cause}", advice, fix)
            say(warning(f"{cause}. {fix}"))
            return


def _make_room_for_files(files: int, what: str) -> None:
    needed = SPARE_FILES + files
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        cause = f"running {what} needs {needed:,} open files"
        raise BadUsage(f"{cause}, and the limit is {hard:,}", "Raise `ulimit -n`, or LimitNOFILE.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


async def wait_until_open(gateway: Gateway, target: Target, is_trusted: bool, say: Say) -> None:
    """Wait while a migration keeps the queue closed. If unsure, go on only if `is_trusted`."""
    queue = target.queues[0]
    if isinstance(closed := await is_closed(gateway, queue), Unknown):
        if not is_trusted:
            raise closed.error
        say(warning(closed.cause))
    if closed is not True:
        return
    say(f"'{target.name}' is closed until its migration has drained the old queue")
    while await gateway.has_exchange(queue):
        await asyncio.sleep(0.2)


async def wait_for_primary(gateway: Gateway, target: Target) -> bool:
    """Return True if every queue has a consumer before the grace period is over."""
    deadline = monotonic() + PRIMARY_GRACE
    for queue in target.queues:
        while isinstance(live := await gateway.counts(queue), Unknown) or not live.consumers:
            if monotonic() >= deadline:
                return False
            await asyncio.sleep(0.05)
    return True
