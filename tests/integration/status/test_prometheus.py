"""The exporter under a real Prometheus, with the example rules and the dashboard's queries."""

import json
import re
import sys
import time
from collections import deque

import pytest
import requests

from tests.integration.harness import ROOT, eventually, free_port, run
from tests.integration.status.test_exporter import FAILOVERS, SEEN, Exporter

pytestmark = pytest.mark.any_version

KOMBU = """
import sys, kombu
with kombu.Connection(sys.argv[1]) as connection:
    queue = kombu.Queue(sys.argv[2], no_declare=True)
    with connection.Consumer(queue, on_message=kombu.Message.ack, prefetch_count=1):
        print("subscribed", file=sys.stderr, flush=True)
        while True:
            connection.drain_events()
"""


class Prometheus:
    def __init__(self, lab, target):
        self._port = free_port()
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [str(ROOT / "examples/alerts.yml")],
            "scrape_configs": [
                {"job_name": "sacctl", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
            ],
        }
        (lab.folder / "prometheus.yml").write_text(json.dumps(config))
        options = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        listen = f"--web.listen-address=127.0.0.1:{self._port}"
        lab.start(*options, listen, program="prometheus").said("ready to receive web requests")

    def query(self, text):
        with requests.Session() as session:
            session.trust_env = False
            url = f"http://127.0.0.1:{self._port}/api/v1/query"
            reply = session.get(url, params={"query": text}, timeout=30)
        assert reply.ok, f"{text}: {reply.text}"
        return [
            (each["metric"], float(each["value"][1])) for each in reply.json()["data"]["result"]
        ]

    def failovers(self):
        return {labels["queue"]: value for labels, value in self.query(FAILOVERS)}

    def alerts(self, text):
        return {(labels["alertname"], labels.get("queue")) for labels, _ in self.query(text)}


def test_the_rules_pass_their_tests():
    run("test", "rules", ROOT / "examples/alerts.test.yml", program="promtool")


@pytest.mark.long
def test_kills_among_consumers_of_one_name_flap_and_a_restart_of_the_broker_does_not(lab):
    def join(queue):
        if queue == "kombu":
            return lab.start("-c", KOMBU, lab.url, queue, program=sys.executable).said("subscribed")
        return lab.plain("None1", queue, name="billing")

    def kill_the_active_one(queue):
        lines[queue].popleft().kill()
        lines[queue].append(join(queue))

    kinds = {"classic": "classic", "quorum": "quorum", "kombu": "quorum"}
    for queue, kind in (kinds | {"calm": "classic"}).items():
        lab.declare(kind, queue=queue)
    lines = {queue: deque(join(queue) for _ in range(3)) for queue in kinds}
    for name in "ab":
        lab.worker(name, queue="calm")
    exporter = Exporter(lab)
    prometheus = Prometheus(lab, exporter.port)
    eventually(lambda: len(prometheus.query(SEEN)) == 4)
    assert set(prometheus.failovers().values()) == {0}

    # The pauses are the subject: a kill every 15 s, and every 5 s among the kombu consumers.
    for kills in range(1, 11):
        began = time.monotonic()
        kill_the_active_one("classic")
        kill_the_active_one("quorum")
        for pause in 5, 10, 15:
            kill_the_active_one("kombu")
            time.sleep(max(0, began + pause - time.monotonic()))
        # Only on a machine that stands still does this wait.
        exporter.shows({f"{FAILOVERS} classic": kills, f"{FAILOVERS} quorum": kills})
        print(f"kill {kills} took {time.monotonic() - began:.1f} s")
    flapping = {("SacActiveConsumerFlaps", queue) for queue in kinds}
    eventually(lambda: prometheus.alerts('ALERTS{alertstate="firing"}') == flapping)
    assert exporter.metrics()["sacctl_active_consumer calm a"]
    check_dashboard(prometheus, exporter)

    lab.run("node", "stop")
    eventually(lambda: prometheus.query("sacctl_up == 0"))
    assert not prometheus.query("sacctl_queue_state or sacctl_active_consumer or sacctl_ready")
    before = prometheus.failovers()
    print(before)
    lab.run("node", "start")
    for queue in [*kinds] * 2:
        join(queue)
    eventually(lambda: len(prometheus.query(SEEN)) == 4)
    # With no alert pending, none is about to fire.
    eventually(lambda: prometheus.alerts("ALERTS") == flapping)
    fired = prometheus.alerts('max_over_time(ALERTS{alertstate="firing"}[1h])')
    assert fired - {("SacBrokerNotSeen", None)} == flapping  # A slow restart is a true outage.
    assert prometheus.failovers() == before
    assert (before["classic"], before["quorum"], before["calm"]) == (10, 10, 0)
    assert before["kombu"] <= 30


def check_dashboard(prometheus, exporter):
    text = (ROOT / "examples/dashboard.json").read_text()
    served = exporter.get("metrics").text
    assert all(f"# TYPE {name} " in served for name in re.findall(r"sacctl_\w+", text))
    for panel in json.loads(text)["panels"]:
        for target in panel["targets"]:
            query = re.sub(r"\$(vhost|queue)", ".*", target["expr"])
            # There is no stream, no message and no held key.
            is_idle = any(part in query for part in ("stream_lag", "oldest_message", "held_"))
            eventually(lambda query=query, is_idle=is_idle: prometheus.query(query) or is_idle)
