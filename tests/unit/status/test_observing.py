import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from rich.console import Console

from sacctl.broker.link import silent_leader
from sacctl.cli.status_view import StatusView
from sacctl.rabbit.protocol import Answer, Identity, Seat
from sacctl.rabbit.queues import SAC, Policy, Queue
from sacctl.rabbit.statistics import (
    ROW_LAG,
    TAG_LAG,
    Counts,
    Position,
    Row,
    Series,
    Statistics,
    Trends,
)
from sacctl.status.logic.emptiness import Emptiness, Empty
from sacctl.status.logic.evidence import BrokerFacts, Evidence
from sacctl.status.logic.groups import group_status
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.observation import Observer
from sacctl.status.logic.progress import drain_forecast, stalled_for
from sacctl.status.logic.role import StreamGroups
from sacctl.status.logic.status import Consumer, Status
from tests.unit.reports import report_of

A, B = Identity("a", "h", 1, "0000000a"), Identity("b", "h", 2, "0000000b")


def evidence(rows, tag=None, kind="classic", version=(4, 0), statistics=None, **more):
    queue = Queue("q", "/", kind, {SAC: True})
    broker = BrokerFacts(version, keeps_rates=True)
    return Evidence(Statistics(queue, rows, tag, **statistics or {}), broker, **more)


def observe(seen, observer=None):
    return (observer or Observer(Limits())).observe([seen], thorough=True)[0]


def likely(*args, **more):
    return observe(evidence(*args, **more)).likely


def confirmed_after(seen):
    observer = Observer(Limits())
    times = (half / 2 for half in range(40))
    return next(t for t in times if observe(replace(seen, looked=t), observer).status.active)


def answer(worker, joined_ago, delivered_ago=None, turn=1):
    seat = Seat("q", worker.tag(turn), joined_ago, joined_ago, delivered_ago, 0, False, None)
    return Answer(report_of(worker, [seat]), 100.0, 100.01)


@pytest.mark.parametrize(
    ("rows", "tag"),
    [
        ([Row("b")], "b"),
        ([Row("b", flagged=True)], "dead"),
        ([Row("b", flagged=True)], None),
        ([Row("twin", flagged=True), Row("twin", flagged=True)], "twin"),
        ([], "dead"),
        (None, "b"),
    ],
)
def test_evidence_that_does_not_agree_names_nobody(rows, tag):
    status = likely(rows, tag)
    assert (status.state, status.active, status.ready) == ("unconfirmed", None, None)


@pytest.mark.parametrize(("tag", "standbys"), [("b", "0"), ("dead", "?")])
def test_a_list_does_not_count_an_unconfirmed_consumer_as_a_standby(tag, standbys):
    seen = evidence([Row("b", flagged=True)], tag, "quorum", statistics={"consumers": 1})
    console = Console(width=100, record=True)
    console.print(
        StatusView([observe(seen).likely, Status("other", "/", "classic", "not-sac")], None)
    )
    rows = [line.split() for line in console.export_text().splitlines()]
    assert [row[3] for row in rows if row[1:2] == ["q"]] == [standbys]


def test_only_a_classic_queues_live_count_stands_in_for_its_tag():
    rows = [Row("b", flagged=True, connection="c")]
    assert likely(rows, "dead", counts=Counts(0, 1)).active.name == "b"
    assert likely(rows, "dead", counts=Counts(0, 2)).active is None
    assert likely(rows, "dead", "quorum", counts=Counts(0, 1)).active is None


def test_a_classic_queues_count_shows_which_rows_have_outlived_their_consumers():
    gone, here = Row("gone", flagged=True), Row("here", flagged=True, connection="c")
    for source in {"counts": Counts(0, 1)}, {"statistics": {"consumers": 1}}:
        status = observe(evidence([gone, here, Row("also gone")], "here", **source)).status
        assert (status.active.name, status.standbys, status.unlisted) == ("here", [], 0)
    assert likely([gone], "gone", counts=Counts(0, 0)).state == "no-consumers"
    # One of these two is there, over a protocol that has no channels.
    status = likely([here, Row("x"), Row("y")], "here", counts=Counts(0, 2))
    assert (status.standbys, status.unlisted) == ([], 1)


