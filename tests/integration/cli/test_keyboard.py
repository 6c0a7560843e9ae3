"""What an operator types, and sees on a terminal of 80 by 24."""

import os
import re
import select
import subprocess
import termios

import pyte
import pytest

from tests.integration.harness import ROOT, SACCTL, eventually
from tests.integration.status.test_exporter import Exporter

pytestmark = pytest.mark.any_version

POD = "orders-worker-7d9f8c6b5d-xk2p"


class Terminal:
    def __init__(self, lab, *args, typed=b"", controls=False):
        """If it `controls` the process, Ctrl-C is a signal, and only the foreground may read."""
        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        os.write(self._ours, typed)
        self._screen = pyte.Screen(80, 24)
        self._stream = pyte.ByteStream(self._screen)
        env = {k: v for k, v in lab.env.items() if k not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        command = [*["setsid", "--ctty"] * controls, SACCTL, *args]
        self.popen = subprocess.Popen(command, env=env | {"TERM": "xterm"}, **streams)
        lab.keep(self.popen)

    @property
    def shown(self):
        while select.select([self._ours], [], [], 0.05)[0]:
            self._stream.feed(os.read(self._ours, 65536))
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def type(self, keys):
        os.write(self._ours, keys)

    def shows(self, text):
        return eventually(lambda: text in (shown := self.shown) and shown)

    def ends(self, code=0):
        eventually(lambda: self.shown and self.popen.poll() is not None)
        assert self.popen.returncode == code, self.shown
        return self.shown


def test_a_likely_answer_is_drawn_first_and_then_replaced(lab):
    lab.declare("quorum")
    peer = lab.plain("ctag1.e3c98f", name="billing-1", priority=1).peer
    terminal = Terminal(lab, "status", "q")
    terminal.shows("NOT YET CONFIRMED")
    final = terminal.ends()
    assert final.startswith(f"WARNING  q: billing-1@{peer} is active") and "CONFIRMED" not in final
    assert "CONFIRMED" not in lab.run("status", "q").stdout


def test_long_names_stay_whole_on_one_line(lab):
    lab.declare()
    for letter in "ab":
        lab.worker(POD + letter, env={"SACCTL_HOST_NAME": POD + letter})
    lab.run("wait", "q", "--standbys", 1)
    rows = [line.split() for line in Terminal(lab, "status", "q").ends().splitlines()]
    assert ["active", POD + "a"] in [row[:2] for row in rows]
    assert ["next", POD + "b", "waiting"] in [row[:2] + row[-1:] for row in rows]


def test_seventy_queues_and_a_group_are_watched_with_their_findings_in_sight(lab):
    for index in range(70):
        lab.theirs("classic", f"queue-{index}")
    lab.policy({"message-ttl": 5000, "dead-letter-exchange": "a-rather-long-name-for-an-exchange"})
    lab.declare()
    lab.declare("classic", "--partitions", 12, queue="g")
    watch = Terminal(lab, "status", "--watch")
    shown = watch.shows("peak")
    assert shown.startswith("CRITICAL  72 queues") and "g [12]" in shown and "more lines" in shown
    assert "warning message-ttl" in shown
    watch.type(b"q")  # S13.
    watch.ends()
    names = [line.split()[1] for line in lab.run("status", "g").stdout.splitlines()[3:15]]
    assert names == [f"g.{index}" for index in range(12)]


def test_choosing_queues_and_ignoring_findings(lab):
    for queue in "billing.in", "billing.out", "orders", "with space":
        lab.declare(queue=queue)

    def names(*args, **options):
        return [each["name"] for each in lab.json("status", *args, **options)["queues"]]

    assert names("orders", "billing.in", "orders") == ["billing.in", "orders"]
    assert names("--match", "billing.*") == ["billing.in", "billing.out"]
    assert names("orders", "--match", "*.out") == ["billing.out", "orders"]
    assert names(env={"SACCTL_QUEUE": "with space"}) == ["with space"]
    lab.run("check", "--match", "nothing*", code=3)
    lab.run("check", "orders", "billing.in", code=2)
    assert "SAC OK" in lab.run("check", "orders", "--ignore", "no-consumer").stdout
    assert "'no-consumer'?" in lab.run("status", "--ignore", "no-consumers", code=2).stderr


def test_other_libraries_consumers_go_by_their_connections_name(lab):
    lab.declare()
    lab.plain(None, name="billing-1")
    lab.worker("ours")
    lab.run("wait", "q", "--active", "billing-1")
    active = lab.status()["active"]
    assert active["connection_name"] == "billing-1" and active["name"].startswith("ctag")
    assert lab.status(env=lab.user("management"))["active"]["connection_name"] is None
    lab.run("handover", "q", "--from", "billing-1", "--force", "--yes")
    peer = lab.plain(None, name="billing-2").peer
    said = lab.run("handover", "q", "--to", "billing-2", "--yes").stdout
    assert f"billing-2@{peer} is active" in said


def test_a_groups_consumers_are_counted_by_connection(lab, kind):
    lab.declare(kind, "--partitions", 8)
    partitions = [f"q.{index}" for index in range(8)]
    for name in "abc":
        lab.plain(None, partitions, name=name)
    lab.run("wait", "q", "--standbys", 2)
    shown = eventually(lambda: "unbalanced" in (out := lab.run("status", "q").stdout) and out)
    assert "8 partitions on 3 consumers" in shown and re.search(r"a@\S+ holds 8 of 8", shown)
    assert lab.run("status", "q", "--active").stdout == "a\n"


def test_test_messages_go_to_a_queue_in_use_only_when_the_user_agrees(lab):
    lab.declare()
    assert "[y/N]" not in Terminal(lab, "publish", "q", "--count", "1").ends()
    application = lab.plain("application")
    assert "has a consumer" in Terminal(lab, "publish", "q", typed=b"n\n").ends(1)
    Terminal(lab, "publish", "q", "--count", "1", typed=b"y\n").ends()
    Terminal(lab, "publish", "q", "--count", "1", "--yes").ends()
    eventually(lambda: len(application.bodies) == 3 and not lab.ready())


@pytest.mark.parametrize("verb", ["status", "consume"])
def test_a_misspelt_queue_gets_a_hint(lab, verb):
    lab.declare(queue="orders")
    assert "Did you mean 'orders'?" in lab.run(verb, "ordres", code=4).stderr


@pytest.mark.parametrize("handler", [[], ["--", "true"]])
def test_a_log_named_dash_is_stdout(lab, handler):
    lab.declare()
    lab.run("publish", "q", "--count", 1)
    shown = lab.run("consume", "q", "--count", 1, "--log", "-", *handler).stdout
    assert shown.count('"seq":1') == 1 and not (lab.folder / "-").exists()


def test_without_what_only_linux_has(lab):
    (lab.folder / "sitecustomize.py").write_text(
        "import os, select, sys, sysconfig, time\n"
        "sysconfig.get_config_vars()\n"
        "sys.platform = 'freebsd14'\n"
        "del os.memfd_create, os.pidfd_open, os.O_PATH, os.pipe2, select.epoll, time.CLOCK_BOOTTIME"
    )
    lab.declare()
    for name in "ab":
        lab.worker(name)
    elsewhere = {"PYTHONPATH": str(lab.folder)}
    for line in "declare q", "publish q", "status q", "check q", "wait q", "handover q --yes":
        lab.run(*line.split(), env=elsewhere)
    lab.run("verify", *(worker.log for worker in lab.workers), env=elsewhere, code=None)
    for line in "consume q -- true", "drill", "sandbox -- true", "node stop":
        assert "needs Linux" in lab.run(*line.split(), env=elsewhere, code=2).stderr


def test_the_examples_refer_to_what_exists(lab):
    rules = (ROOT / "examples/alerts.yml").read_text()
    lab.declare()
    lab.worker("a")
    exporter = Exporter(lab)
    exporter.shows({"sacctl_up": 1})
    metrics = exporter.get("metrics").text
    assert "time() - sacctl_status_timestamp_seconds" in rules
    assert all(f"# TYPE {name} " in metrics for name in re.findall(r"sacctl_\w+", rules))
    # systemd's %I turns each dash into a slash.
    assert "%I" not in (ROOT / "examples/sacctl-worker@.service").read_text()


def test_replay_looks_again_after_its_question(lab):
    lab.declare("classic", "--arg", "x-message-ttl=600000")
    lab.declare(queue="errors")
    lab.send(b"failed", queue="errors")
    consumer = lab.plain("theirs")
    terminal = Terminal(lab, "replay", "q", "--from", "errors")
    terminal.shows("Go on?")
    consumer.kill()
    eventually(lambda: lab.status(code=None)["state"] == "no-consumers")
    terminal.type(b"y\n")
    terminal.shows("nobody consumes 'q'")
    terminal.ends(1)
    assert lab.ready("errors") == 1


def test_watch_shows_every_queue_with_findings_and_advice_that_fits(lab):
    hazards = {"message_ttl": 60000}, {"expires": 600000}, {"max_length": 9}, {"max_priority": 3}
    for number, arguments in enumerate([*hazards, {"single_active_consumers": True}]):
        lab.theirs("classic", f"billing-{number}", **arguments)
        lab.plain("None4", f"billing-{number}", auto_ack=number == 0)
    terminal = Terminal(lab, "status", "--watch")
    rows = re.compile(r"^WARN +billing-[0-4] +None4@", re.MULTILINE)
    shown = eventually(lambda: len(rows.findall(shown := terminal.shown)) == 5 and shown)
    for code in "message-ttl", "queue-expires", "length-limit", "auto-ack", "no-standby":
        assert f"warning {code}" in shown
    whole = lab.run("status").stdout
    assert "# start another instance of the application, or restart" in whole
    assert "sacctl consume" not in whole
