"""`migrate --abort`."""

import pytest

from tests.integration.traffic import (
    UNWATCHED,
    Traffic,
    bodies,
    plain_queue,
    route,
    take_all,
    topology,
)

MIGRATE = "migrate", "old", "q", "--yes", *UNWATCHED
ABORT = "migrate", "old", "q", "--yes", "--abort"


def switch(lab, *options):
    lab.send(b"first", queue="old")
    assert "timed out" in lab.run(*MIGRATE, *options, "--timeout", 1, code=1).stderr


@pytest.mark.quick
@pytest.mark.parametrize("shape", ["--type quorum", "--partitions 3 --key routing-key"])
def test_with_quiet_publishers_all_goes_back_in_order(lab, shape):
    plain_queue(lab)
    switch(lab, *shape.split())
    sent = [b"%d" % number for number in range(700)]
    route(lab, *sent, user_id="guest", headers={"n": 1})
    assert lab.json(*ABORT, "--dry-run")["state"] == "planned"
    result = lab.json(*ABORT)
    assert (result["moved"], result["late"], result["has_copies"]) == (700, 0, False)
    route(lab, b"last")
    taken = take_all(lab, "old")
    assert [body for _, _, body in taken] == [b"first", *sent, b"last"]
    assert taken[1][:2] == ("order.1", lab.properties(user_id="guest", headers={"n": 1}))
    assert "No migration" in lab.run(*ABORT).stdout
    lab.run("delete", "q", "--yes")
    assert topology(lab) == ({"old"}, {("amq.topic", "old")})


@pytest.mark.any_version
def test_under_live_publishers_it_needs_force_and_counts_the_late_ones(lab):
    plain_queue(lab)
    traffic = Traffic(lab, pause=0.02)
    assert "timed out" in lab.run(*MIGRATE, "--timeout", 1, code=1).stderr
    assert "--force" in lab.run(*ABORT, code=1).stderr
    assert "--abort" not in lab.findings()["migrating"]["fix"]
    result = lab.json(*ABORT, "--force")
    traffic.consume_plainly("old")
    sequences = traffic.assert_none_lost("old")
    overtaken = sum(n < max(each[: at + 1]) for each in sequences for at, n in enumerate(each))
    assert overtaken <= result["late"] < result["moved"]
    assert all(len(each) == len(set(each)) for each in sequences)


@pytest.mark.any_version
def test_a_consumer_that_binds_old_again_leaves_a_way_back(lab):
    plain_queue(lab)
    switch(lab)
    route(lab, b"only new")
    plain_queue(lab)
    route(lab, b"both")
    assert " ".join(("sacctl", *ABORT[:3], "--abort")) in lab.run(*MIGRATE, code=1).stderr
    assert "some messages twice" in lab.run(*ABORT).stdout
    route(lab, b"last")
    assert bodies(lab, "old") == [b"first", b"both", b"only new", b"both", b"last"]
    assert lab.ready() == 0


@pytest.mark.any_version
def test_an_abort_that_a_full_queue_stops_is_reported_and_goes_on_later(lab):
    plain_queue(lab)
    lab.api("PUT", "policies", lab.vhost, "small", pattern="^old$", definition={"max-length": 2})
    switch(lab)
    route(lab, b"1", b"2")
    refusal = lab.run(*ABORT, code=1).stderr
    assert "could be lost" in refusal and "with 1 message moved back" in refusal
    assert "being aborted" in lab.run(*MIGRATE, code=1).stderr
    assert bodies(lab, "old") == [b"first", b"1"]
    lab.api(
        "PUT", "policies", lab.vhost, "small", pattern="^old$", definition={"message-ttl": 10**6}
    )
    assert "nobody consumes 'old'" in lab.run(*ABORT, code=1).stderr
    lab.api("DELETE", "policies", lab.vhost, "small")
    lab.fix(lab.findings()["migrating"], "--yes")
    assert bodies(lab, "old") == [b"2"]
