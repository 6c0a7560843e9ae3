"""The last release and this one, side by side."""

import sys

import pytest

from tests.integration.harness import ROOT, Accounts, eventually
from tests.integration.roles.test_partitions import settle
from tests.integration.traffic import UNWATCHED, bodies, plain_queue, route

pytestmark = pytest.mark.any_version

RELEASE = "52f7a62"


@pytest.fixture
def released(lab):
    """The variables that make `sacctl` the released one."""
    lab.shell(f"set -o pipefail; mkdir old; git -C '{ROOT}' archive {RELEASE} sacctl | tar -xC old")
    env = {"PYTHONPATH": str(lab.folder / "old")}
    where = lab.run("-c", "import sacctl; print(sacctl.__file__)", program=sys.executable, env=env)
    assert where.stdout.startswith(env["PYTHONPATH"])
    return env


def test_they_share_a_queue_through_a_rolling_upgrade(lab, kind, released):
    lab.declare(kind)
    # A successor that did not understand its predecessor's word would wait this out.
    options = "--prefetch", 5, "--takeover-delay", "1h", "--", "true"
    old, new = lab.worker("old", *options, env=released), lab.worker("new", *options)
    lab.load()
    for active, env in (old, {}), (new, released):
        active.handles(10)
        lab.run("handover", "q", "--yes", env=env)
    old.handles(10).stop()
    new.handles(10)
    assert len(lab.verify_load("--strict")["failovers"]) == 3


def test_they_share_a_group_through_a_rolling_upgrade(lab, kind, released):
    lab.declare(kind, "--partitions", 6)
    old = [lab.worker(f"old{index}", "--", "true", env=released) for index in range(2)]
    lab.load("q", "--rate", 100, "--keys", 60)
    for index, worker in enumerate(old):
        new = lab.worker(f"new{index}", "--", "true")
        settle(lab, 2, 2, 2)
        lab.run("wait", "q", "--standbys", 2, env=released)
        new.handles(10)
        worker.handles(10).stop()
    settle(lab, 3, 3)
    assert lab.verify_load("--strict")["sequences"] == 60


def test_they_take_turns_with_held_keys_and_neither_sees_a_loss(lab, kind, released):
    lab.declare(kind)
    accounts = Accounts(lab)
    active = accounts.worker("w0", env=released)
    accounts.hold(active)
    for number, key in enumerate("cdef", 1):
        successor = accounts.worker(f"w{number}", env={} if number % 2 else released)
        active.stop() if number > 2 else active.kill()
        accounts.send(key.upper() + f"{key}ab" * 10)
        active = successor.wait_for("held", key=key)
    accounts.worker("last")
    accounts.fix()
    active.kill()
    accounts.wait_for()


def test_park_says_when_only_released_workers_could_have_noted_it(lab, released):
    """C17."""
    lab.declare()
    old = lab.worker("old", "--", "grep", "-q", "good", env=released)
    lab.send(b"bad", b"good")
    old.wait_for("failed")
    assert "`verify` may report it lost" in lab.run("park", "q", "--yes").stderr
    assert eventually(lambda: old.records)[0]["body"] == "good"


@pytest.mark.parametrize(("way", "end"), [([], "q"), (["--abort"], "old")])
def test_a_migration_that_the_release_began_is_finished_or_aborted(lab, released, way, end):
    plain_queue(lab)
    route(lab, b"before")
    migrate = "migrate", "old", "q", "--yes"
    assert "timed out" in lab.run(*migrate, *UNWATCHED, "--timeout", 1, env=released, code=1).stderr
    route(lab, b"during")
    assert bodies(lab, "old") == [b"before"]
    lab.run(*migrate, *way)
    route(lab, b"after")
    assert bodies(lab, end) == [b"during", b"after"]


def test_what_the_release_left_of_its_migrations_is_converted(lab, released):
    """C15."""
    plain_queue(lab)
    lab.run("migrate", "old", "q", "--yes", *UNWATCHED, env=released)
    lab.send(b"waits")
    lab.run("migrate", "q", "next", "--yes", *UNWATCHED, "--timeout", 1, env=released, code=1)
    assert lab.dangling_sources() == {"sacctl.retired", "sacctl.migrations"}
    assert {"old-queue", "migrating"} <= lab.findings().keys()
    assert lab.dangling_sources() == set()
    assert {"old-queue", "migrating"} <= lab.findings().keys()


def test_a_worker_that_is_too_old_to_obey_makes_a_pause_refuse(lab, released):
    lab.declare()
    lab.worker("new")
    lab.worker("old", env=released)
    assert "old is too old" in lab.run("pause", "q", "--yes", "--force", code=1).stderr
    assert lab.status()["paused"] is None
