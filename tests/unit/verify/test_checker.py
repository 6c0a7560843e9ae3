from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sacctl.verify.checker import judge
from sacctl.verify.history import Entry, History


def judged(entries, **options):
    history = History()
    for line, entry in enumerate(entries, 1):
        history.add(f"{entry.consumer}.log", line, entry)
    return judge(history, **options)


def story(text, total=None, run="r"):
    """ "a1 a2 b2* b3" is consumer and number, with a star for a redelivery."""
    return [
        Entry(
            "q", word[0], time, time + 0.5, ("q", run, None), int(word[1:].rstrip("*")), total,
            redelivered="*" in word,
        )
        for time, word in enumerate(text.split())
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "cause", "repeated"),
    [
        ("a1 a2 a3 a2", "message 2 was parked, and then handled after 3", 0),
        ("a1 a2 a2 a3", None, 0),
        ("a1 a2 a3 b2* b3*", None, 2),
    ],
)
def test_a_parked_message_that_is_replayed_is_late_and_no_repeat(text, cause, repeated):
    entries = story(text)
    entries[1] = replace(entries[1], parked=True)
    result = judged(entries)
    assert (result.first_violation and result.first_violation.message) == cause
    assert result.repeated == repeated


@st.composite
def legal_histories(draw):
    """What a SAC queue can produce: each turn starts at the first unacked message."""
    keys, count = draw(st.integers(1, 3)), draw(st.integers(6, 40))
    entries, acked, delivered, turn = [], 0, 0, 0
    while acked < count:
        turn += 1
        consumer = draw(st.sampled_from("abc"))
        end = count if turn > 6 else draw(st.integers(acked + 1, count))
        for index in range(acked, end):
            done, key = divmod(index, keys)
            total, now = count // keys + (key < count % keys), len(entries)
            sequence = "q", "r", str(key)
            entry = Entry("q", consumer, now, now + 0.5, sequence, done + 1, total, count)
            entries.append(replace(entry, turn=f"t{turn}", redelivered=index < delivered))
        delivered = max(delivered, end)
        acked = end if turn > 6 else draw(st.integers(acked, end))
    return entries


def identity(entry):
    return entry.sequence, entry.seq


@given(legal_histories())
def test_no_legal_history_is_failed(entries):
    result, distinct = judged(entries), len(set(map(identity, entries)))
    assert (result.verdict, result.messages) == ("ok", distinct)
    assert result.repeated == len(entries) - distinct
    assert len(result.failovers) == len({entry.turn for entry in entries}) - 1
    assert judged(entries, strict=True).verdict == ("broken" if result.repeated else "ok")


@given(legal_histories(), st.permutations("abc"))
def test_the_order_of_files_does_not_matter(entries, order):
    shuffled = sorted(entries, key=lambda entry: order.index(entry.consumer))
    assert judged(shuffled) == judged(entries)


@given(legal_histories(), st.data())
def test_a_planted_loss_is_found(entries, data):
    lost = identity(data.draw(st.sampled_from(entries)))
    result = judged([entry for entry in entries if identity(entry) != lost])
    assert (result.verdict, result.lost, result.reordered) == ("broken", 1, 0)


@given(legal_histories(), st.data())
def test_a_planted_swap_is_found(entries, data):
    firsts = [index for index, entry in enumerate(entries) if not entry.redelivered]
    early = data.draw(st.sampled_from(firsts))
    later = [i for i in firsts if i > early and entries[i].sequence == entries[early].sequence]
    assume(later)
    one, other = entries[early], entries[data.draw(st.sampled_from(later))]
    one.seq, other.seq = other.seq, one.seq
    result = judged(entries)
    assert result.verdict == "broken" and result.reordered and not result.lost


