"""What status makes of held keys, from given evidence."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from sacctl.base.text import shorten
from sacctl.cli.status_view import StatusView
from sacctl.rabbit.held_records import MOST_KEYS_SHOWN
from sacctl.rabbit.protocol import Answer, HeldKey, HeldKeys, InHand, Seat
from sacctl.rabbit.queues import HOLDS_KEYS, SAC, Policy, Queue
from sacctl.rabbit.statistics import Counts, Row, Statistics
from sacctl.status.logic.evidence import BrokerFacts, HeldQueueFacts
from sacctl.status.logic.held import TIME_TO_READ
from sacctl.status.logic.metrics import exposition
from tests.unit.reports import report_of
from tests.unit.status.test_observing import A, B, evidence, observe

HELD_QUEUE = Queue("q.held", "/", "classic", {SAC: True, HOLDS_KEYS: True})
MARKED = HeldQueueFacts(True, True, Statistics(HELD_QUEUE, consumers=1, ready=0, unacked=9))
UNMARKED = replace(MARKED, is_marked=False)


def keys(*names, is_known=True, obstacle=None, untold=0):
    oldest = [HeldKey(name, 2, 90.0 - n, "exit 1", "id") for n, name in enumerate(names)]
    count = len(names) + untold
    return HeldKeys(is_known, count, 2 * count, 100 * count, oldest, obstacle)


def worker(who, told=None, delivered_ago=None, window=0, in_hand=None, **report):
    joined = 900 if who is A else 800
    seat = Seat("q", who.tag(1), joined, joined, delivered_ago, window, False, in_hand, None, told)
    report = {"holds": told is not None, "key": "account"} | report
    return Answer(report_of(who, [seat], prefetch=8, **report), 100.0, 100.01)


def look(*answers, held_queue=MARKED, others=(), ready=0, looked=60, **more):
    """The first in line is active. `others` are consumers of another library."""
    tags = [*(seat.tag for each in answers for seat in each.report.seats), *others]
    rows = [Row(tag, tag == tags[0], connection=tag) for tag in tags]
    askable, counts = [each.report.worker for each in answers], Counts(ready, len(tags))
    seen = evidence(rows, next(iter(tags), None), counts=counts, held_queue=held_queue, **more)
    return observe(replace(seen, answers=list(answers), askable=askable, looked=looked))


def findings(*answers, **more):
    found = look(*answers, **more).likely.findings
    return {each.code: each for each in found if each.severity != "note"}


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_held_keys_on_an_idle_queue_are_one_warning(kind):
    line = worker(A, keys("a b")), worker(B, keys(is_known=False))
    status = look(*line, kind=kind, version=(3, 10)).status
    (finding,) = (each for each in status.findings if each.gravity)
    assert (status.active.name, status.held.is_whole, finding.severity) == ("a", True, "warning")
    assert shlex.split(finding.fix, comments=True) == ["sacctl", "peek", "q", "--held=a b"]


def test_the_fix_is_not_a_peek_that_a_delivery_limit_would_refuse():
    fix = findings(worker(A, keys("a")), kind="quorum", version=(4, 3))["held"].fix
    assert fix.startswith("#") and "lift the delivery limit" in fix


def test_having_the_held_keys_does_not_make_a_worker_active():
    status = look(worker(A, keys(is_known=False)), worker(B, keys("a"))).status
    assert (status.active.name, status.held.key_count) == ("a", 1)


@given(
    told=st.lists(st.sampled_from([None, keys(), keys(is_known=False), keys("a")]), max_size=2),
    is_marked=st.sampled_from([True, False, None]),
    unacked=st.sampled_from([None, 0, 1, 8]),
)
def test_only_a_missing_mark_shows_that_nothing_is_held(told, is_marked, unacked):
    held_queue = HeldQueueFacts(True, is_marked, replace(MARKED.statistics, unacked=unacked))
    held = look(*map(worker, (A, B), told), held_queue=held_queue).status.held
    has_reader = keys("a") in told
    assert (held is None) == (is_marked is False and not has_reader)
    if held and not has_reader:
        assert held.key_count is None and held.messages != 0 and not held.is_whole


def test_a_standbys_old_look_does_not_hide_what_is_held():
    line = worker(A, keys(is_known=False)), worker(B, keys())
    assert "about 7 messages of unknown keys" in findings(*line)["held"].message
    assert not look(*line, looked=0).settled and look(*line, looked=TIME_TO_READ).settled


def test_a_mark_that_is_about_to_go_is_unknown_and_no_warning():
    status = look(worker(A, keys()), worker(B, keys())).status
    assert not status.gravity and "whether messages are held" in status.unknown[-1]


@pytest.mark.parametrize(("left", "is_doubted"), [(1, False), (2, True)])
def test_copies_that_have_lost_their_mark_are_not_nothing(left, is_doubted):
    assert ("held" in findings(held_queue=replace(UNMARKED, counts=Counts(left, 0)))) == is_doubted


@pytest.mark.parametrize("told", [keys("a", untold=1), keys(""), keys(shorten("k" * 300))])
def test_a_list_that_may_lack_a_key_is_not_whole(told):
    assert not look(worker(A, told)).status.held.is_whole


@pytest.mark.parametrize(
    ("told", "delivered_ago", "code", "severity"),
    [
        (keys("a", obstacle="full"), 5, "held-obstacle", "warning"),
        (keys("a", obstacle="full"), 70, "held-obstacle", "critical"),
        (keys(is_known=False, obstacle="not read"), 5, "held-obstacle", "critical"),
        (keys("a"), 70, "stuck", "critical"),
    ],
)
def test_it_is_critical_once_the_other_keys_wait_too(told, delivered_ago, code, severity):
    assert findings(worker(A, told, delivered_ago, window=8), ready=5)[code].severity == severity


@pytest.mark.parametrize(("delivered_ago", "window"), [(0.1, 8), (70, 7), (9999, 0)])
def test_a_move_or_a_slow_resumption_is_not_stuck(delivered_ago, window):
    found = findings(worker(A, keys("a"), delivered_ago, window), ready=5)
    assert found.keys() == {"held", "no-standby"}
    assert "--key=account --hold" in found["no-standby"].fix


@pytest.mark.parametrize(
    ("told", "code"), [({"keyless": "id"}, "held-obstacle"), ({"running_for": 70}, "stuck")]
)
def test_it_is_critical_too_while_the_few_live_messages_cannot_start(told, code):
    found = findings(worker(A, replace(keys("a"), **told), 1, window=2))
    assert found[code].severity == "critical"


def test_a_policy_that_would_drop_is_one_finding_and_only_while_the_queue_is_in_use():
    queue = replace(HELD_QUEUE, policy=Policy("p", 0, {"message-ttl": 5}))
    held_queue = HeldQueueFacts(True, False, Statistics(queue, consumers=0))
    assert "held-unsafe" not in findings(worker(A), held_queue=held_queue)
    told = keys(obstacle="a message that waits for 5 ms is dropped. To lift that: ...")
    told.obstacle_is_setting = True
    found = findings(worker(A, told), held_queue=held_queue)
    assert "fix q.held " in found["held-unsafe"].fix and "held-obstacle" not in found


def test_under_an_alarm_no_worker_can_be_asked_and_the_mark_has_to_do():
    seen = replace(look(worker(A)).evidence, answers=None, broker=BrokerFacts((4, 0), ["memory"]))
    for held_queue, wanted in (MARKED, {"held", "held-obstacle"}), (UNMARKED, set()):
        found = observe(replace(seen, held_queue=held_queue)).likely.findings
        assert {each.code for each in found if "held" in each.code} == wanted


def test_under_an_alarm_a_worker_that_has_just_started_is_not_told_to_get_permissions():
    facts = BrokerFacts((4, 0), ["memory"])
    seen = replace(
        look(worker(A)).evidence, answers=[], askable=[], broker=facts, held_queue=MARKED
    )
    found = {each.code: each for each in observe(seen).likely.findings}
    assert "held-obstacle" in found and "alarm" in found["no-control-channel"].fix


def test_whoever_would_pass_held_messages_is_named():
    holder = worker(A, keys())
    assert findings(holder, held_queue=UNMARKED, others=["x"])["passes-held"].severity == "warning"
    assert findings(others=["x"])["passes-held"].severity == "critical"
    assert "passes-held" not in findings(worker(A), held_queue=UNMARKED, others=["x"])


def test_a_worker_without_hold_is_no_standby_while_keys_are_held():
    assert findings(worker(A, keys()), worker(B), held_queue=UNMARKED).keys() == {"mixed-hold"}
    line = worker(A, keys("a")), worker(B)
    assert findings(*line).keys() == {"held", "mixed-hold", "no-standby"}
    assert look(*line).status.next is None


@pytest.mark.parametrize(
    ("kind", "version", "told", "fails_alone", "is_pinned"),
    [
        ("quorum", (4, 2, 9), None, True, True),
        ("quorum", (4, 3, 0), None, True, False),
        ("classic", (4, 0), None, True, False),
        ("quorum", (4, 0), None, False, False),
        ("quorum", (4, 0), keys(), True, False),
    ],
)
def test_a_failing_key_that_is_not_held(kind, version, told, fails_alone, is_pinned):
    failing = InHand("message 1", 70, 9, "exit 1", fails_alone=fails_alone)
    active = worker(A, told, 0.1, 3, failing)
    found = findings(active, held_queue=UNMARKED, kind=kind, version=version)
    assert ("log-pinned" in found) == is_pinned
    assert found["retrying"].fix.startswith("# restart the workers with --hold") == (not told)


def held_metrics(status):
    families = text_string_to_metric_families(exposition([status], 0))
    samples = (s for family in families for s in family.samples if "held" in s.name)
    return {(s.name.removeprefix("sacctl_"), s.labels.get("key")): s.value for s in samples}


def test_metrics_are_bounded_and_leave_out_what_is_not_known():
    many = held_metrics(look(worker(A, keys('"\\', *map(str, range(40))))).status)
    assert many["held_keys", None] == 41 and many["held_key_age_seconds", '"\\'] == 90
    assert len({key for _, key in many if key}) == MOST_KEYS_SHOWN
    assert held_metrics(look().status) == {("held", None): 1, ("held_messages", None): 7}
    assert held_metrics(look(held_queue=HeldQueueFacts()).status) == {}
    assert held_metrics(look(held_queue=UNMARKED).status) == {("held", None): 0}


def test_a_slow_key_is_named_behind_many_older_ones_that_fail():
    told = keys(*map(str, range(30)), "late")
    for each in told.oldest:
        each.cause = "slow" if each.key == "late" else "failing"
    status, console = look(worker(A, told)).status, Console(width=80, record=True)
    console.print(StatusView([status], "q"))
    assert ("held_key_cause", "late") in held_metrics(status) and "late" in console.export_text()


def test_the_view_lists_the_oldest_keys_as_text():
    console = Console(width=80, record=True)
    status = look(worker(A, keys("[red]\x1b[2J", *map(str, range(20)), untold=4))).status
    console.print(StatusView([status], "q"))
    shown = console.export_text()
    assert "50 held" in shown and "and 15 more keys" in shown and "\x1b" not in shown
    (row,) = (line for line in shown.splitlines() if line.startswith("[red]"))
    assert row.split()[1] == "2" and row.endswith("exit 1")
