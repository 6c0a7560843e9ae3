"""C16: an application's line counts as handled only if nothing sets it apart as a failure."""

import json
import random

import pytest

from sacctl.verify.application_logs import Fields, read_application_history
from sacctl.verify.checker import judge


@pytest.fixture
def verdict_of(tmp_path):
    def verdict_of(lines, **where):
        """One message for each line, and two pods. A string stands before the object."""
        logs = {tmp_path / "a": "", tmp_path / "b": ""}
        for n, line in enumerate(lines):
            before, fields = (line, {}) if isinstance(line, str) else ("", line)
            log = tmp_path / "ab"[2 * n // len(lines)]
            logs[log] += before + json.dumps({"n": n, "ts": n} | fields) + "\n"
        for log, text in logs.items():
            log.write_text(text)
        fields = Fields("n", "ts", where=where)
        return judge(read_application_history([str(log) for log in logs], fields))

    return verdict_of


FAILURES = [
    ({"@mt": "Order {Id}"}, {"@mt": "Order {Id}", "@l": "Error"}),
    ({"@mt": "Order {Id} handled"}, {"@mt": "Order {Id} discarded"}),
    ({"LogLevel": "Information"}, {"LogLevel": "Error"}),
    ({"level": 6, "short_message": "order"}, {"level": 3, "short_message": "order"}),
    ({"level": 30}, {"level": 40}),
    ({"log": {"level": "info"}}, {"log": {"level": "E"}}),
    ({"level": "info", "msg": "handled"}, {"level": "warn", "msg": "discarded"}),
    ({"msg": "handled"}, {"msg": "not handled"}),
    ({"msg": "handled 7"}, {"msg": "handled 7, result=failed"}),
    ({"event": "order_applied"}, {"event": "order_dropped"}),
    ({"msg": "done", "error": None}, {"msg": "done", "error": "disk full"}),
    ({"msg": "done", "errors": []}, {"msg": "done", "errors": ["disk full"]}),
    ({"msg": "done"}, {"msg": "done", "err": {"type": "IOError"}}),
    ({"msg": "done", "success": True}, {"msg": "done", "success": False}),
    ({"msg": "done", "isDropped": False}, {"msg": "done", "isDropped": True}),
    ({"msg": "done", "status": 204}, {"msg": "done", "status": 503}),
    ({"msg": "done", "fate": "kept"}, {"msg": "done", "fate": "REJECTED"}),
    ({"story": "order 7 went out"}, {"story": "order 7 was discarded"}),
    ("12:00 INFO orders: ", "12:00 WARN orders: "),
]
STRANGERS = [
    ({"msg": "Auftrag 7 verbucht"}, {"msg": "Auftrag 7 verworfen"}),
    ({"msg": "order 7 handled"}, {"msg": "order 7 will be handled"}),
    ({"msg": "订单7已处理"}, {"msg": "订单7已丢弃"}),
    ({"text": "booked order 7"}, {"text": "binned order 7"}),
    ({"msg": "end", "Outcome": "booked"}, {"msg": "end", "Outcome": "binned"}),
    ({"level": "info"}, {"level": "debug"}),
    ({"status": "booked"}, {"status": "stale"}),
    ({"msg": "end", "fate": "ok"}, {"msg": "end", "fate": "binned"}),
    ({"msg": "end", "acked": True}, {"msg": "end"}),
    ("12:00 booked ", "12:00 binned "),
]


@pytest.mark.parametrize(("good", "bad"), FAILURES + STRANGERS, ids=str)
def test_c16_a_line_of_another_kind_is_no_success(verdict_of, good, bad):
    chance = random.Random(16)
    for size in 2, 3, 30:
        lines = [good] * size
        assert verdict_of(lines).verdict == "ok"
        for at in {0, chance.randrange(size), size - 1}:
            result = verdict_of([*lines[:at], bad, *lines[at + 1 :]])
            assert result.verdict == "unknown" and "--where" in result.reason


@pytest.mark.parametrize("bad", [bad for _, bad in FAILURES], ids=str)
@pytest.mark.parametrize("size", [1, 5])
def test_c16_a_log_of_nothing_but_failures_is_no_success(verdict_of, bad, size):
    assert verdict_of([bad] * size).verdict == "unknown"


def healthy_line(chance, wording):
    who = chance.choice(["alice", "bob", "carol"])
    line = {
        "level": "info",
        "msg": wording.format(id=f"{chance.getrandbits(16):04x}", who=who, ms=chance.random()),
        "pod": chance.choice(["alpha", "beta"]),
        "customer": who,
        "event": chance.choice(["OrderCreated", "PaymentFailed"]),
        "status": chance.choice(["paid", "shipped"]),
        "timeout": 30,
    }
    optional = {"coupon": "SPRING", "note": "do not ring", "retries": 2, "error": None, "x": [1]}
    return line | dict(chance.sample(sorted(optional.items()), chance.randrange(4)))


@pytest.mark.parametrize(
    "wording",
    ["handled", "Shipped {id} to '{who}' in {ms}s", "Processed {id} for Mr {who}son", "{who}@a.de"],
)
def test_c16_a_healthy_log_may_vary_and_one_stranger_in_it_is_found(verdict_of, wording):
    chance = random.Random(wording)
    lines = [healthy_line(chance, wording) for _ in range(300)]
    assert verdict_of(lines).verdict == "ok"
    chance.choice(lines)["msg"] = "put aside"
    assert "'put aside'" in verdict_of(lines).reason


def test_c16_where_vouches_only_for_the_fields_that_it_names(verdict_of):
    lines = [{"queue": "q", "msg": "handled", "@l": level} for level in (None, "Warning", None)]
    assert verdict_of(lines, queue=["q"]).verdict == "unknown"
    assert "--where '@l=" in verdict_of(lines, msg=["handled"]).reason
    assert verdict_of(lines, **{"@l": ["null"]}).lost == 1
    assert verdict_of(lines, **{"@l": ["null", "Warning"]}).verdict == "ok"


def test_c16_the_level_may_be_the_collectors(tmp_path):
    entries = [{"severity": s, "jsonPayload": {"n": n, "ts": n}} for n, s in enumerate(["INFO", 3])]
    (tmp_path / "log").write_text(json.dumps(entries))
    history = read_application_history([str(tmp_path / "log")], Fields("n", "ts"))
    assert "'severity'" in judge(history).reason


def test_c16_a_chosen_message_leaves_the_data_free_to_vary(verdict_of):
    lines = [{"msg": "handled", "status": status} for status in ("paid", "shipped", "failed")]
    assert verdict_of(lines[:2], msg=["handled"]).verdict == "ok"
    assert "'status' is 'failed'" in verdict_of(lines, msg=["handled"]).reason


def test_c16_case_and_the_coding_of_accents_make_no_other_kind(verdict_of):
    lines = [{"msg": word} for word in ("trait\u00e9", "Traite\u0301", "rejet\u00e9")]
    assert verdict_of(lines[:2]).verdict == "ok"
    assert verdict_of(lines).verdict == "unknown"