@given(legal_histories(), st.data())
def test_a_planted_overlap_is_found(entries, data):
    changes = [i for i in range(len(entries) - 1) if entries[i].turn != entries[i + 1].turn]
    assume(changes)
    entries[data.draw(st.sampled_from(changes))].finished += 0.75
    result = judged(entries)
    assert (result.verdict, result.overlaps, result.first_violation.kind) == (
        "broken",
        1,
        "overlap",
    )


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a1 a2 b5 b6 b3* b4* b7", 5),  # A cancel before the close.
        ("a1 a2 a3 a2 a3 a4", 4),  # Published twice.
        ("a1 a2 b2* b3 b4 b5 a3 b6", 8),  # A replaced consumer goes on.
        ("a1 a2 b2* b3 b4 b5 a3", 7),
        ("a1 a2 a3 a4 b1* b3* b4*", 6),
    ],
)
def test_reordering_is_shown_where_it_first_appears(text, line):
    violation = judged(story(text)).first_violation
    assert (violation.kind, violation.line) == ("reordered", line)


def test_a_missing_tail_may_still_be_queued():
    result = judged(story("a1 a2", total=5))
    assert result.lost == 3 and "3-5 are missing from these logs" in result.first_violation.message


def test_an_applications_numbers_start_anywhere():
    assert judged(story("a70 a71 b72", run=None)).verdict == "ok"
    assert judged(story("a70 a72", run=None)).lost == 1
    assert judged(story("a71 a70 a72", run=None)).reordered == 1
    assert judged(story("a70 a71")).lost == 69


def test_two_turns_that_alternate_are_competing_even_in_order():
    entries = [replace(entry, turn=entry.consumer) for entry in story("a1 b2 a3 b4")]
    assert judged(entries[:3]).verdict == "ok"
    assert judged(entries).overlaps == 1


def test_nothing_to_check_is_never_ok_and_broken_outranks_unknown():
    unnumbered = [Entry("q", "a", 50, 52)]
    assert judged([]).verdict == judged(unnumbered).verdict == "unknown"
    assert judged(story("a1") + unnumbered, all_numbered=True).verdict == "unknown"
    assert judged([*unnumbered, Entry("q", "b", 51, 53)]).verdict == "broken"


def test_a_step_back_within_one_turn_is_no_failover():
    entries = story("a1 a2 a3 a1* a2* a3*")
    assert judged(entries).verdict == "ok"
    assert judged([replace(entry, turn="t") for entry in entries]).reordered == 1


def in_one_turn(text):
    return [replace(entry, turn="t") for entry in story(text)]


def test_a_turn_that_spans_two_files_cannot_step_back():
    history = History()
    for line, entry in enumerate(in_one_turn("a1 a2 a3 a2* a3* a4")):
        history.add("rotated.log" if line < 3 else "current.log", line, entry)
    assert judge(history).first_violation.kind == "reordered"


def test_one_turn_handles_no_message_twice():
    assert judged(in_one_turn("a1 a2 a2* a3")).first_violation.kind == "reordered"


def test_one_key_is_never_at_work_on_two_partitions():
    first, second = (replace(entry, sequence=("g", "r", "k")) for entry in story("a1 b2"))
    second.queue = "another"
    assert judged([first, second]).verdict == "ok"
    first.finished = second.finished
    assert judged([first, second]).first_violation.kind == "overlap"


def test_an_interrupted_attempt_can_overlap_and_handles_nothing():
    entries = story("a1 a2 b2* b3")
    entries[1].interrupted = True
    assert (judged(entries).verdict, judged(entries).messages) == ("ok", 3)
    skipped = judged([*entries[:2], entries[3]])
    assert (skipped.lost, skipped.messages, skipped.first_violation.kind) == (1, 2, "lost")
    entries[1].finished += 1
    assert judged(entries).overlaps == 1


def test_an_interrupted_attempt_may_be_tried_again_in_its_turn():
    entries = in_one_turn("a1 a2 a2 a3")
    entries[1].interrupted = True
    assert judged(entries).verdict == "ok"


