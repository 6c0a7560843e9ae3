"""What the exporter concludes from a series of looks, and what it serves."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from sacctl.base.errors import Unreachable
from sacctl.broker.gateway import Gateway
from sacctl.rabbit.endpoints import Choices, resolve
from sacctl.rabbit.findings import Finding
from sacctl.rabbit.queues import SAC, Queue, Selection
from sacctl.rabbit.statistics import Series, Statistics, Trends
from sacctl.status import exporter as watcher
from sacctl.status.api_source import ApiSource
from sacctl.status.exporter import Page, counters_text, view_text
from sacctl.status.logic.chronicle import GONE_KEPT, LONGEST_DOUBT, Chronicle
from sacctl.status.logic.evidence import BrokerFacts, Evidence
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.metrics import exposition
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.role import Role
from sacctl.status.logic.status import Consumer, Status

KEY = "/", "q", None


def theirs(channel):
    return Consumer("None1", "None1", "h", None, None, 1, channel=channel)


def worker(name, turn):
    return Consumer(name, f"{name}.{turn}", "h", 1, None, 1, worker_id=name)


CONSUMERS = {
    **{name: theirs(name) for name in "ABC"},
    "nameless": theirs(None),
    "amqp10": Consumer("0", "0", None, None, None, None, kind="amqp-1.0"),
    "W1": worker("w", 1),
    "W2": worker("w", 2),
}
STATES = {"?": "unconfirmed", "nobody": "no-consumers", "stalled": "no-active"}


def look(word, kind="classic", name="q", **more):
    """An active consumer or a state, then standbys after +, then what else is special after :."""
    who, _, special = word.partition(":")
    first, *standbys = who.split("+")
    statistics = Statistics(
        Queue(name, "/", kind, {SAC: True}),
        trends=Trends(revisions=Series([(0, 1 if special == "young" else 9)])),
        policy_names=None if special == "fresh" else (None, None),
        has_majority=special != "down",
    )
    no_api = Unreachable("no API") if special == "no-api" else None
    status = Status(
        name,
        "/",
        kind,
        STATES.get(first, "active"),
        active=CONSUMERS.get(first),
        standbys=[CONSUMERS[each] for each in standbys],
        **more,
    )
    evidence = Evidence(statistics, BrokerFacts((4, 0)), no_api=no_api)
    return Observation(evidence, Role(), status, status, None)


def follow(words, kind="classic"):
    """One word a second. The story at the end, and the events."""
    chronicle, events = Chronicle(), []
    for now, word in enumerate(words):
        if word == "gap":
            chronicle.lose_sight()
        else:
            seen = [] if word == "gone" else [look(word, kind)]
            events += chronicle.record(seen, now, was_cut_off=word.endswith(":cut"))
    return chronicle.stories.get(KEY), events


@pytest.mark.parametrize(
    ("looks", "failovers", "since"),
    [
        ("A A", 0, None),
        ("? A", 0, None),
        ("nobody A A", 0, 1),
        ("A B B", 1, 1),
        ("A ? stalled nobody B", 1, 4),
        ("A B A", 2, 2),
        ("A B ? B", 1, 1),
        ("A B ?", 1, None),
        ("A nobody A", 0, 2),
        ("W1 W2", 0, 1),
        ("A nameless", 0, None),
        ("A nameless B", 1, 2),
        ("nameless nobody nameless", 0, None),
        ("nameless A", 0, None),
        ("A amqp10 A", 0, 2),
        ("A gap B", 0, None),
        ("A gap nobody B", 0, 3),
        ("A gap A B", 1, 3),
        ("A B gap B", 1, 1),
        ("A ?:no-api B", 0, None),
        ("A ?:down B", 0, None),
        ("A B gone C", 1, None),
        ("A B:fresh", 0, None),
        ("A B:young", 0, None),
        ("A nobody:fresh B", 0, 2),
        ("A B:cut", 0, None),
        ("A+B B:young", 1, 1),
        ("A+B B:cut", 1, 1),
    ],
)
def test_what_is_a_failover_and_when_it_was(looks, failovers, since):
    story, _ = follow(looks.split())
    assert (story.failovers, story.since) == (failovers, since)


def test_where_it_may_have_been_preempted_a_gap_ends_what_is_known():
    story, _ = follow(["A", "B", "gap", "B"], "quorum")
    assert (story.failovers, story.since, story.first_seen) == (1, None, 3)


def test_after_a_long_doubt_the_failover_counts_and_its_time_is_unknown():
    story, _ = follow(["A", *"?" * int(LONGEST_DOUBT), "B"])
    assert (story.failovers, story.since) == (1, None)


@given(st.lists(st.sampled_from([*CONSUMERS, *STATES, "gap", "gone"]), max_size=25))
def test_it_counts_each_change_within_an_unbroken_view_and_tells_who_is_active(words):
    story, events = follow([*words, "C"])
    expected, last = 0, None
    for word in [*words, "C"]:
        if word in ("gap", "gone"):
            last = None
        elif word in CONSUMERS and (identity := CONSUMERS[word].identity):
            expected, last = expected + (last not in (None, identity)), identity
    actives = [details for event, details in events if event == "active"]
    assert story.failovers == sum(each["failover"] for each in actives) == expected
    assert actives[-1]["identity"] == CONSUMERS["C"].identity


def test_each_change_is_told_once():
    chronicle = Chronicle()

    def told(*severities):
        findings = [Finding("retrying", each, "", "") for each in severities]
        return [event for event, _ in chronicle.record([look("A", findings=findings)], 0)]

    assert told("warning") == ["state", "active", "finding"]
    assert told("warning") == []
    assert told("critical", "warning") == ["finding"]
    assert told() == ["cleared"]
    chronicle.lose_sight()
    assert told() == ["state", "active"]


def test_a_queue_that_stays_away_is_forgotten():
    chronicle = Chronicle()
    for seen in [look("A")], [look("B")], []:
        chronicle.record(seen, 0)
    assert not chronicle.stories
    chronicle.record([], GONE_KEPT + 1)
    chronicle.record([look("B")], GONE_KEPT + 2)
    assert chronicle.stories[KEY].failovers == 0


def samples(text):
    return [s for family in text_string_to_metric_families(text) for s in family.samples]


def test_the_text_of_status_keeps_its_form():
    lines = exposition([look("A", ready=3).status], 1e9 + 0.2).splitlines()
    assert 'sacctl_ready{vhost="/",queue="q"} 3' in lines
    who = 'consumer="None1",host="h",connection_name=""'
    assert f'sacctl_active_consumer{{vhost="/",queue="q",{who}}} 1' in lines
    assert lines[-1] == "sacctl_status_timestamp_seconds 1000000000"


def test_an_age_and_a_doubt_are_metrics_only_where_there_is_one():
    def added(**fields):
        found = samples(exposition([look("?", **fields).status], 0))
        return {s.name: s.value for s in found if list(s.labels) == ["vhost", "queue"]}

    assert added() == {"sacctl_held": 0}
    expected = {"sacctl_oldest_message_age_seconds": 7.5, "sacctl_progress_unknown": 1}
    assert added(oldest_age=7.5, doubt="why") == expected | {"sacctl_held": 0}


def test_each_group_of_a_stream_has_its_own_series():
    seen = [look("A", "stream", 'a"\\', consumer_group=g, lag=n) for n, g in enumerate("xy")]
    chronicle = Chronicle()
    chronicle.record(seen, 0)
    text = view_text([each.status for each in seen], chronicle.stories, [], {})
    found = samples((text + counters_text(chronicle.stories)).decode())
    for name, values in ("sacctl_stream_lag", [0, 1]), ("sacctl_failovers_total", [0, 0]):
        series = [(*s.labels.values(), s.value) for s in found if s.name == name]
        assert series == [("/", 'a"\\', *each) for each in zip("xy", values, strict=True)]


def test_a_page_expires_by_itself():
    page = Page(expires=10, view=b"sacctl_ready 3\n")

    def at(now):
        found = {s.name: s.value for s in samples(page.respond("/metrics", now, 5)[1].decode())}
        return found, *(page.respond(path, now, 5)[0] for path in ("/ready", "/live"))

    assert at(10) == ({"sacctl_ready": 3, "sacctl_up": 1}, 200, 200)
    assert at(11) == ({"sacctl_up": 0}, 503, 200)
    assert at(16) == ({"sacctl_up": 0}, 503, 503)


@pytest.mark.parametrize("trouble", ["hangs", "stands still"])
def test_a_look_that_is_overdue_is_a_gap(monkeypatch, trouble):
    now, told, script = [0.0], [], iter(["A", trouble, "B"])

    async def scripted_look():
        word = next(script)
        if word == "hangs":
            await asyncio.Event().wait()
        now[0] += 3600 * (word == "stands still")
        return [look("B" if word == trouble else word)]

    @asynccontextmanager
    async def surveying(*_, groups):
        amqp = SimpleNamespace(link=None)
        yield SimpleNamespace(look=scripted_look, missing=[], amqp=lambda: amqp, take_turns=list)

    def tell(event, text="", **details):
        told.append((event, details.get("failover")))
        if details.get("identity") == CONSUMERS["B"].identity:
            raise EOFError

    fakes = {"surveying": surveying, "clock": lambda: now[0], "LOOK_PATIENCE": 0.01}
    for name, value in (fakes | {"SHORT_PAUSE": 0}).items():
        monkeypatch.setattr(watcher, name, value)
    broker, journal = SimpleNamespace(api_timeout=None, vhost="/"), SimpleNamespace(tell=tell)
    with pytest.raises(EOFError):
        asyncio.run(watcher.Watcher(broker, Selection(), Limits(), None, journal).run())
    each_time = [("watching", None), ("state", None), ("active", False)]
    assert told == [*each_time, ("blind", None), *each_time]


def test_a_doubt_is_told_when_it_begins_and_when_it_ends():
    chronicle, doubts = Chronicle(), [None, "for 60 s", "for 65 s", None]
    told = [each for doubt in doubts for each in chronicle.record([look("A", doubt=doubt)], 0)]
    assert [about["message"] for event, about in told if event == "doubt"] == ["for 60 s", None]


def test_many_stalled_queues_are_read_in_turn_and_none_is_forgotten():
    def stalled(name, **more):
        return Statistics(Queue(name, "/"), **more)

    async def in_full(queues):
        reads.append(len(queues))
        return [stalled(name, is_idle=True) for _, name in queues]

    gateway = Gateway(resolve(Choices(), Choices()))
    source, reads = ApiSource(gateway, Selection(), False), []
    source._each_in_full = in_full
    suspects = {("/", str(number)): stalled(str(number)) for number in range(250)}
    looks = [asyncio.run(source._in_turn(suspects)) for _ in range(4)]
    assert reads == [100] * 4
    assert [sum(each.is_idle for each in found) for found in looks] == [100, 200, 250, 250]
