import gzip
import json

import pytest

from sacctl.base.errors import BadUsage
from sacctl.verify.checker import judge
from sacctl.verify.worker_logs import read_history

# Format 1, with only the fields that every such record has. It must stay readable for good.
RECORD = (
    '{"v": 1, "queue": "q", "consumer": "a", "started": %d.1, "finished": %d.2, "outcome": "done", '
    '"redelivered": false, "routing_key": "k", "headers": {"n": "%d"}, '
    '"run": "r", "seq": %d, "total": 3, "body": "{\\"of\\": {\\"id\\": 7}}"}'
)
LINES = [RECORD % ((seq,) * 4) for seq in (1, 2, 3)]


@pytest.fixture
def verdict_of(tmp_path):
    def verdict_of(content, seq=None, key=None, encoding="utf-8"):
        (tmp_path / "log").write_bytes(content.encode(encoding))
        return judge(
            read_history([str(tmp_path / "log")] * 2, seq, [key] if key else ()),
            all_numbered=bool(seq),
        )

    return verdict_of


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
        "\n".join([*LINES, LINES[0][:40]]),
        "\n".join([LINES[0], LINES[1][:3], *LINES[1:]]),
        "\n".join(
            [LINES[0], LINES[1][:40] + json.dumps(json.loads(LINES[1]), separators=",:"), LINES[2]]
        ),
    ],
)
def test_logs_as_they_are_really_left(verdict_of, content):
    result = verdict_of(content)
    assert (result.verdict, result.messages, result.repeated) == ("ok", 3, 0)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("12:00:00 a: waiting", "log:2 is not a sacctl record"),
        ('{"v": 1}', "missing required field `queue`"),
        ("[" * 100_000, "log:2 is not a sacctl record"),
        (LINES[1].replace('"v": 1', '"v": 2'), "record format 2"),
        (LINES[1].replace("2.1", "NaN"), "log:2 is not a sacctl record"),
    ],
    ids=range(5),
)
def test_anything_else_is_a_bad_file(verdict_of, line, cause):
    with pytest.raises(BadUsage, match=cause):
        verdict_of(f"{LINES[0]}\n{line}\n{LINES[2]}")


def test_utf_16_is_named(verdict_of):
    with pytest.raises(BadUsage, match="UTF-16"):
        verdict_of(LINES[0], encoding="utf-16")


def test_fields_come_from_headers_the_body_or_the_routing_key(verdict_of):
    for key in "of.id", "routing_key":
        assert verdict_of("\n".join(LINES), "n", key).verdict == "ok"
    assert verdict_of("\n".join(LINES), "n", "absent").verdict == "unknown"


def test_lines_that_changed_places_are_reordered(verdict_of):
    assert verdict_of("\n".join([LINES[0], LINES[2], LINES[1]])).reordered == 1


def test_a_kill_can_cut_a_line_anywhere(verdict_of):
    for length in range(1, len(LINES[0])):
        result = verdict_of("\n".join([*LINES, LINES[0][:length]]))
        assert (result.verdict, result.cut_lines) == ("ok", 1)


def changed(line, **fields):
    return json.dumps(json.loads(line) | fields)


def test_a_parked_queue_holds_only_some_of_the_numbers(verdict_of):
    parked = changed(LINES[1], queue="q.parked", consumer="reader", started=9, finished=9)
    result = verdict_of("\n".join([*LINES, parked]), "n")
    assert (result.verdict, result.messages, result.lost) == ("ok", 3, 0)


def test_a_compressed_log_is_read_and_a_damaged_one_is_named(tmp_path):
    log, packed = tmp_path / "log.1.gz", gzip.compress("\n".join(LINES).encode())
    log.write_bytes(packed)
    assert judge(read_history([str(log)], None, ())).messages == 3
    for damaged in packed[:-20], packed[:30] + bytes(20) + packed[50:], LINES[0].encode():
        log.write_bytes(damaged)
        with pytest.raises(BadUsage, match=r"cannot unpack .*log\.1\.gz"):
            read_history([str(log)], None, ())


@pytest.mark.parametrize("time", [{"started": 1e308}, {"finished": -1e308}])
def test_an_impossible_time_is_a_bad_file(verdict_of, time):
    with pytest.raises(BadUsage, match=f"log:1 is not a sacctl record.*{next(iter(time))}"):
        verdict_of(changed(LINES[0], **time))


@pytest.mark.parametrize("originals", [0, 1, 2, 3])
def test_a_record_that_rotation_made_us_write_again_counts_once(tmp_path, originals):
    lines = [changed(line, turn="t") for line in LINES]
    (tmp_path / "old").write_text("\n".join(lines[:originals]))
    (tmp_path / "new").write_text("\n".join(changed(line, rewritten=True) for line in lines))
    history = read_history([str(tmp_path / "old"), str(tmp_path / "new")], None, ())
    result = judge(history, strict=True)
    assert (result.verdict, result.messages) == ("ok", 3)
