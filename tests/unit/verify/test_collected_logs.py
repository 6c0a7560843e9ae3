import csv
import io
import json
import random
from datetime import UTC, datetime

import pytest

from sacctl.base.errors import BadUsage
from sacctl.verify.application_logs import Fields, read_application_history
from sacctl.verify.checker import judge
from sacctl.verify.worker_logs import read_history
from tests.integration.harness.commands import run


def compact(value):
    return json.dumps(value, separators=",:")


def iso(at):
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def theirs(who, n, at):
    return {"ts": at, "msg": "handled", "n": n}


def ours(who, n, at):
    record = {"v": 1, "queue": "q", "consumer": who, "started": at, "finished": at + 0.1}
    return record | {"redelivered": True, "run": "r", "seq": n}


def rows_of(handled, record=theirs):
    """`handled` reads like "a1 a2 b3". Each row is who, when, and the line."""
    steps = [(word[0], int(word[1:]), 1.8e9 + i) for i, word in enumerate(handled.split())]
    return [(who, at, compact(record(who, n, at))) for who, n, at in steps]


def each(form, order=list):
    return lambda rows: "".join(form(*row) + "\n" for row in order(rows))


def by_pod(rows):
    return sorted(rows, key=lambda row: row[0], reverse=True)


def grafana(rows):
    return [
        {"line": line, "timestamp": f"{at * 1e9:.0f}", "fields": {"pod": who} | json.loads(line)}
        for who, at, line in rows
    ]


def docker(text, at):
    return compact({"log": text, "stream": "stdout", "time": iso(at)})


def split_by_docker(who, at, line):
    long = '{"pad":"' + "x" * 16_370 + '",' + line[1:] + "\n"
    return docker(long[:16_384], at) + "\n" + docker(long[16_384:], at)


def journal(message, at):
    return compact({"__CURSOR": "s=1", "__REALTIME_TIMESTAMP": f"{at * 1e6:.0f}"} | message)


def pretty(line, prefix=""):
    return "\n".join(prefix + part for part in json.dumps(json.loads(line), indent=2).split("\n"))


FORMS = {
    "array": lambda rows: "[" + ",".join(line for *_, line in rows) + "]",
    "pretty array": lambda rows: json.dumps([json.loads(row[2]) for row in rows], indent=2),
    "array of strings": lambda rows: json.dumps([line for *_, line in rows]),
    "one line": lambda rows: "".join(line for *_, line in rows),
    "pretty": each(lambda who, at, line: pretty(line)),
    "grafana": lambda rows: compact(grafana(rows)),
    "grafana, newest first": lambda rows: json.dumps(grafana(rows[::-1]), indent=2),
    "under a key": lambda rows: json.dumps({"events": [{"message": r[2]} for r in rows]}, indent=1),
    "kubectl": each(lambda who, at, line: f"[pod/{who}/app] {line}", by_pod),
    "kubectl, times": each(lambda who, at, line: f"[pod/{who}/app] {iso(at)} {line}", by_pod),
    "kubectl, pretty": each(lambda who, at, line: pretty(line, f"[pod/{who}/app] "), by_pod),
    "compose": each(lambda who, at, line: f"\x1b[36m{who}-1  | \x1b[0m{line}", by_pod),
    "docker": each(lambda who, at, line: docker(line + "\n", at)),
    "docker, split": each(split_by_docker),
    "cri": each(
        lambda who, at, line: (
            f"{iso(at)} stdout P {line[:9]}\n{iso(at)} stderr F hm\n{iso(at)} stdout F {line[9:]}"
        )
    ),
    "journal": each(lambda who, at, line: journal({"MESSAGE": line}, at)),
    "journal, bytes": each(lambda _, at, line: journal({"MESSAGE": [27, *line.encode()]}, at)),
    "twice wrapped": each(lambda who, at, line: compact({"line": docker(line, at)}), reversed),
}


@pytest.fixture
def verdict_of(tmp_path):
    def verdict_of(text, record=theirs, time="ts", **fields):
        (log := tmp_path / "log").write_text(text)
        if record is ours:
            return judge(read_history([str(log)], None, ()))
        return judge(read_application_history([str(log)], Fields("n", time, **fields)), False, True)

    return verdict_of


def lines(*documents):
    return "".join((d if isinstance(d, str) else compact(d)) + "\n" for d in documents)


