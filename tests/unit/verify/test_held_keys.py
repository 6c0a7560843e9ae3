"""Logs of workers with `--hold`, in which a message can be in the queue and in `QUEUE.held`."""

import json
import random

import pytest

from sacctl.verify.application_logs import Fields, read_application_history
from sacctl.verify.checker import judge
from sacctl.verify.worker_logs import read_history


def write(folder, lines):
    for who in {line["consumer"] for line in lines}:
        own = (json.dumps(line) + "\n" for line in lines if line["consumer"] == who)
        (folder / who).write_text("".join(own))
    return sorted({str(folder / line["consumer"]) for line in lines})


def records(story):
    """ "a4 b5h* b5*" is turn and version, with h for held and a star for a redelivery."""
    return [
        {"v": 1, "queue": "q", "consumer": word[0], "turn": word[0], "started": at}
        | {"finished": at + 0.5, "held": "h" in word[1:], "redelivered": "*" in word}
        | {"headers": {"version": int(word[1:].rstrip("h*"))}}
        for at, word in enumerate(story.split())
    ]


def by_workers(folder, story, events=()):
    return judge(read_history(write(folder, [*records(story), *events]), "version", ()))


def by_application(folder, story):
    lines = [
        {"consumer": each["consumer"], "ts": each["started"], "n": each["headers"]["version"]}
        for each in records(story)
    ]
    return judge(read_application_history(write(folder, lines), Fields("n", "ts")))


@pytest.mark.parametrize(
    "story",
    [
        "a4 b5h* b6h* b5* b6* b7",
        "a4 b5h* b4* b5* b6",  # The ack of 4 was lost too.
        "a4 b5h* b6h* b5h* b6h* b7h b8",  # The originals were moved behind their copies.
        "a4 b5h* b6h* b5h* b6h* b5* b6* b7",  # That was cut short too.
        "a4 b5h* c6h* c5* c6* c7",  # A handover among the copies.
        "a4 b5h* b6h* c5* c6* c7",  # A handover after them.
        "a4 b5h* b6h* b5*",  # The logs end.
    ],
)
def test_originals_may_follow_their_copies(tmp_path, story):
    for judgement in by_workers(tmp_path, story), by_application(tmp_path, story):
        assert (judgement.verdict, judgement.reordered) == ("ok", 0) and judgement.repeated


@pytest.mark.parametrize(
    "story",
    [
        "a4 b5h* b6h* b5 b6 b7",  # An original that was copied has been delivered before.
        "a4 b5h b6h b5* b6* b7",  # This turn made the copies, so it has acked the originals.
        "a4 b5h* b6h b5* b6* b7",
        "a3 b4* b5h* b6h* b5* b6* b7",  # Inherited copies would have come before 4.
        "a4 b5h* b6* b5* b6* b7",  # What it steps back from is no copy.
        "a4 b5h* b5* b6h* b5* b6*",
        "a2 a3 a4 b5h* b6h* b3* c5h* c3* c4* c5* c6* c7",  # The copies' acks came before a live 3.
        "a2 a3 a4 b5h* b6h* b3h* b5h* b3h* b4h* b5h* b6h* b7",  # A jump needs a new turn.
    ],
)
def test_only_inherited_copies_excuse_a_step_back(tmp_path, story):
    judgement = by_workers(tmp_path, story)
    assert judgement.verdict == "broken" and judgement.reordered


@pytest.mark.parametrize(
    "story",
    [
        "a4 b6 b5h* b7",  # A held message is passed.
        "a3 b5h* b4* b5* b6",  # Nobody had handled 4.
        "a4 b5h* b6h* b5* b7",  # The originals have a hole.
        "a4 b5h* b6h* b7 c5h* c8",  # A copy comes again after later ones.
        "a2 a3 a4 b5h* b6h* b3h* c6h* c7h*",  # It jumps, and never steps back.
        "a2 a3 a4 b5h* b6h* c3* d6h* d3* d4* d5* d6* d7",  # The turn before had no copies.
    ],
)
def test_a_real_reorder_among_held_messages_is_broken_in_any_log(tmp_path, story):
    for judgement in by_workers(tmp_path, story), by_application(tmp_path, story):
        assert judgement.verdict == "broken" and judgement.reordered


def test_a_successor_may_return_to_the_first_of_two_runs_of_copies(tmp_path):
    story = "a2 a3 a4 b5h* b6h* b3h* c6h* c3h* c4h* c5h* c6h* c7"
    assert by_workers(tmp_path, story).verdict == "ok"
    assert by_workers(tmp_path, story.replace("c6h* c3", "c6* c3")).verdict == "broken"
    unsure = by_application(tmp_path, story)
    assert unsure.verdict == "unknown" and "only if its key was held" in unsure.reason
    assert by_application(tmp_path, "a2 a3 a4 a5 a3 a5 a6").verdict == "broken"


def test_an_original_from_before_the_logs_is_neither_a_repeat_nor_late(tmp_path):
    unsure = by_workers(tmp_path, "b5h* b3* b4* b5* b6")
    assert (unsure.verdict, unsure.lost) == ("unknown", 0) and "add older ones" in unsure.reason
    assert by_workers(tmp_path, "b5h* b3* b5* b6").verdict == "broken"
    assert by_workers(tmp_path, "b5* b4* b5* b6").verdict == "broken"


def story_of_crashes(chance):
    """One key in two queues. Each turn loses its last acks, but settles the copies' in between."""
    live, held, words, delivered = list(range(1, 30)), [], [], 0
    for turn in "abcdefgijk":
        inherited, live_done, held_done = len(held), 0, 0
        for _ in range(chance.randrange(9)):
            moves = chance.random() < 0.3
            if moves:
                held += (moved := live[live_done : live_done + chance.randint(1, 3)])
                live_done += len(moved)
                if chance.random() < 0.5:
                    break
            elif held_done < len(held):
                is_returned = held_done < inherited or held[held_done] <= delivered
                words.append(f"{turn}{held[held_done]}h" + "*" * is_returned)
                held_done += 1
            elif live_done < len(live):
                held, inherited, held_done = [], 0, 0
                words.append(f"{turn}{live[live_done]}" + "*" * (live[live_done] <= delivered))
                live_done += 1
        delivered = max([delivered, *live[:live_done]])
        del live[: chance.randint(0, live_done)], held[: chance.randint(0, held_done)]
    return " ".join(words)


def test_no_run_of_crashes_is_called_broken(tmp_path):
    for seed in range(200):
        story = story_of_crashes(random.Random(seed))
        assert by_workers(tmp_path, story).verdict == "ok", story
        assert by_application(tmp_path, story).verdict != "broken", story


@pytest.mark.parametrize(
    ("failures", "gap", "at"),
    [
        ([], 99.5, 100),
        ([("a", 30), ("a", 60), ("b", 62), ("b", 90)], 2, 62),
        ([("a", 101)], 99.5, 100),  # It was frozen, and tells of that late.
    ],
)
def test_the_time_for_which_a_key_kept_failing_is_no_gap(tmp_path, failures, gap, at):
    before, after = records("a4 b5h*")
    events = [
        {"v": 1, "time": time, "event": "failed", "queue": "q", "consumer": who, "turn": who}
        for who, time in failures
    ]
    paths = write(tmp_path, [before, after | {"started": 100, "finished": 101}, *events])
    (failover,) = judge(read_history(paths, "version", ())).failovers
    assert (failover.gap, failover.at) == (gap, at)