def test_a_stale_attempt_is_out_of_order_though_it_never_finished():
    entries = story("a1 b2* b3 b4 a2 b5")
    entries[4].interrupted = True
    assert judged(entries).reordered == 1


def in_parallel(*attempts):
    """Each is a consumer, a key, its number, a start and an end, in the order of their ends."""
    return judged(
        Entry("q", consumer, started, finished, ("q", "r", key), seq, turn=consumer)
        for consumer, key, seq, started, finished in attempts
    )


def test_keys_may_overlap_within_a_turn_but_one_key_may_not():
    assert (
        in_parallel(("a", "x", 1, 1, 2), ("a", "y", 1, 0, 3), ("a", "x", 2, 2, 4)).verdict == "ok"
    )
    assert in_parallel(("a", "x", 1, 0, 2), ("a", "x", 2, 1, 3)).first_violation.kind == "overlap"
    assert in_parallel(("a", "x", 1, 50, 51), ("a", "x", 2, 1, 2)).verdict == "ok"  # A clock step.


def test_a_long_message_that_began_under_the_predecessor_is_an_overlap():
    assert in_parallel(("a", "x", 1, 0, 2), ("b", "y", 1, 3, 4), ("b", "z", 1, 1, 5)).overlaps == 1


def batch(text, started, finished, turn="a", **more):
    """ "x1 y1 x2" is key and number."""
    return [
        Entry("q", turn, started, finished, ("q", "r", word[0]), int(word[1:]), turn=turn, **more)
        for word in text.split()
    ]


@st.composite
def batched_histories(draw):
    """A legal history, with neighbours of one turn put together."""
    entries = draw(legal_histories())
    for before, entry in pairwise(entries):
        if before.turn == entry.turn and draw(st.integers(0, 3)):
            entry.started, entry.finished = before.started, before.finished
    return entries


@given(batched_histories())
def test_no_legal_history_of_batches_is_failed(entries):
    result, distinct = judged(entries), len(set(map(identity, entries)))
    assert (result.verdict, result.messages) == ("ok", distinct)
    assert result.repeated == len(entries) - distinct
    assert judged(entries, strict=True).verdict == ("broken" if result.repeated else "ok")


@pytest.mark.parametrize("started", [0, 1])
def test_batches_may_overlap_unless_they_share_a_key(started):
    first = batch("x1 y1 x2", 0, 2)
    assert judged(first + batch("z1 z2", started, 3), strict=True).verdict == "ok"
    result = judged(first + batch("z1 x3 x4", started, 3))
    assert (result.verdict, result.overlaps, result.reordered) == ("broken", 1, 0)


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("text", ["x1 x3 y1 x2", "x1 x2 x1 x2", "x1 x1"])
def test_the_order_inside_a_batch_counts(text, interrupted):
    result = judged(batch(text, 0, 1, interrupted=interrupted))
    assert result.verdict == "broken" and result.reordered and not result.overlaps


def test_only_an_interrupted_batch_may_come_again_in_its_turn():
    start, parts = batch("x1", 0, 1), batch("x2", 4, 5) + batch("x3 x4", 6, 7)
    cut_off = batch("x2 x3 x4", 2, 3, interrupted=True)
    assert judged(start + cut_off + parts).verdict == "ok"
    assert judged(start + batch("x2 x3 x4", 2, 3) + parts).reordered == 1
    assert judged(start + cut_off + batch("x1 x2 x3 x4", 4, 5)).reordered == 1


@pytest.mark.parametrize("files", ["12", "21"])
@pytest.mark.parametrize("cut", range(4, 8))
def test_rotation_may_cut_a_batch_in_two(files, cut):
    entries = batch("x1 x2 x3", 0, 1) + batch("x4 y1 y2 x5 y3", 2, 3) + batch("y4", 4, 5)
    history = History()
    for line, entry in enumerate(entries):
        history.add(files[line >= cut], line, entry)
    assert judge(history, strict=True).verdict == "ok"
