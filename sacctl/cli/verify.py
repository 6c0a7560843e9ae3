from sacctl.base.errors import BadUsage
from sacctl.base.options import REQUIRED, argument, option
from sacctl.cli.options import JSON
from sacctl.cli.terminal import console, show_json

EXIT_CODES = {"ok": 0, "broken": 1, "unknown": 5}


def verify(
    logs: list[str] = argument(
        REQUIRED, "LOG", "The logs of every consumer, and any --events files. - is stdin."
    ),
    strict: bool = option(False, "Also fail if a message was handled twice."),
    seq: str | None = option(
        None, "The header or JSON field that numbers an application's messages.", metavar="FIELD"
    ),
    key: tuple[str, ...] = option(
        (),
        "The field within which those numbers count up, such as an account's id. "
        "Repeat it for several.",
        metavar="FIELD",
    ),
    time: str | None = option(
        None,
        "Read an application's own JSON logs, which have their time in this field.",
        metavar="FIELD",
    ),
    consumer: str | None = option(
        None,
        "With --time, the field that names the consumer.  [default: the pod or file]",
        metavar="FIELD",
    ),
    where: tuple[str, ...] = option(
        (),
        "With --time, count only the lines that have this value. Repeat it for several.",
        metavar="FIELD=VALUE",
    ),
    as_json: bool = JSON,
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
        fields = Fields(seq, time, key, consumer, _patterns(where))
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


def _patterns(conditions: tuple[str, ...]) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for condition in conditions:
        name, equals, pattern = condition.partition("=")
        if not (name and equals):
            raise BadUsage(f"--where {condition} is not FIELD=VALUE", "Try --where msg=handled.")
        patterns.setdefault(name, []).append(pattern)
    return patterns
