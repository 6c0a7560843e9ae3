from hypothesis import given
from hypothesis import strategies as st

from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.queues import Policy, Queue
from sacctl.worker.logic.lease import Lease


@given(st.integers(1, 3600), st.none() | st.integers(1, 600_000), st.booleans())
def test_a_lease_ends_before_the_broker_can_promote_a_standby(heartbeat, milliseconds, by_policy):
    setting = {} if milliseconds is None else {"consumer-disconnected-timeout": milliseconds}
    arguments = {f"x-{name}": value for name, value in setting.items()}
    queue = Queue(
        "q", "/", "quorum", *(({}, Policy("p", 0, setting)) if by_policy else [arguments])
    )
    term = Behaviour(queue, (4, 3)).lease_term(heartbeat)
    assert term < min(2 * heartbeat, 45, (milliseconds or 60_000) / 1000)


def test_it_runs_from_when_the_proof_was_asked_for():
    lease = Lease(1.0, now=0)
    assert not lease.may_start(0)
    lease.renew(asked=0.1, now=0.4)
    for now in 0.5, 1.0:
        lease.tick(now)
    assert lease.may_start(1.09) and not lease.may_start(1.1)


def test_neither_a_ping_nor_an_excuse_lets_anything_start():
    for prolong in (
        lambda lease: lease.keep_alive(0.5, 0.5),
        lambda lease: lease.extend_while_receiving(0.55, None),
    ):
        lease = Lease(1.0, now=0)
        lease.renew(asked=0, now=0)
        prolong(lease)
        assert lease.expires > 1 and not lease.may_start(0.55)


def test_after_standing_still_an_older_proof_proves_nothing():
    lease = Lease(30, now=0)
    lease.renew(asked=0, now=0)
    assert not lease.may_start(5)
    lease.tick(5)
    lease.renew(asked=0.1, now=5)
    assert not lease.may_start(5)
    lease.renew(asked=5, now=5.1)
    assert lease.may_start(5.1)
