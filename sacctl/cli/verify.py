from typing import Annotated

import typer

from sacctl.cli.options import Json
from sacctl.cli.terminal import console, show_json
from sacctl.core.errors import BadUsage

EXIT_CODES = {"ok": 0, "broken": 1, "unknown": 5}


def verify(
    logs: Annotated[
        list[str], typer.Argument(metavar="LOG", help="Every consumer's log and events.")
    ],
    strict: Annotated[bool, typer.Option("--strict", help="Fail repeats too.")] = False,
    seq: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The header or JSON field that counts up.")
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="The field that names the entity. Repeatable."),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="Judge an application's own JSON logs, by this time."),
    ] = None,
    consumer: Annotated[
        str | None, typer.Option(metavar="FIELD", help="With --time.  [default: the pod or file]")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUE", help="With --time: only such lines. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> int:
    """Judge logs for loss, reordering, repeats and overlap.

    Logs are merged by their times, so the hosts' clocks must agree to within a failover's gap.

    \b
    Examples:
      sacctl verify a.jsonl b.jsonl
      sacctl verify *.jsonl --seq version --key account.id
      sacctl verify app-*.log --seq version --key order --time ts --consumer pod
      sacctl verify pods.log --seq version --time ts --where msg=handled
    """
    from sacctl.core.checker import judge
    from sacctl.ops.application_logs import Fields, read_application_history
    from sacctl.ops.verify import read_history

    if time is None and consumer is None and not where:
        history = read_history(logs, seq, key)
    elif seq and time:
        fields = Fields(seq, time, key, consumer, _patterns(where or []))
        history = read_application_history(logs, fields)
    else:
        raise BadUsage("an application's logs need both --seq and --time", "Name those fields.")
    judgement = judge(history, strict, all_numbered=bool(seq or key))
    if as_json:
        show_json(judgement)
    else:
        from sacctl.cli.verdict_view import verification_view

        console().print(verification_view(judgement, history, bool(seq)), crop=False)
    return EXIT_CODES[judgement.verdict]


def _patterns(conditions: list[str]) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for condition in conditions:
        name, equals, pattern = condition.partition("=")
        if not (name and equals):
            raise BadUsage(f"--where {condition} is not FIELD=VALUE", "Try --where msg=handled.")
        patterns.setdefault(name, []).append(pattern)
    return patterns
