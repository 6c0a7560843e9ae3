"""`consume --post`, judged by what the service got."""

import gzip
import json
import time
from pathlib import Path

import pytest

from tests.integration.harness import BIN, ROOT, eventually, lines_of
from tests.integration.worker.test_listen import get, listening
from tests.service import Service, http_answer

pytestmark = pytest.mark.any_version

PARKS_AT_ONCE = "--max-attempts", 1, "--on-failure", "park"


def test_stock_express_takes_what_spring_publishes_and_json_with_no_type(lab):
    libraries = {"NODE_PATH": str(BIN.parent / "node/node_modules")}
    script = ROOT / "tests/integration/clients/express.js"
    express = lab.start(script, program="node", env=libraries)
    (port,) = eventually(lambda: lines_of(express.out))
    lab.declare()
    trace = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    own = {"traceparent": trace, "__TypeId__": "shop.Order", "Host": "a\r\nb"}
    spring = {"content_type": "application/json", "headers": own}
    lab.send('{"n": 1}', content_encoding="UTF-8", message_id="m-1", **spring)
    lab.send("{not json", content_encoding="UTF-8", **spring)
    lab.send(gzip.compress(b'{"n": 2}'), content_encoding="gzip:UTF-8", **spring)
    lab.send('{"n": 3}', gzip.compress(b'{"n": 4}'))
    lab.send(gzip.compress(b'{"n": 5}'), content_encoding="gzip")
    parks = "--park-on-status", 400, "--park-on-status", 415, "--max-parked", 3
    lab.worker("w", "--post", f"http://127.0.0.1:{port}/events", "--count", 6, *parks).ends()
    got = [json.loads(line) for line in lines_of(express.out)[1:]]
    assert [each["body"] for each in got] == [{"n": n} for n in range(1, 6)]
    assert lab.ready("q.parked") == 1
    expected = {"traceparent": trace, "idempotency-key": "m-1", "host": f"127.0.0.1:{port}"}
    expected |= {"sacctl-header-__typeid__": "shop.Order", "sacctl-header-host": "a%0D%0Ab"}
    assert got[0]["headers"].items() >= expected.items()


def test_retry_after_delays_its_key_alone_and_uses_up_no_attempt(lab):
    """K1."""

    def reply(_):
        times.append(time.monotonic())
        return http_answer(429, "Retry-After: 1") if len(times) == 1 else http_answer(200)

    times = []
    lab.declare()
    lab.send(*(json.dumps({"id": key}) for key in "abc"))
    with Service(reply) as service:
        options = "--parallel", 1, "--key", "id", "--count", 3, *PARKS_AT_ONCE
        lab.worker("w", "--post", service.url, *options).ends()
    assert times[3] - times[0] >= 1
    sent = [
        (each.headers["Sacctl-Key"], each.headers["Sacctl-Attempt"]) for each in service.requests
    ]
    assert sent == [(key, "1") for key in "abca"]


def test_a_refused_batch_is_halved_until_the_bad_message_is_found(lab):
    def reply(request):
        bodies = [record["body"] for record in json.loads(request.body)]
        taken.extend(bodies * ("c" not in bodies))
        return http_answer(422 if "c" in bodies else 200)

    taken = []
    lab.declare()
    lab.send(*"abcdef")
    with Service(reply) as service:
        options = "--batch", 6, "--batch-wait", "1m", "--count", 6, "--park-on-status", 422
        lab.worker("w", "--post", service.url, "--no-body", *options).ends()
    assert taken == list("abdef") and lab.ready("q.parked") == 1


def test_workers_whose_services_are_down_stay_put_until_one_is_back(lab):
    lab.declare()
    with Service(is_up=False) as first, Service(is_up=False) as second:
        active = listening(lab, "a", "--post", first.url, *PARKS_AT_ONCE)
        standby = listening(lab, "b", "--post", second.url, *PARKS_AT_ONCE)
        lab.send("1", "2")
        # Its pauses double from 0.1 s, so the seventh try is long after it could have given way.
        active.said("no attempt is counted", times=7)
        assert [get(each, "ready").status_code for each in (active, standby)] == [503, 503]
        assert len(active.events("joined")) == 1 and not standby.events("active")
        second.come_up()
        eventually(lambda: len(standby.records) == 2 and get(standby, "ready"))
        assert second.bodies == [b"1", b"2"] and get(active, "ready").status_code == 503


def test_a_groups_partitions_leave_a_worker_whose_service_is_down(lab):
    lab.declare("classic", "--partitions", 4)
    with Service(is_up=False) as down, Service() as up:
        lab.worker("a", "--post", down.url)
        lab.run("publish", "q", "--keys", 20, "--count", 40)
        fit = lab.worker("b", "--post", up.url)
        eventually(lambda: len(fit.records) >= 40)
    assert lab.verify()["messages"] == 40


def test_secrets_reach_the_service_and_nobody_else(lab, monkeypatch):
    lab.declare()
    lab.send("1")
    with Service(lambda _: http_answer(500)) as service:
        url = service.url.replace("//", "//me:s3cr3t@") + "/s3cr3t?s3cr3t"
        with monkeypatch.context() as patch:
            patch.setenv("COLD_START", "1")  # A forked one has its parent's command line.
            worker = lab.worker("a", "--post", url, "--post-header=X-Token: s3cr3t")
        worker.wait_for("failed")
        shown = [Path(f"/proc/{worker.pid}/cmdline").read_text(), json.dumps(lab.status(code=None))]
        worker.stop()
        shown += [worker.err.read_text(), worker.events_file.read_text()]
        assert "--post" in shown[0] and all(service.url in text for text in shown[1:])
        assert "s3cr3t" not in "".join(shown)
        assert service.requests[0].headers["X-Token"] == "s3cr3t"
        service.reply = lambda _: http_answer(200)
        env = {"SACCTL_POST": url, "SACCTL_POST_HEADER": "A: b c\nX-Token: other\n"}
        lab.worker("b", "--count", 1, env=env).ends()
    last = service.requests[-1].headers
    assert (last["A"], last["X-Token"], last["Authorization"][:6]) == ("b c", "other", "Basic ")
