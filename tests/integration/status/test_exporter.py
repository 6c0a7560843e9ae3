"""`sacctl exporter`, scraped by hand."""

import json
import signal
import time

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.harness import Relay, eventually, free_port, lines_of, no_api

FAILOVERS, SINCE = "sacctl_failovers_total", "sacctl_active_since_timestamp_seconds"
SEEN = "sacctl_active_seen_timestamp_seconds"


class Exporter:
    def __init__(self, lab, *args, env=None):
        self.port = free_port()
        self._events = lab.folder / f"events-{self.port}.jsonl"
        options = "--listen", self.port, "--events", self._events
        self.process = lab.start("exporter", *options, *args, env=env).said("serving")

    def get(self, path):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(f"http://127.0.0.1:{self.port}/{path}", timeout=30)

    def metrics(self):
        """Each sample by its name and its labels' values, without those that vary or are empty."""

        def key(sample):
            wanted = ("queue", "state", "consumer", "code", "source")
            return " ".join([sample.name, *filter(None, map(sample.labels.get, wanted))])

        families = text_string_to_metric_families(self.get("metrics").text)
        return {key(sample): sample.value for family in families for sample in family.samples}

    def shows(self, wanted):
        """The first scrape that has these values. `...` is any value."""

        def scrape():
            found = self.metrics()
            matches = (k in found and value in (..., found[k]) for k, value in wanted.items())
            return all(matches) and found

        return eventually(scrape)

    def events(self, *kinds):
        return [e for e in map(json.loads, lines_of(self._events)) if e["event"] in kinds]


class Door(Relay):
    """While it is shut, a request ends its connection."""

    is_shut = False

    def on_request(self, data):
        if self.is_shut:
            raise ConnectionResetError


def test_it_counts_a_failover_between_consumers_of_one_tag(lab, kind):
    lab.declare(kind)
    first, second = lab.plain("None1"), lab.plain("None1")
    exporter = Exporter(lab, "q")
    before = exporter.shows({f"{SEEN} q": ...})
    assert before[f"{FAILOVERS} q"] == 0 and f"{SINCE} q" not in before
    killed = time.time()
    first.kill()
    after = exporter.shows({f"{FAILOVERS} q": 1, f"{SINCE} q": ...})
    assert killed <= after[f"{SINCE} q"] <= time.time()
    exporter.process.stop()
    (failover,) = [event for event in exporter.events("active") if event["failover"]]
    assert (failover["queue"], failover["peer"]) == ("q", second.peer)
    assert exporter.events("ended")


@pytest.mark.any_version
def test_a_gap_leaves_no_old_value_and_invents_no_failover(lab):
    lab.declare()
    first, _ = lab.worker("a"), lab.worker("b")
    relay = lab.keep(Door(int(lab.sandbox.apis[0].rpartition(":")[2])))
    exporter = Exporter(lab, "--interval", "0.5s", env={"SACCTL_API": relay.api})
    exporter.shows({"sacctl_active_consumer q a": 1, "sacctl_up": 1, "sacctl_source_up api": 1})
    assert exporter.get("ready").ok
    relay.is_shut = True
    blind = exporter.shows({"sacctl_up": 0, "sacctl_status_age_seconds": ...})
    assert [name for name in blind if " q" in name] == [f"{FAILOVERS} q"]
    assert [exporter.get(path).status_code for path in ("live", "ready", "x")] == [200, 503, 404]
    first.stop()
    eventually(lambda: (lab.status(code=None)["active"] or {}).get("name") == "b")
    relay.is_shut = False
    after = exporter.shows({"sacctl_active_consumer q b": 1})
    assert after[f"{FAILOVERS} q"] == 0 and f"{SINCE} q" not in after
    exporter.process.stop()
    told = [(e["event"], e["consumer"]) for e in exporter.events("active", "blind")]
    assert told.index(("active", "a")) < told.index(("blind", None)) < told.index(("active", "b"))


@pytest.mark.quick
@pytest.mark.any_version
def test_a_missing_queue_and_a_missing_source_are_metrics(lab):
    no_amqp = {"SACCTL_URL": f"amqp://guest:guest@127.0.0.1:{free_port()}"}
    by_api = Exporter(lab, "q", "typo", env=no_amqp)
    by_api.shows({"sacctl_queue_missing q": 1, "sacctl_queues": 0, "sacctl_up": 1})
    by_api.process.said("'typo'")
    lab.declare()
    found = by_api.shows({"sacctl_source_up api": 1, "sacctl_source_up amqp": 0})
    assert [name for name in found if "missing" in name] == ["sacctl_queue_missing typo"]
    by_amqp = Exporter(lab, "q", env=no_api())
    by_amqp.shows({"sacctl_source_up api": 0, "sacctl_source_up amqp": 1, f"{FAILOVERS} q": 0})
    by_amqp.process.signal(signal.SIGINT)
    by_amqp.process.ends()


@pytest.mark.any_version
def test_a_wrong_password_ends_it_and_a_broker_that_is_down_does_not(lab, monkeypatch):
    monkeypatch.setenv("COLD_START", "1")  # A fork would hide an import circle.
    wrong = {"SACCTL_USERNAME": "guest", "SACCTL_PASSWORD": "not-the-word"}
    done = lab.run("exporter", "--listen", free_port(), "--events", "-", env=wrong, code=3)
    assert "refused the login" in done.stderr and "not-the-word" not in done.stderr
    shown = lab.run("exporter", "--help", env={"SACCTL_URL": "amqp://u:s3cr3t@h"}).stdout
    assert "    sacctl exporter" in shown and "s3cr3t" not in shown
    exporter = Exporter(lab, env=no_api())
    exporter.process.said("cannot see the broker")
    assert exporter.metrics() == {"sacctl_up": 0}
    exporter.process.stop()
