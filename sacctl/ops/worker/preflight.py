"""What a worker finds out before it subscribes."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from time import monotonic

from sacctl.broker.control import Asker
from sacctl.broker.link import Link
from sacctl.core.control import Ask
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BadUsage, CannotTell
from sacctl.core.evidence import ROW_LAG
from sacctl.core.hazards import delivery_limit
from sacctl.core.queues import DRILL_PREFIX, Queue, Target, not_sac_error, parked_name
from sacctl.core.text import Say
from sacctl.ops.locate import find_target, settings_of, statistics_of
from sacctl.ops.worker.options import Options

PRIMARY_GRACE = 3.0
DEFAULT_CONSUMER_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Job:
    target: Target
    queues: list[Queue]
    """A queue whose settings cannot be read has no type here."""

    @property
    def disconnected_timeout(self) -> float | None:
        limits = [queue.setting("consumer-disconnected-timeout") for queue in self.queues]
        return min((limit / 1000 for limit in limits if limit is not None), default=None)


async def inspect(broker: Broker, link: Link, options: Options, known: Job | None) -> Job:
    """Refuse a queue on which a standby would steal messages. `known` is from an earlier look."""
    target = known.target if known else await find_target(broker, link, options.name)
    settings = await settings_of(broker, link, target.queues)
    on_trial = options.drill_mode != "sac" and target.name.startswith(DRILL_PREFIX)
    queues = []
    for index, (name, queue) in enumerate(zip(target.queues, settings, strict=True)):
        if queue and not queue.is_sac and not on_trial:
            raise not_sac_error(name, (await link.counts(name)).consumers)
        if not (queue or known or options.assume_sac):
            raise CannotTell(
                f"cannot tell whether '{name}' is a single-active-consumer queue",
                "That needs the management API, or the configure permission on the queue.",
                "If you are sure that it is, give --assume-sac.",
            )
        queues.append(queue or (known.queues[index] if known else Queue(name, broker.vhost)))
    return Job(target, queues)


def check_safety(job: Job, link: Link, options: Options, say: Say) -> None:
    if options.park:
        for queue in job.queues:
            parked_name(queue.name)
    for queue in job.queues:
        if finding := delivery_limit(queue, link.version):
            cause, fix = f"on '{queue.name}', {finding.message}", f"To mend it: {finding.fix}"
            if options.max_attempts is not None and not options.park:
                raise BadUsage(
                    f"--on-failure stop is refused: {cause}",
                    "Restarts would use it up. Use --on-failure park, or no --max-attempts.",
                    fix,
                )
            say(f"warning: {cause}. {fix}")
            return


async def wait_for_primary(link: Link, target: Target) -> bool:
    """True if somebody is on every queue before the grace is over."""
    deadline = monotonic() + PRIMARY_GRACE
    for queue in target.queues:
        while not (await link.counts(queue)).consumers:
            if monotonic() >= deadline:
                return False
            await asyncio.sleep(0.05)
    return True


async def choose_prefetch(
    broker: Broker, link: Link, job: Job, options: Options, asker: Asker | None, say: Say
) -> int:
    """On a quorum queue, a chain of failovers reorders unless all use one prefetch."""
    queue, own = job.queues[0], options.prefetch
    if queue.type == "classic" or not (await link.counts(queue.name)).consumers:
        return own or 1
    theirs = await _prefetch_of_others(broker, link, queue, options, asker)
    if theirs is None:
        if own is None:
            say("warning: cannot learn the other consumers' prefetch; using 1")
        return own or 1
    if own is not None and own != theirs:
        say(
            f"warning: --prefetch {own} differs from the other consumers' {theirs or 'unlimited'}; "
            "on a quorum queue that can reorder messages in a chain of failovers"
        )
    return theirs if own is None else own


async def _prefetch_of_others(
    broker: Broker, link: Link, queue: Queue, options: Options, asker: Asker | None
) -> int | None:
    if asker:
        topics = {options.name, *queue.topics}
        answers = await asker.ask(topics, Ask(), None, 0.15)
        if found := Counter(a.report.prefetch for a in answers if a.seat(queue.name)):
            return found.most_common(1)[0][0]
    deadline = monotonic() + ROW_LAG
    while True:
        listed = await statistics_of(broker, link, (queue.name,))
        rows = listed[0].rows if listed else None
        if rows:
            return max(rows, key=lambda row: row.flagged).prefetch
        if rows is None or monotonic() >= deadline:
            return None
        if not (await link.counts(queue.name)).consumers:
            return options.prefetch or 1
        await asyncio.sleep(0.25)


def consumer_timeout(queue: Queue) -> float:
    milliseconds = queue.setting("consumer-timeout")
    return DEFAULT_CONSUMER_TIMEOUT if milliseconds is None else milliseconds / 1000
