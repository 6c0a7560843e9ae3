from hypothesis import given
from hypothesis import strategies as st

from sacctl.core.lease import Lease, lease_term


@given(st.integers(1, 3600), st.none() | st.integers(2, 600))
def test_a_lease_ends_before_the_broker_can_promote_a_standby(heartbeat, disconnected_timeout):
    term = lease_term(heartbeat, disconnected_timeout)
    assert term < min(2 * heartbeat, disconnected_timeout or 10**6)


def test_it_runs_from_when_the_ping_was_sent():
    lease = Lease(1.0, now=0)
    assert not lease.may_start(0)
    lease.renew(ping_sent=0.1)
    for now in 0.5, 1.0:
        lease.tick(now)
    assert lease.may_start(1.09) and not lease.may_start(1.1)


def test_after_standing_still_an_older_ping_proves_nothing():
    lease = Lease(60, now=0)
    lease.renew(ping_sent=0)
    assert not lease.may_start(5)
    lease.tick(5)
    lease.renew(ping_sent=0.1)
    assert not lease.may_start(5)
    lease.renew(ping_sent=5)
    assert lease.may_start(5.1)
