"""`consume --listen`: probes and metrics."""

import signal
import socket
from contextlib import ExitStack

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.harness import eventually, free_port, is_gone, sh

pytestmark = pytest.mark.any_version


def listening(lab, name, *args, **options):
    port = free_port()
    worker = lab.worker(name, "--listen", port, *args, **options)
    worker.port = port
    eventually(lambda: get(worker, "live"))
    return worker


def get(worker, path):
    with requests.Session() as session:
        session.trust_env = False
        try:
            return session.get(f"http://127.0.0.1:{worker.port}/{path}", timeout=30)
        except requests.ConnectionError:
            return None


def metrics(worker):
    """Each sample as its name and its labels' values."""
    families = text_string_to_metric_families(get(worker, "metrics").text)
    return {
        " ".join([sample.name, *(v for _, v in sorted(sample.labels.items()))]): sample.value
        for family in families
        for sample in family.samples
    }


def server_of(worker):
    children = psutil.Process(worker.pid).children()
    return next(child for child in children if "sacctl.worker.health_server" in child.cmdline())


def test_a_standby_is_ready_and_a_worker_out_of_line_is_not(lab):
    lab.declare()
    lab.worker("active")
    relay = lab.relay()
    standby = listening(lab, "standby", "--heartbeat", 1, env={"SACCTL_URL": relay.url})
    eventually(lambda: get(standby, "ready"))
    assert metrics(standby)["sacctl_role q waiting"] == 1
    relay.flowing.clear()
    standby.begins_to_reconnect()
    assert [get(standby, path).status_code for path in ("live", "ready", "x")] == [200, 503, 404]
    relay.flowing.set()
    eventually(lambda: get(standby, "ready"))
    assert metrics(standby)["sacctl_reconnects_total q"] >= 1


def test_a_wrong_url_is_never_ready_and_a_frozen_worker_is_not_live(lab):
    wrong = {"SACCTL_URL": f"amqp://guest:guest@127.0.0.1:{free_port()}"}
    worker = listening(lab, "w", "--retry-connect", env=wrong, wait=False)
    assert get(worker, "ready").status_code == 503 and metrics(worker)["sacctl_role q out"] == 1
    worker.signal(signal.SIGSTOP)
    assert get(worker, "live").status_code == 503
    worker.signal(signal.SIGCONT)
    assert get(worker, "live")


def test_the_metrics_count_what_happened(lab):
    queue = 'a"b\\c'
    lab.declare(queue=queue)
    script = "case $SACCTL_SEQ.$SACCTL_ATTEMPT in 1.1) exit 1;; 2.1) exit 65;; 4.1) sleep 99;; esac"
    worker = listening(lab, "w", "--park-on-exit", 65, *sh(script), queue=queue)
    lab.run("publish", queue, "--count", 4)
    eventually(
        lambda: (
            metrics(worker)[f"sacctl_oldest_in_hand_seconds {queue}"] > 1
            and len(worker.records) == 3
        )
    )
    expected = {
        "sacctl_messages_total done @": 2,
        "sacctl_messages_total parked @": 1,
        "sacctl_failed_attempts_total @": 2,
        "sacctl_handler_seconds_count @": 4,
        "sacctl_takeovers_total @": 1,
        "sacctl_reconnects_total @": 0,
        "sacctl_role @ active": 1,
        "sacctl_messages_in_hand @": 1,
    }
    found = metrics(worker)
    assert {name: found[name.replace("@", queue)] for name in expected} == expected


def test_slow_clients_hold_up_neither_the_work_nor_a_probe(lab):
    lab.declare()
    worker = listening(lab, "w")
    with ExitStack() as clients:
        for start in [b"GET /metrics HTT", b"", b"\xff\0" * 999 + b"\r\n"] * 70:
            clients.enter_context(socket.create_connection(("127.0.0.1", worker.port))).send(start)
        server_of(worker).suspend()
        lab.run("publish", "q", "--count", 100)
        eventually(lambda: len(worker.records) == 100)
        server_of(worker).resume()
        assert metrics(worker)["sacctl_messages_total done q"] == 100
    worker.stop()


def test_its_server_is_replaced_and_ends_with_the_worker(lab):
    lab.declare()
    worker = listening(lab, "w", "--", "true")
    server_of(worker).kill()
    worker.said("starting another")
    assert get(worker, "live")
    server = server_of(worker)
    assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
    worker.kill()
    eventually(lambda: is_gone(server.pid))
