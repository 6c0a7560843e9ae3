import json
from datetime import UTC, datetime, timedelta, timezone

import pytest

from sacctl.base.errors import BadUsage
from sacctl.verify.application_logs import Fields, read_application_history
from sacctl.verify.checker import judge

TIMES = {
    "seconds": lambda at: at,
    "milliseconds": lambda at: int(at * 1000),
    "text": lambda at: str(int(at * 1000)),
    "utc": lambda at: datetime.fromtimestamp(at, UTC).isoformat().replace("+00:00", "Z"),
    "offset": lambda at: datetime.fromtimestamp(at, timezone(timedelta(hours=-5))).isoformat(),
}
SAVED = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "truncated": lambda text: bytes(300) + text.encode(),
    "chatty": lambda text: f'Starting\n{{"msg": "up"}}\n{text}  at Main.java:3\n'.encode(),
    "wrapped": lambda text: "".join(
        f'{{trace=1}} {{"cut": [{line[:-1]}, "x": NaN}}\x1b[0m\n' for line in text.splitlines()
    ).encode(),
    "collected": lambda text: "".join(f"pod-1 | {line}\n" for line in text.splitlines()).encode(),
}


def verdict(folder, handled, time="seconds", saved="clean"):
    """`handled` reads like "a1 a2 b3": who, and which version. Consumer b logs seconds."""
    lines = {"a": "", "b": ""}
    for step, (who, version) in enumerate(handled.split()):
        at = TIMES[time if who == "a" else "seconds"](1.8e9 + step / 4)
        lines[who] += json.dumps({"ts": at, "order": {"id": 7, "v": int(version)}}) + "\n"
    for who, text in lines.items():
        (folder / who).write_bytes(SAVED[saved](text))
    paths = [str(folder / who) for who in lines]
    return judge(read_application_history(paths, Fields("order.v", "ts", ["order.id"])))


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("time", TIMES)
def test_every_form_gives_the_same_verdicts(tmp_path, time, saved):
    good = verdict(tmp_path, "a1 a2 a3 b2 b3 b4 a5 a5 a6", time, saved)
    assert (good.verdict, good.messages, len(good.failovers)) == ("ok", 6, 2)
    assert verdict(tmp_path, "a1 b3 a2 b4", time, saved).reordered == 1
    assert verdict(tmp_path, "a1 a2 b4", time, saved).lost == 1


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (None, "is missing"),
        ("noon", "not a time"),
        (1e308, "not a time"),
        ("2027-01-01 10:00", "zone"),
    ],
)
def test_a_time_that_cannot_be_placed_is_named(tmp_path, second, cause):
    (tmp_path / "log").write_text(f'{{"n": 1, "ts": 5}}\n{json.dumps({"n": 2, "ts": second})}')
    with pytest.raises(BadUsage, match=f"log:2.*{cause}"):
        read_application_history([str(tmp_path / "log")], Fields("n", "ts"))


def test_a_log_that_is_newest_first_is_turned_round(tmp_path):
    (tmp_path / "log").write_text("".join(f'{{"n": {n}, "ts": {n}}}\n' for n in (3, 2, 1)))
    result = judge(read_application_history([str(tmp_path / "log")], Fields("n", "ts")))
    assert (result.verdict, result.messages) == ("ok", 3)


def test_a_damaged_record_is_not_skipped(tmp_path):
    (tmp_path / "log").write_text('{"n": null, "ts": 1}\n{"n": 2, "ts": 2,}')
    with pytest.raises(BadUsage, match="log:2 is not valid"):
        read_application_history([str(tmp_path / "log")], Fields("n", "ts"))


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("ts=2 msg=handled n=3", "not JSON"),
        ('{"__REALTIME_TIMESTAMP": "2", "MESSAGE": null}', "--all"),
    ],
)
def test_a_last_record_in_another_form_is_not_skipped(tmp_path, last, cause):
    (tmp_path / "log").write_text(f'starting with n=9\n{{"n": 1, "ts": 1}}\n{last}')
    with pytest.raises(BadUsage, match="log:3") as refusal:
        read_application_history([str(tmp_path / "log")], Fields("n", "ts"))
    assert cause in f"{refusal.value} {refusal.value.advice}"