def test_a_row_with_no_connection_has_to_outlast_any_newcomers_listing():
    bare = evidence([Row("bare", flagged=True)], "bare", counts=Counts(0, 1))
    assert confirmed_after(bare) == ROW_LAG
    rows = [Row("here", flagged=True, connection="c"), Row("bare")]
    with_only_the_api = evidence(rows, "here", statistics={"consumers": 2})
    assert confirmed_after(with_only_the_api) == ROW_LAG
    for seen in bare, with_only_the_api:
        assert Observer(Limits()).observe([seen], thorough=False)[0].status.active is None


@pytest.mark.parametrize(
    ("gone", "line"), [("a", (None, ["b"], 1)), ("b", ("a", [], 1)), (None, ("a", ["b"], 0))]
)
def test_a_long_watch_notices_that_a_row_has_lost_its_connection(gone, line):
    observer = Observer(Limits())
    for looked, without in (0, None), (60, gone):
        rows = [Row(tag, tag == "a", connection=None if tag == without else tag) for tag in "ab"]
        status = observe(evidence(rows, "a", counts=Counts(0, 2), looked=looked), observer).status
    names = [each.name for each in status.standbys]
    assert (status.active and status.active.name, names, status.unlisted) == line


def test_a_workers_word_replaces_its_stale_row():
    rows = [Row(A.tag(1), flagged=True), Row(B.tag(1))]
    answers = [answer(A, 0.1, turn=2), answer(B, 9, delivered_ago=0.01)]
    status = likely(rows, A.tag(1), "quorum", answers=answers, watched=0.02)
    assert (status.active.name, status.next, status.standbys[0].tag) == ("b", "a", A.tag(2))


def test_an_old_delivery_proves_nothing_where_a_consumer_can_be_pre_empted():
    answers = [answer(A, 60, delivered_ago=30)]
    assert likely([], None, "quorum", (3, 10), answers=answers).active.name == "a"
    assert likely([], None, "quorum", (4, 0), answers=answers).active is None
    just_before = [answer(A, 60, delivered_ago=2.1)]
    assert likely([], None, "quorum", answers=just_before, watched=2.09).active is None
    agreed = evidence([Row(A.tag(1), flagged=True)], A.tag(1), "quorum", answers=answers)
    assert confirmed_after(agreed) == 0
    assert confirmed_after(replace(agreed, needs_proof=True)) == ROW_LAG
    ranked = [Row("a", flagged=True, priority=5, connection="c")]
    assert confirmed_after(evidence(ranked, "a", "quorum")) == ROW_LAG


def test_order_of_joining_counts_only_if_it_is_certain_and_everyone_answers():
    clear, close = [answer(A, 5), answer(B, 4)], [answer(A, 5), answer(B, 4.999)]
    assert likely([], answers=clear, counts=Counts(0, 2)).active.name == "a"
    assert likely([], answers=clear, counts=Counts(0, 3)).active is None
    assert likely([], answers=close, counts=Counts(0, 2)).active is None
    assert likely([], kind="quorum", answers=clear[:1], counts=Counts(0, 1)).active is None


def test_priorities_make_an_answer_wait():
    low, high = Row("low", flagged=True), Row("high", flagged=True, priority=5)
    assert confirmed_after(evidence([low, high], "high", "quorum")) == TAG_LAG
    assert likely([low, high], "low", "quorum").active is None


def test_a_blank_count_that_came_late_is_no_count():
    late = silent_leader("q")
    status = likely([], kind="quorum", counts=late, statistics={"ready": 0, "consumers": 0})
    assert (status.state, status.ready) == ("unconfirmed", None)
    assert likely([], counts=late).state == "no-consumers"


def test_a_quorum_queue_is_drained_only_by_a_report_from_after_the_first_look():
    def unmet(revision, unacked=0):
        statistics = {"ready": 0, "unacked": unacked, "revision": revision}
        at = 3 * next(looks)
        seen = evidence([], kind="quorum", counts=Counts(0, 0), statistics=statistics, looked=at)
        return not isinstance(drain.judge(observe(seen)), Empty)

    drain, looks = Emptiness(), iter(range(100))
    assert all([unmet(1), unmet(1), unmet(2), unmet(3, unacked=1), *map(unmet, (4, 4, 5, 6))])
    assert not unmet(6)


def reported(value_at, interval, phase, start, now):
    """Samples of a figure that is reported every `interval`, from `start` on."""

    def sample(moment):
        last = moment - (moment - start - phase) % interval
        return value_at(last) if last > start else 0

    return Series([(moment, sample(moment)) for moment in range(now - 600, now + 1, 5)])