@pytest.mark.parametrize("record", [theirs, ours])
@pytest.mark.parametrize("form", FORMS)
def test_every_collector_gives_the_same_verdicts(verdict_of, form, record):
    def counts(handled):
        result = verdict_of(FORMS[form](rows_of(handled, record)), record)
        return result.verdict, result.messages, result.lost, result.reordered, result.repeated

    assert counts("a1 a2 a3 b3 b4 b5") == ("ok", 5, 0, 0, 1)
    assert counts("a1 a4 a3") == ("broken", 3, 1, 1, 0)
    assert counts("b1 a3 b2 a4") == ("broken", 4, 0, 1, 0)


@pytest.mark.parametrize(
    ("form", "fields"),
    [("kubectl", {}), ("kubectl, times", {}), ("grafana", {"consumer": "fields.pod"})],
)
def test_the_pod_is_the_consumer(verdict_of, form, fields):
    (failover,) = verdict_of(FORMS[form](rows_of("a1 a2 b3")), **fields).failovers
    assert (failover.from_, failover.to, failover.seq) == ("a", "b", 3)


@pytest.mark.parametrize(
    ("form", "time"),
    [("docker", "time"), ("kubectl, times", "time"), ("journal", "__REALTIME_TIMESTAMP")],
)
def test_the_time_may_be_the_collectors(verdict_of, form, time):
    rows = rows_of("a1 a2 b3", lambda who, n, at: {"n": n})
    assert verdict_of(FORMS[form](rows), time=time).verdict == "ok"


def test_pods_with_no_names_never_get_a_wrong_verdict(verdict_of):
    chance, verdicts = random.Random(1), set()
    for _ in range(200):
        numbers = list(range(1, 9))
        if is_broken := chance.random() < 0.5:
            at = chance.randrange(7)
            numbers[at : at + 2] = numbers[at + 1], numbers[at]
        rows = rows_of(" ".join(f"{chance.choice('abc')}{n}" for n in numbers))
        result = verdict_of(each(lambda who, at, line: line, by_pod)(rows))
        assert result.verdict != ("ok" if is_broken else "broken")
        assert result.verdict != "unknown" or "steps back at" in result.reason
        verdicts.add(result.verdict)
    assert verdicts >= {"broken", "unknown"}


def test_a_named_consumers_clock_may_be_set_back(verdict_of):
    log = lines(*({"n": n, "ts": ts, "pod": "a"} for n, ts in enumerate([5, 6, 2, 3])))
    assert verdict_of(log, consumer="pod").verdict == "ok"
    assert "log:3" in verdict_of(log).reason


def test_an_array_with_one_time_may_run_either_way(verdict_of):
    assert "newest first" in verdict_of(compact([{"n": n, "ts": 5} for n in (3, 2, 1)])).reason


