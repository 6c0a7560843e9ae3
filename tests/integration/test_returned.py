"""A quorum queue's returned messages keep their order, whoever returned them."""

import signal

import pytest

from tests.integration.harness import SAC, eventually, free_port, lines_of, sh

NUMBERS = list(range(1, 31))


@pytest.fixture(params=["api", "no api"])
def source(request, lab):
    if request.param == "no api":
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
def test_leaving_after_two_messages(lab, source, prefetch):
    crashed_queue(lab)
    assert lab.run("consume", "q", "--count", 2, *prefetch, "--", "cat").stdout == "1\n2\n"
    assert rest(lab, 28) == NUMBERS[2:]


def test_looking_at_the_head(lab, source):
    crashed_queue(lab)
    for _ in range(2):
        assert "2 bytes: 1" in lab.run("consume", "q", code=2).stderr
    assert rest(lab, 30) == NUMBERS


def test_stopping_between_two_attempts(lab, source):
    crashed_queue(lab)
    lab.worker("a", *sh("read -r n; [ $n != 3 ]")).said("attempt 2 of").stop()
    assert rest(lab, 28) == NUMBERS[2:]


def test_leaving_with_a_standby_in_line(lab):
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


def test_looking_adds_no_returns_near_the_delivery_limit(lab):
    lab.declare("quorum", "--arg", "x-delivery-limit=2")
    lab.send(*(b"%d" % number for number in NUMBERS))
    crash(lab, prefetch=1)
    lab.run("consume", "q", code=2)
    reader = lab.plain("reader")
    eventually(lambda: b"30" in reader.bodies)
    assert list(map(int, reader.bodies)) == NUMBERS