@given(
    st.sampled_from(["classic", "quorum"]),
    st.sampled_from([5, 15, 30, 60, 120]),
    st.integers(0, 4),
    st.integers(1, 200),
    st.none() | st.integers(0, 300),
    st.sampled_from([0, 5, 20]),
)
def test_a_stall_is_found_and_never_made_up(kind, interval, phase, age, hung_for, inflow):
    """A consumer that acks 10 a second from `start`, and may have hung."""
    start, now = 1000, 1000 + 5 * age
    hung_at = now if hung_for is None else max(start, now - hung_for)

    def series(value_at, every=interval):
        return reported(value_at, every, phase, start, now)

    acks = series(lambda at: 10 * (min(at, hung_at) - start))
    every = interval if kind == "classic" else 5
    trends = Trends(
        unacked=series(lambda _: 1, every),
        ready=series(lambda at: 10**6 + inflow * at - 10 * min(at, hung_at), every),
        publishes=series(lambda at: inflow * at),
        acks=acks,
        deliveries=series(lambda at: 1 + 10 * (min(at, hung_at) - start)),
        revisions=series(lambda at: at, every),
    )
    stalled = stalled_for(evidence([], kind=kind, statistics={"trends": trends})) or 0
    assert stalled <= now - hung_at + 5
    assert stalled or now - hung_at < 3 * interval + 20
    assert hung_for is not None or len(acks.changes) < 3 or acks.rate == 10


def test_a_consumer_that_rejects_is_not_stalled():
    def series(value_at):
        return reported(value_at, 5, 0, 1000, 1200)

    trends = Trends(
        ready=series(lambda at: at),
        unacked=series(lambda _: 1),
        deliveries=series(lambda at: 10 * at),
        revisions=series(lambda at: at),
    )
    assert not stalled_for(evidence([], statistics={"trends": trends}))


def abandoned(redelivered_at=(), ready=6, **more):
    """The status of a queue that nobody consumes, and that last reported six messages."""
    trends = Trends(redeliveries=lengths(lambda at: 6 * sum(at >= t for t in redelivered_at)))
    statistics = {"trends": trends, "consumers": 0, "ready": 6, "unacked": 0, "ack_rate": 0.02}
    seen = evidence([], statistics=statistics, counts=Counts(ready, 0), **more)
    return observe(seen).status


def fixes_in(status):
    return {finding.code: finding.fix for finding in status.findings}


@pytest.mark.parametrize(
    ("redelivered_at", "ready", "is_loop"),
    [((400, 500, 590), 6, True), ((400, 590), 6, False), ((400, 500, 590), 5, False)],
    ids=["three crashes", "a failover and a peek", "the head was parked a moment ago"],
)
def test_a_crash_loop_needs_three_returns_and_the_same_head(redelivered_at, ready, is_loop):
    assert ("crash-loop" in fixes_in(abandoned(redelivered_at, ready))) == is_loop


def test_whoever_restarts_hung_consumers_is_first_sent_to_the_head():
    assert "`sacctl peek q`" in fixes_in(abandoned())["no-consumer"]
    assert "peek" not in fixes_in(abandoned(ready=0))["no-consumer"]


def test_a_parked_message_does_not_show_that_workers_serve_the_queue():
    assert fixes_in(abandoned(parked=1))["no-consumer"] == fixes_in(abandoned())["no-consumer"]


def test_a_queue_that_nobody_consumes_has_no_time_to_drain():
    status = abandoned()
    assert "drain" not in drain_forecast(status)
    assert "drain" in drain_forecast(replace(status, state="active"))


def fixes(queue):
    seen = Evidence(Statistics(queue), BrokerFacts((4, 0)))
    return fixes_in(observe(seen).status)


def test_a_new_queue_keeps_an_overflow_that_is_safe():
    arguments = {"x-message-ttl": 5, "x-max-length": 2, "x-overflow": "reject-publish-dlx"}
    queue = Queue("q", "/", "classic", {SAC: True} | arguments, Policy("p", 0, {}))
    fix = fixes(queue)["message-ttl"]
    assert "x-overflow=reject-publish-dlx" in fix and "policy 'p'" in fix


def lengths(value_at):
    return Series([(at, value_at(at)) for at in range(0, 601, 5)])


def after_a_while(seen):
    observer = Observer(Limits())
    observe(seen, observer)
    return observe(replace(seen, looked=TAG_LAG), observer).status