@pytest.mark.parametrize(
    ("kind", "where"),
    [
        (lambda word, line: line | {"msg": word}, {"msg": ["handled"]}),
        (lambda word, line: line | {"log": {"m": f"{word} {line['n']}"}}, {"log.m": ["hand*"]}),
        (lambda word, line: line | {word: True}, {"handled": ["true"]}),
        (lambda word, line: f"12:00 {word} {compact(line)}", {"text": ["*handled"]}),
    ],
)
def test_several_kinds_of_line_need_a_choice(verdict_of, kind, where):
    words = "received", "handled", "received", "failed", "received", "handled"
    log = lines(*(kind(word, {"n": i // 2, "ts": i}) for i, word in enumerate(words)))
    assert "--where" in verdict_of(log).reason
    chosen = verdict_of(log, where=where)
    assert (chosen.verdict, chosen.lost, chosen.skipped_lines) == ("broken", 1, 4)


def test_a_true_repeat_is_one_kind_of_line(verdict_of):
    first = {"n": 1, "ts": 1, "msg": "done in 5ms", "trace": "ab12", "redelivered": False}
    again = {"n": 1, "ts": 2, "msg": "done in 1.2s", "trace": "9f-c", "redelivered": True}
    assert verdict_of(lines(first, again)).verdict == "ok"


def test_a_quoted_body_is_no_record(verdict_of):
    quoting = {"ts": 1, "body": '{"n": 9}', "parsed": {"n": 9}, "start": '{"n": 8, "a'}
    result = verdict_of(lines(quoting, {"n": 1, "ts": 2}, {"n": 2, "ts": 3}))
    assert (result.verdict, result.messages, result.skipped_lines) == ("ok", 2, 1)


def as_csv(line):
    csv.writer(out := io.StringIO()).writerow(["noon", line])
    return out.getvalue()


@pytest.mark.parametrize(
    "line",
    [
        '{"n": 7, "ts": 2, "body": "trunc',
        '{"of": {"n": 7}, "ts": 2, "body": "trunc',
        "{'n': 7, 'ts': 2}",
        'INFO {"n": 7, "ts": 2,}',
        as_csv('{"n": 7, "ts": 2}'),
    ],
)
def test_a_number_in_no_record_is_not_passed_over(verdict_of, line):
    with pytest.raises(BadUsage, match=r"log:2 (has the field 'n'|is not valid)"):
        verdict_of(lines({"n": 1, "ts": 1}, line, {"n": 2, "ts": 3}))


def test_a_kill_may_cut_a_line_anywhere(verdict_of):
    first, second, third = (line for *_, line in rows_of("a1 a2 a3"))
    for length in range(1, len(second)):
        assert verdict_of(lines(first, second[:length])).verdict == "ok"
        again = verdict_of(lines(first, second[:length], second, third))
        assert (again.verdict, again.messages) == ("ok", 3)


@pytest.mark.parametrize("record", [theirs, ours])
def test_a_line_that_a_collector_cut_is_no_loss(verdict_of, record):
    rows = rows_of("a1 a2 a3", record)
    rows[1] = (*rows[1][:2], rows[1][2][:20])
    assert "log:2 is cut off" in verdict_of(FORMS["journal"](rows), record).reason


@pytest.mark.parametrize("form", ["array", "pretty array", "grafana", "under a key"])
def test_half_a_download_is_refused(verdict_of, form):
    text = FORMS[form](rows_of("a1 a2 a3 a4 a5 a6"))
    for length in range(len(text) // 2, len(text), 7):
        with pytest.raises(BadUsage) as refusal:
            verdict_of(text[:length])
        assert refusal.value.advice == ("Download it again.",)


def test_a_message_that_journalctl_left_out_is_named(verdict_of):
    with pytest.raises(BadUsage, match="log:1 lacks its long MESSAGE"):
        verdict_of(journal({"MESSAGE": None}, 1))


@pytest.mark.parametrize("separator", ["", "\n"])
def test_size_has_a_limit(verdict_of, monkeypatch, separator):
    monkeypatch.setattr("sacctl.verify.collected_logs.LARGEST", 1000)
    elements = f",{separator}".join(compact({"n": n, "ts": n}) for n in range(100))
    with pytest.raises(BadUsage, match="a line or an object of over"):
        verdict_of(f'{{"all": [{elements}]}}')
    if separator:
        assert verdict_of(f"[{elements}]").messages == 100


def test_the_command_takes_where_and_asks_for_nothing_that_was_given(tmp_path):
    words = "done", "failed", "parked"
    (tmp_path / "log").write_text(lines(*({"n": n, "ts": n, "m": words[n]} for n in range(3))))

    def verify(*args, code):
        done = run("verify", "log", "--time", "ts", "--seq", *args, cwd=tmp_path, code=code)
        return done.stdout + done.stderr

    assert "message 1 is never" in verify("n", "--where", "m=done", "--where", "m=parked", code=1)
    assert "leaves no line" in verify("n", "--where", "m=done", "--where", "n=2", code=5)
    assert "FIELD=VALUE" in verify("n", "--where", "done", code=2)
    assert "field 'x'" in (said := verify("x", code=5)) and "--seq" not in said


def test_an_error_line_is_not_taken_for_a_handled_message(verdict_of):
    log = lines(*({"n": n, "ts": n, "level": "ERROR" if n == 2 else "INFO"} for n in (1, 2, 3)))
    assert "log:2" in verdict_of(log).reason
    assert verdict_of(log, where={"level": ["INFO"]}).lost == 1


def test_a_word_before_a_bar_is_no_service(verdict_of):
    log = lines('received | {"n": 1, "ts": 1}', 'failed   | {"n": 1, "ts": 2}')
    assert "--where" in verdict_of(log).reason


def test_a_cut_line_excuses_only_a_loss_that_it_may_be(verdict_of):
    cut, rest = '[pod/a/c] {"ts": 2, "n": 2, "a', '[pod/b/c] {"n": 4, "ts": 4}'
    first, again = '[pod/a/c] {"n": 1, "ts": 1}', '[pod/b/c] {"n": 2, "ts": 3}'
    assert verdict_of(lines(first, cut, again, rest)).verdict == "broken"
    assert "log:2 is cut off" in verdict_of(lines(first, cut, rest)).reason


def test_the_kind_may_stand_outside_the_record(verdict_of):
    log = lines(*({"msg": word, "body": {"n": 1, "ts": 1}} for word in ("received", "failed")))
    assert "'msg' is 'received' at" in verdict_of(log).reason


def test_a_line_that_a_collector_also_parsed_counts_once(verdict_of):
    log = lines({"line": '{"n": 1, "ts": 1}', "fields": {"n": 1.0, "ts": 1.0}})
    assert verdict_of(log).repeated == 0


def elastic(found, total=None, timed_out=False, failed=0, relation="eq"):
    shards = {"total": 9, "successful": 9 - failed, "skipped": 0, "failed": failed}
    hits = [{"_index": "logs", "_id": "x", "_source": json.loads(line)} for line in found]
    counted = {"value": total or len(found), "relation": relation}
    hits = {"total": counted, "max_score": 1.0, "hits": hits}
    return {"took": 12, "timed_out": timed_out, "_shards": shards, "hits": hits}


def listed(found, **beside):
    return {"events": [{"message": line} for line in found], **beside}


def loki(found):
    stream = {"stream": {"app": "orders"}, "values": [["1", line] for line in found]}
    return {"status": "success", "data": {"resultType": "streams", "result": [stream]}}


@pytest.mark.parametrize("record", [theirs, ours])
@pytest.mark.parametrize(
    ("export", "whole", "partial", "field"),
    [
        (elastic, {}, {"timed_out": True}, "timed_out"),
        (elastic, {}, {"failed": 3}, "_shards.failed"),
        (elastic, {}, {"total": 4}, "hits.total.value"),
        (elastic, {}, {"relation": "gte"}, "hits.total.relation"),
        (listed, {"nextToken": None, "searchedLogStreams": []}, {"nextToken": "a"}, "nextToken"),
        (listed, {"nextPageToken": ""}, {"nextPageToken": "a"}, "nextPageToken"),
        (listed, {"status": "Complete"}, {"status": "Running"}, "status"),
        (listed, {"recordsMatched": 3.0}, {"recordsMatched": 4.0}, "recordsMatched"),
        (
            listed,
            {"meta": {"elapsed": 7, "request_id": "a", "status": "done"}},
            {"meta": {"page": {"after": "a"}}},
            "meta.page.after",
        ),
        (listed, {"warnings": []}, {"warnings": [{"code": "unknown_index"}]}, "warnings.code"),
        (listed, {"preview": False, "fields": [{"name": "_raw"}]}, {"preview": True}, "preview"),
        (listed, {"complete": True}, {"complete": False}, "complete"),
        (listed, {"count": 3}, {"limit": 3}, "limit"),
        (listed, {"weiter": 0}, {"weiter": 3}, "weiter"),
    ],
)
def test_c16_only_a_whole_export_is_ok(verdict_of, record, export, whole, partial, field):
    found = [line for *_, line in rows_of("a1 a2 a3", record)]
    assert verdict_of(json.dumps(export(found, **whole), indent=1), record).verdict == "ok"
    result = verdict_of(compact(export(found, **partial)), record)
    assert result.verdict == "unknown"
    assert f"'{field}'" in result.reason and "jq -c" in result.reason


def test_c16_a_gap_in_a_partial_export_is_no_loss(verdict_of):
    found = [line for *_, line in rows_of("a1 a3")]
    assert verdict_of(compact(elastic(found))).verdict == "broken"
    assert verdict_of(compact(elastic(found, failed=1))).verdict == "unknown"


def test_c16_loki_never_says_that_its_answer_is_whole(verdict_of):
    export = loki([line for *_, line in rows_of("a1 a2")])
    assert "jq -c '.data.result[].values[]'" in verdict_of(compact(export)).reason
    streams = export["data"]["result"]
    assert verdict_of(lines(*streams[0]["values"])).verdict == "ok"


def test_c16_a_row_of_a_preview_is_a_part(verdict_of):
    def rows(preview):
        return lines(*({"preview": preview, "result": {"n": n, "ts": n}} for n in (1, 2)))

    assert verdict_of(rows(False)).verdict == "ok"
    assert "'preview'" in verdict_of(rows(True)).reason


def test_c16_a_list_in_a_line_is_no_export(verdict_of):
    quoting = {"ts": 0, "msg": "fetched", "bodies": [{"n": 1}, {"n": 2}]}
    assert verdict_of(lines(quoting, {"n": 1, "ts": 1})).verdict == "ok"
    hit = {"_id": "a", "fields": {"message": ['{"n": 1, "ts": 1}']}}
    assert verdict_of(lines(hit)).verdict == "ok"
    assert verdict_of(lines({"events": [hit], "next": "b"})).verdict == "unknown"
