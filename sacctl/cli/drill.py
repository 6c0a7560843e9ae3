import secrets
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

from sacctl.base.options import option
from sacctl.base.text import counted, shell_line
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON
from sacctl.cli.parsing import those_set, with_group
from sacctl.cli.terminal import console, run, say, show, show_json, text
from sacctl.cli.verify import EXIT_CODES
from sacctl.drill.plan import Mode, Setup
from sacctl.host.programs import require_linux
from sacctl.rabbit.endpoints import Broker

if TYPE_CHECKING:
    from sacctl.drill.report import DrillReport, DrillResult, Progress


@with_broker
@with_group("chosen", Setup, those_set)
def drill(
    broker: Broker,
    chosen: dict[str, Any],
    compare: bool = option(False, "Run the same load in all three modes, and compare them."),
    as_json: bool = JSON,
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

    chosen.setdefault("seed", secrets.randbelow(1_000_000))
    setup = Setup(**chosen)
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


def _run(broker: Broker, setup: Setup) -> "DrillResult":
    from sacctl.drill import run as operation

    with _progress(setup) as on_progress:
        return run(operation.drill(broker, setup, on_progress))


def _compare(broker: Broker, setup: Setup, as_json: bool) -> int:
    from sacctl.cli.verdict_view import comparison_view

    # The strictest mode goes first, so that a wrong option is found before any work.
    reports = [
        _run(broker, replace(setup, mode=mode, rounds=setup.rounds or 0)).report
        for mode in get_args(Mode)[::-1]
    ]
    exclusive, competing, sac = reports
    if competing.logs and competing.verdict == "broken":
        shutil.rmtree(competing.logs)
        competing.logs = None
    if as_json:
        show_json({"verdict": sac.verdict, "modes": [competing, exclusive, sac]})
    else:
        console().print(comparison_view([competing, exclusive, sac]))
    say(*(f"The logs of {each.mode} are kept in {each.logs}" for each in reports if each.logs))
    unknown = any(report.verdict == "unknown" for report in reports)
    return EXIT_CODES["unknown" if unknown and sac.verdict == "ok" else sac.verdict]


def _command_line(setup: Setup) -> str:
    """Rebuild the drill's command from the setup, because argv may hold a password."""
    words, defaults = ["sacctl", "drill", "--seed", str(setup.seed)], vars(Setup(seed=setup.seed))
    for name, value in vars(setup).items():
        if name == "faults":
            words += [word for fault in value for word in ("--fault", fault)]
        elif value != defaults[name]:
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(str(value))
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
