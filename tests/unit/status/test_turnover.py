"""Consumers that keep dying, told from deploys and requeues by what the broker would report."""

from bisect import bisect

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from sacctl.rabbit.queues import SAC, Queue
from sacctl.rabbit.statistics import Connection, Counts, Row, Series, Statistics, Trends
from sacctl.status.logic.evidence import BrokerFacts, Evidence
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.observation import Observer

NOW, LONG_AGO = 10_000, 1000


def counter(moments, now):
    moments = sorted(moments)
    return Series([(at, bisect(moments, at)) for at in range(now - 600, now + 1, 5)])


def evidence(count, endings, now, requeues=(), is_busy=True, others_close=()):
    """Of `count` consumers, of which the active one ends at each of `endings`, and comes back."""
    endings = [at for at in endings if at <= now]
    born = list(enumerate([LONG_AGO] * count + endings))[-count:]
    rows = [Row("None1", n == born[0][0], connection=str(n), channel=f"{n} (1)") for n, _ in born]
    trends = Trends(
        lengths=counter([], now),
        revisions=counter(range(now - 600, now, 5), now),
        redeliveries=counter([*endings * is_busy, *requeues], now),
    )
    return Evidence(
        Statistics(Queue("q", "/", "classic", {SAC: True}), rows, "None1", trends=trends),
        BrokerFacts((4, 0), keeps_rates=True),
        Counts(0, count),
        connections={str(n): Connection(since=at) for n, at in born},
        closings=counter([*endings, *others_close], now),
        looked=now - NOW,
    )


def is_flapping(*looks):
    observer = Observer(Limits())
    statuses = [observer.observe([each], thorough=True)[0].status for each in looks]
    return any(finding.code == "flapping" for each in statuses for finding in each.findings)


@given(st.integers(1, 4), st.integers(3, 60), st.integers(0, 2))
def test_one_look_finds_crashes_under_traffic(count, pause, since):
    endings = range(NOW - since - 595 // pause * pause, NOW - since + 1, pause)
    assert is_flapping(evidence(count, endings, NOW))


@given(st.integers(1, 5), st.integers(2, 5))
def test_a_short_watch_finds_crashes_on_an_idle_queue(count, pause):
    endings = range(NOW - 300, NOW + 20, pause)
    looks = [evidence(count, endings, NOW + later, is_busy=False) for later in range(13)]
    assert not is_flapping(looks[0]) and is_flapping(*looks)
    assert Observer(Limits()).observe(looks[:1], thorough=True)[0].may_flap


@given(st.integers(1, 12), st.integers(1, 40), st.booleans(), st.booleans())
def test_a_deploy_is_none_however_long_it_is_watched(count, pause, is_busy, broker_churns):
    endings = [NOW + 20 + number * pause for number in range(count)]
    others = range(NOW - 600, NOW + 600, 3) if broker_churns else ()
    looks = range(NOW, endings[-1] + 30, 7)
    assert not is_flapping(*(evidence(count, endings, at, (), is_busy, others) for at in looks))


@given(st.integers(1, 5), st.integers(1, 60), st.integers(0, 40))
def test_a_deploy_of_consumers_that_requeue_is_none(count, pause, since):
    endings = [NOW - since - number for number in reversed(range(count))]
    assert not is_flapping(evidence(count, endings, NOW, range(NOW - 590, NOW, pause)))


def test_a_deploy_and_then_fewer_consumers_is_none():
    endings = [NOW + 10 * number for number in range(1, 13)]
    before = [evidence(12, endings, at) for at in range(NOW, NOW + 125, 5)]
    assert not is_flapping(*before, evidence(2, endings, NOW + 125))
    assert not is_flapping(evidence(2, endings[:7], NOW + 75))


def test_without_the_consumers_ages_it_is_not_known():
    seen = replace(evidence(3, range(NOW - 300, NOW, 15), NOW), connections={})
    (observation,) = Observer(Limits()).observe([seen], thorough=True)
    assert not is_flapping(seen) and "keep restarting" in observation.status.unknown[0]


def test_it_ends_when_the_consumers_stay():
    endings = range(NOW - 300, NOW + 1, 5)
    assert is_flapping(evidence(3, endings, NOW))
    assert not is_flapping(evidence(3, endings, NOW + 60))
