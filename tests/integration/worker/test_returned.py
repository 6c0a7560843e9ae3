"""A quorum queue's returned messages keep their order, whoever returned them."""

import signal

import pytest

from tests.integration.harness import SAC, eventually, free_port, lines_of, sh

pytestmark = pytest.mark.each_version

NUMBERS = list(range(1, 31))


def without_api(lab):
    lab.env["SACCTL_API"] = f"http://127.0.0.1:{free_port()}"


def crash(lab, prefetch=10):
    consumer = lab.plain("theirs", prefetch=prefetch, reply=None)
    eventually(lambda: len(consumer.bodies) == prefetch)
    consumer.kill()
    eventually(lambda: lab.ready() > len(NUMBERS) - prefetch)


def crashed_queue(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments=SAC | {"x-queue-type": "quorum"})
    lab.send(*(b"%d\n" % number for number in NUMBERS))
    crash(lab)


def rest(lab, count):
    # The application comes back, and dies once more. A longer list would now be reordered.
    eventually(lambda: lab.ready() == count)
    crash(lab)
    reader = lab.plain("reader", prefetch=10)
    eventually(lambda: len(reader.bodies) == count)
    return list(map(int, reader.bodies))


@pytest.mark.parametrize("prefetch", [[], ["--prefetch", 3]])
def test_leaving_after_two_messages(lab, prefetch):
    crashed_queue(lab)
    assert lab.run("consume", "q", "--count", 2, *prefetch, "--", "cat").stdout == "1\n2\n"
    assert rest(lab, 28) == NUMBERS[2:]


def test_looking_at_the_head(lab):
    crashed_queue(lab)
    for _ in range(2):
        assert "2 bytes: 1" in lab.run("consume", "q", code=2).stderr
    assert rest(lab, 30) == NUMBERS


def test_stopping_between_two_attempts(lab):
    crashed_queue(lab)
    lab.worker("a", *sh("read -r n; [ $n != 3 ]")).said("attempt 2 of").stop()
    assert rest(lab, 28) == NUMBERS[2:]


def test_leaving_with_a_standby_in_line_and_no_api(lab):
    without_api(lab)
    crashed_queue(lab)
    handler = sh("cat >> seen; until [ -e go ]; do sleep 0.02; done")
    first = lab.worker("a", *handler)
    lab.worker("b", *handler)
    first.signal(signal.SIGTERM)
    first.said("stopping after")
    (lab.folder / "go").touch()
    eventually(lambda: len(lines_of(lab.folder / "seen")) == 30)
    assert list(map(int, lines_of(lab.folder / "seen"))) == NUMBERS


def test_a_worker_that_is_killed_had_all_of_them_in_hand(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments=SAC | {"x-queue-type": "quorum"})
    lab.send(*(b"%d\n" % number for number in NUMBERS))
    theirs = lab.plain("theirs", prefetch=10, reply=None)

    def listed(field):
        return lab.api("GET", "queues", lab.vhost, "q").get(field) == 10

    eventually(lambda: listed("messages_unacknowledged"))
    if lab.version >= (4,):
        theirs.kill()
        eventually(lambda: listed("messages_ready_returned"))
    worker = lab.worker("a", "--prefetch", 2, *sh("cat >> seen; sleep 999"))
    theirs.kill()
    eventually(lambda: lines_of(lab.folder / "seen"))
    worker.kill()
    assert rest(lab, 30) == NUMBERS


@pytest.mark.parametrize("has_standby", [False, True])
def test_a_kill_keeps_their_order_though_no_statistics_show_them(lab, has_standby):
    """K17."""
    lab.theirs("quorum", **{"delivery_limit": 20} if has_standby else {})
    lab.send(*(b"%d\n" % number for number in NUMBERS))
    crash(lab)
    handler = sh("cat >> seen; sleep 999")
    workers = [lab.worker(name, *handler, wait=False) for name in "ab"[: 1 + has_standby]]
    for times in range(1, len(workers) + 1):
        eventually(lambda times=times: len(lines_of(lab.folder / "seen")) == times)
        active = lab.status()["active"]["name"]
        workers["ab".index(active)].kill()
    assert set(map(int, lines_of(lab.folder / "seen"))) == {1}
    assert rest(lab, 30) == NUMBERS


def test_a_message_that_kills_each_worker_is_not_dropped(lab):
    """K16."""
    lab.theirs("quorum", delivery_limit=4)
    lab.send(b"1", b"2")
    for number in range(6):
        worker = lab.worker(f"w{number}", *sh("touch seen; sleep 999"), wait=False)
        seen, stays_out = lab.folder / "seen", "a message is close to that limit"
        eventually(lambda w=worker, s=seen, text=stays_out: s.exists() or text in w.err.read_text())
        worker.kill()
        if not seen.exists():
            break
        seen.unlink()
    reader = lab.plain("reader")
    eventually(lambda: b"2" in reader.bodies)
    assert reader.bodies == [b"1", b"2"]


def test_looking_adds_no_returns_near_the_delivery_limit(lab):
    lab.declare("quorum", "--arg", "x-delivery-limit=2")
    lab.send(*(b"%d" % number for number in NUMBERS))
    crash(lab, prefetch=1)
    lab.run("consume", "q", code=2)
    reader = lab.plain("reader")
    eventually(lambda: b"30" in reader.bodies)
    assert list(map(int, reader.bodies)) == NUMBERS


@pytest.mark.parametrize("has_api", [True, False])
def test_looking_adds_no_returns_under_a_limit_that_no_statistics_show(lab, has_api):
    policy = {"pattern": "^q$", "definition": {"delivery-limit": 3}}
    lab.api("PUT", "policies", lab.vhost, "limit", **policy)
    crashed_queue(lab)
    crash(lab)
    if not has_api:
        without_api(lab)
    # From 4.3 on, the nacks by which it goes round them do not count.
    can_go_round = has_api and lab.version >= (4, 3)
    said = lab.run("consume", "q", code=2).stderr
    assert ("is near, or cannot be read" in said) != can_go_round
    reader = lab.plain("reader")
    eventually(lambda: b"30\n" in reader.bodies)
    assert (list if can_go_round else sorted)(map(int, reader.bodies)) == NUMBERS


def test_a_head_that_expires_on_its_return_takes_no_other_along(lab):
    lab.declare("quorum", "--arg", "x-delivery-limit=20")
    lab.send(b"1", expiration="4000")
    lab.send(*(b"%d" % number for number in NUMBERS[1:]))
    crash(lab)
    lab.worker("a", "--", "false").said("attempt 7 of").stop()
    reader = lab.plain("reader")
    eventually(lambda: b"30" in reader.bodies)
    assert list(map(int, reader.bodies))[-29:] == NUMBERS[1:]


@pytest.mark.rabbitmq(since="4.0")
def test_a_worker_goes_on_in_order_after_one_that_preempted_it_has_died(lab):
    lab.declare("quorum")
    worker = lab.worker("a", *sh("cat >> seen"))
    lab.send(b"1\n", b"2\n")
    eventually(lambda: len(worker.records) == 2)
    theirs = lab.plain("theirs", prefetch=10, priority=5, reply=None)
    lab.send(*(b"%d\n" % number for number in NUMBERS[2:]))
    # 3.10 ignores the priority.
    eventually(lambda: len(theirs.bodies) == 10 or lab.version < (4,))
    theirs.kill()
    eventually(lambda: len(worker.records) == 30)
    assert list(map(int, lines_of(lab.folder / "seen"))) == NUMBERS