@pytest.mark.parametrize(
    ("kind", "waiting", "state"),
    [(None, 1, "no-active"), (None, 0, "unconfirmed"), ("amqp-1.0", 1, "active")],
)
def test_a_restart_is_advised_only_if_messages_wait_for_one_that_has_gone(kind, waiting, state):
    trends = {"trends": Trends(lengths=lengths(lambda _: waiting))}
    rows = [Row("0", flagged=True, kind=kind)]
    status = after_a_while(evidence(rows, "0", "quorum", (4, 3), trends, counts=Counts(waiting, 1)))
    advises_restart = any("restart_server" in finding.fix for finding in status.findings)
    assert (status.state, advises_restart) == (state, state == "no-active")


@pytest.mark.parametrize(("tags", "active"), [("00", "0"), ("01", None)])
def test_a_dead_row_with_no_channel_hides_the_name_only_if_it_differs(tags, active):
    rows = [Row(tag, flagged=True, kind="amqp-1.0") for tag in tags]
    status = after_a_while(evidence(rows, "0", counts=Counts(0, 1)))
    assert (status.active and status.active.name, status.standbys) == (active, [])


@pytest.mark.parametrize(
    ("length_at", "published_at", "is_in_doubt"),
    [
        (lambda _: 1, lambda _: 0, True),
        (lambda at: 1 + at, lambda at: at, True),
        (lambda _: 1, lambda at: at, False),
        (lambda at: 1000 - at, lambda _: 0, False),
        (lambda at: at > 570, lambda _: 0, False),
    ],
)
def test_uncounted_acks_are_a_doubt_unless_messages_are_seen_to_go(
    length_at, published_at, is_in_doubt
):
    trends = {"trends": Trends(lengths=lengths(length_at), publishes=lengths(published_at))}
    rows = [Row("0", flagged=True, kind="amqp-1.0"), Row("0", kind="amqp-1.0")]
    status = after_a_while(evidence(rows, "0", statistics=trends, counts=Counts(1, 2)))
    assert (status.findings, status.doubt is not None) == ([], is_in_doubt)


@pytest.mark.parametrize(("stated", "age"), [(900, 100), (1001, 0), (900_000, None), (0, None)])
def test_a_timestamp_that_is_no_time_in_seconds_gives_no_age(stated, age):
    seen = evidence([], statistics={"head_timestamp": stated}, counts=Counts(1, 0), time=1000)
    assert observe(seen).status.oldest_age == age


def stream(*rows, **more):
    return Evidence(Statistics(Queue("s", "/", "stream"), list(rows)), BrokerFacts((4, 3)), **more)


@pytest.mark.parametrize(("offset", "is_in_doubt"), [(5, True), (6, False)])
def test_a_streams_consumer_that_lags_and_is_sent_nothing_is_a_doubt(offset, is_in_doubt):
    observer = Observer(Limits())
    for looked, position in (0, Position(5, 10)), (61, Position(offset, 90)):
        row = Row("t", flagged=True, connection="c", consumer_group="g", position=position)
        status = observe(stream(row, looked=looked), observer).status
    assert (status.lag, status.doubt is not None) == (90, is_in_doubt)


def test_a_streams_group_is_remembered_through_a_restart_for_an_hour():
    def groups_at(time, *rows):
        seen = Observer(Limits(), groups).observe([stream(*rows, time=time, is_named=False)], True)
        return [each.status.consumer_group for each in seen]

    groups = StreamGroups()
    assert groups_at(0, Row("t", consumer_group="g")) == groups_at(3000) == ["g"]
    assert groups_at(3700) == []


def test_consumers_that_cannot_be_told_apart_are_one_share():
    def partition(index):
        active = Consumer(str(index), str(index), None, None, None, None, kind="amqp-1.0")
        return Status(f"g.{index}", "/", "quorum", "active", active=active, group="g")

    (share,) = group_status([partition(0), partition(1)]).workers
    assert (share.label, share.partitions) == ("amqp-1.0 consumers", ["g.0", "g.1"])


@pytest.mark.parametrize(
    ("tag", "waiting", "fix"),
    [("gone", 1, "rabbitmqctl eval"), ("gone", 0, None), (None, 1, "# start a new consumer")],
)
def test_a_queue_that_names_a_consumer_whose_row_has_gone_is_wedged(tag, waiting, fix):
    trends = {"trends": Trends(lengths=lengths(lambda _: waiting))}
    rows, counts = [Row("standby", connection="c")], Counts(waiting, 1)
    status = after_a_while(evidence(rows, tag, "quorum", (4, 3), trends, counts=counts))
    fixes = [each.fix[: len(fix or "")] for each in status.findings if each.code == "no-active"]
    assert fixes == ([fix] if fix else [])
