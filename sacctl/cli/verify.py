from typing import Annotated

import typer

from sacctl.base.errors import BadUsage
from sacctl.cli.options import Json
from sacctl.cli.terminal import console, show_json

EXIT_CODES = {"ok": 0, "broken": 1, "unknown": 5}


def verify(
    logs: Annotated[
        list[str],
        typer.Argument(
            metavar="LOG", help="The logs of every consumer, and any --events files. - is stdin."
        ),
    ],
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail if a message was handled twice.")
    ] = False,
    seq: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD", help="The header or JSON field that numbers an application's messages."
        ),
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD",
            help="The field within which those numbers count up, such as an account's id. "
            "Repeat it for several.",
        ),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD",
            help="Read an application's own JSON logs, which have their time in this field.",
        ),
    ] = None,
    consumer: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD",
            help="With --time, the field that names the consumer.  [default: the pod or file]",
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE",
            help="With --time, count only the lines that have this value. Repeat it for several.",
        ),
    ] = None,
    as_json: Json = False,
) -> int:
    """Check consumers' logs for lost and reordered messages.

    Logs are merged by their times, so the hosts' clocks must agree to within a failover's gap.

    \b
    Examples:
      sacctl verify a.jsonl b.jsonl
      sacctl verify *.jsonl --seq version --key account.id
      sacctl verify app-*.log --seq version --key order --time ts --consumer pod
      sacctl verify pods.log --seq version --time ts --where msg=handled
    """
    from sacctl.verify.application_logs import Fields, read_application_history
    from sacctl.verify.checker import judge
    from sacctl.verify.worker_logs import read_history

    if time is None and consumer is None and not where:
        history = read_history(logs, seq, key)
    elif seq and time:
        fields = Fields(seq, time, key, consumer, _patterns(where or []))
        history = read_application_history(logs, fields)
    else:
        raise BadUsage(
            "an application's logs need both --seq and --time",
            "Name the fields that hold each message's number and time.",
        )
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
