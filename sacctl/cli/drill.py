import secrets
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sacctl.base.errors import BadUsage
from sacctl.base.text import counted, shell_line
from sacctl.cli.connection import with_broker
from sacctl.cli.options import Json
from sacctl.cli.parsing import duration
from sacctl.cli.terminal import console, run, say, show, show_json, text
from sacctl.cli.verify import EXIT_CODES
from sacctl.drill.plan import FAULTS, MODES, Setup
from sacctl.host.programs import require_linux
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import MOST_PARTITIONS

if TYPE_CHECKING:
    from sacctl.drill.report import DrillReport, Outcome, Progress


@with_broker
def drill(
    broker: Broker,
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            autocompletion=lambda: list(FAULTS),
            help=f"Inject this fault. Repeat it for several of: {', '.join(FAULTS)}.  [default: "
            "all that apply, but the last three]",
        ),
    ] = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=0, max=100_000, help="Inject this many faults in all.  [default: each fault twice]"
        ),
    ] = None,
    type: Annotated[
        Literal["classic", "quorum"], typer.Option(help="The queue's type.")
    ] = "classic",
    mode: Annotated[
        Literal["sac", "competing", "exclusive"],
        typer.Option(
            help="How the workers subscribe. The last two run without faults, for comparison."
        ),
    ] = "sac",
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Run the same load in all three modes, and compare them."),
    ] = False,
    worker: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="Drill the consumer that this command starts, in place of sacctl's worker.",
        ),
    ] = None,
    workers: Annotated[int, typer.Option(min=2, max=32, help="How many consumers to run.")] = 3,
    partitions: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_PARTITIONS, help="Drill a group of this many partitions."),
    ] = None,
    prefetch: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Give the workers this --prefetch."),
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, max=64, help="Give the workers this --parallel.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Give the workers this --batch.")
    ] = None,
    warm: Annotated[bool, typer.Option("--warm", help="Give the workers --warm.")] = False,
    post: Annotated[
        bool,
        typer.Option(
            "--post", help="Have the workers post to an HTTP service that the drill runs."
        ),
    ] = False,
    hold: Annotated[
        bool,
        typer.Option(
            "--hold",
            help="Give the workers --hold, and make keys fail and recover during the faults. "
            "With --post some are throttled, and with --parallel one is slow.",
        ),
    ] = False,
    heartbeat: Annotated[
        int, typer.Option(min=1, max=60, help="The workers' heartbeat, in seconds.")
    ] = 2,
    work: Annotated[float, duration("How long the workers' handlers take for a message.")] = 0.002,
    messages: Annotated[
        int, typer.Option(min=0, help="Go on until at least this many messages are handled.")
    ] = 0,
    max_gap: Annotated[
        float | None, duration("Fail the drill if a failover takes longer than this.")
    ] = None,
    latency: Annotated[
        float, duration("Delay the workers' traffic by this long in each direction.")
    ] = 0,
    app_defaults: Annotated[
        bool,
        typer.Option(
            "--app-defaults",
            help="Declare the queue as applications do, without sacctl's extra arguments.",
        ),
    ] = False,
    consumer_timeout: Annotated[
        float | None, duration("Give the queue this consumer timeout.", True)
    ] = None,
    fail_for: Annotated[
        float | None,
        duration("Make a message fail before each fault, and for this long after it.", True),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Repeat the faults of the drill that had this seed.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Prove that order survives failure. It breaks real workers on a temporary queue.

    \b
    Examples:
      sacctl sandbox -- sacctl drill
      sacctl drill --type quorum --fault kill --fault cut --rounds 10
      sacctl drill --type quorum --fault peek --fail-for 1s --prefetch 5
      sacctl drill --batch 20 --parallel 4 --post
      sacctl drill --hold --type quorum
      sacctl drill --worker 'python my_consumer.py'
      sacctl drill --compare
    """
    require_linux("a drill")
    from sacctl.cli.verdict_view import drill_view

    for name in fault or []:
        if name not in FAULTS:
            raise BadUsage(f"there is no fault '{name}'", f"The faults are: {', '.join(FAULTS)}")
    setup = Setup(
        seed=secrets.randbelow(1_000_000) if seed is None else seed,
        faults=tuple(fault or ()),
        rounds=rounds,
        type=type,
        mode=mode,
        worker=_words(worker),
        workers=workers,
        partitions=partitions,
        prefetch=prefetch,
        parallel=parallel,
        heartbeat=heartbeat,
        work=work,
        messages=messages,
        max_gap=max_gap,
        latency=latency,
        app_defaults=app_defaults,
        consumer_timeout=consumer_timeout,
        fail_for=fail_for,
        batch=batch,
        warm=warm,
        post=post,
        hold=hold,
    )
    if compare:
        return _compare(broker, setup, as_json)
    outcome = _run(broker, setup)
    if as_json:
        show_json(outcome.report)
    else:
        console().print(drill_view(outcome), crop=False)
        show(*_conditions(outcome.report))
    if outcome.report.logs:
        say(f"The logs are kept in {outcome.report.logs}")
        say(f"To repeat this drill: {_command_line(setup)}")
    return EXIT_CODES[outcome.report.verdict]


def _conditions(report: "DrillReport") -> Iterator[str]:
    """Describe what the workers were really up against, which the plan alone does not settle."""
    if report.peeks_started:
        numbers = [str(n) for n, each in enumerate(report.rounds, 1) if each.peeked]
        which = f", in round{'s' * (len(numbers) > 1)} {', '.join(numbers)}" * bool(numbers)
        yield f"Peeks that ran: {report.peeks_run:,} of {report.peeks_started:,}{which}."
        refusals = Counter(filter(None, (each.peek_refusal for each in report.rounds)))
        for refusal, times in refusals.most_common(3):
            yield f"  {times:,} refused or gave up: {refusal}"
    if report.keys_held is not None:
        rounds = report.rounds
        yield f"Keys that were held: {report.keys_held:,}. Resumed: {report.keys_resumed:,}."
        yield (
            f"  Of {counted(len(rounds), 'fault')}, "
            f"{sum(bool(each.keys_held) for each in rounds):,} met a held key, "
            f"{sum(bool(each.keys_resuming) for each in rounds):,} a resuming one, and "
            f"{sum(bool(each.during_move) for each in rounds):,} began during a move."
        )
        for kind, needs, counts in (
            ("throttled", "--post", [each.keys_throttled for each in rounds]),
            ("slow", "--parallel 2 or more, and no --batch", [each.keys_slow for each in rounds]),
        ):
            if None in counts:
                yield f"  No key was made {kind}: that needs {needs}."
            elif counts:
                yield f"  {sum(map(bool, counts)):,} met a held key that was {kind}."
    if (purged := report.purged) and purged.passed is not None:
        end = "A worker passed them" if purged.passed else "None was passed, and all were put back"
        yield f"Held messages that were purged: {purged.messages:,}. {end}."
    if report.failed_attempts:
        yield f"Attempts that were made to fail: {report.failed_attempts:,}."
    if report.failed_batches or report.partial_batches:
        yield (
            f"Batches that failed as a whole: {report.failed_batches:,}. "
            f"Answered with ok K: {report.partial_batches:,}."
        )
    if report.requests_left_open is not None:
        left_open = report.requests_left_open
        yield f"Requests of a frozen worker that went on beside its successor: {left_open:,}."
        yield "  They are not counted as overlaps, as sacctl cannot stop a service."
    if report.most_returns > 1:
        yield f"The most returns of one message: {report.most_returns:,}."
    if report.limit_lifted:
        yield "The workers stopped short of the delivery limit, and the drill lifted it."


def _words(command: str | None) -> tuple[str, ...]:
    try:
        words = () if command is None else tuple(shlex.split(command))
    except ValueError as error:
        raise BadUsage(
            f"--worker cannot be split into words: {error}", "Check its quotes."
        ) from None
    if command is not None and not words:
        raise BadUsage("--worker is empty", "Give the command that starts your consumer.")
    return words


def _run(broker: Broker, setup: Setup) -> "Outcome":
    from sacctl.drill import run as operation

    with _progress(setup) as on_progress:
        return run(operation.drill(broker, setup, on_progress))


def _compare(broker: Broker, setup: Setup, as_json: bool) -> int:
    from sacctl.cli.verdict_view import comparison_view

    # The strictest mode goes first, so that a wrong option is found before any work.
    reports = [
        _run(broker, replace(setup, mode=mode, rounds=setup.rounds or 0)).report
        for mode in MODES[::-1]
    ]
    exclusive, competing, sac = reports
    if competing.logs and competing.verdict == "broken":
        shutil.rmtree(competing.logs)
        competing.logs = None
    if as_json:
        show_json({"verdict": sac.verdict, "modes": [competing, exclusive, sac]})
    else:
        console().print(comparison_view([competing, exclusive, sac]))
    unknown = any(report.verdict == "unknown" for report in reports)
    return EXIT_CODES["unknown" if unknown and sac.verdict == "ok" else sac.verdict]


def _command_line(setup: Setup) -> str:
    """Rebuild the drill's command from the setup, because argv may hold a password."""
    words, defaults = ["sacctl", "drill", "--seed", str(setup.seed)], vars(Setup(setup.seed))
    for name, value in vars(setup).items():
        if name == "faults":
            words += [word for fault in value for word in ("--fault", fault)]
        elif value != defaults[name]:
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(shlex.join(value) if name == "worker" else str(value))
    return shell_line(*words)


@contextmanager
def _progress(setup: Setup) -> "Iterator[Callable[[Progress], None]]":
    def heading(progress: "Progress") -> str:
        return f"round {progress.round} of {progress.rounds}" if progress.round else setup.mode

    if sys.stderr.isatty():
        with console(stderr=True).status("starting") as spinner:
            yield lambda p: spinner.update(
                text((heading(p), "bold"), f"  {p.stage}  ", (f"{p.handled:,} handled", "dim"))
            )
        return
    told = {"working", "recovering", "lining up", "holding keys"}

    def tell(progress: "Progress") -> None:
        line = f"{heading(progress)}: {progress.stage}"
        if not told & {line, progress.stage}:
            told.add(line)
            say(line)

    yield tell
