"""What a list of queues looks like on a small terminal."""

import io

from rich.console import Console

from sacctl.cli.status_view import StatusView
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.hazards import hazards
from sacctl.rabbit.queues import SAC, Queue, Selection
from sacctl.status.logic.status import Consumer, Finding, Status


def consumer(port):
    return Consumer(
        f"ctag1.{port:032x}", f"ctag1.{port:032x}", "10.0.3.17", None, f"10.0.3.17:{port}", 1
    )


def status_of(name, *findings, **arguments):
    queue = Queue(name, "/", "quorum", {SAC: True} | arguments)
    found = [*findings, *hazards(Behaviour(queue, (4, 0)))]
    return Status(name, "/", "quorum", "active", 1234, 1, consumer(40001), [consumer(40002)], found)


def drawn(view, height=24):
    screen = Console(file=io.StringIO(), width=80, height=height)
    screen.print(view(screen), crop=False)
    return screen.file.getvalue().splitlines()


def test_a_shared_finding_says_only_what_is_true_of_all():
    """S5."""
    dead_lettering = [status_of(f"a{n}", **{"x-dead-letter-exchange": "dlx"}) for n in range(5)]
    dropping = [status_of(f"b{n}") for n in range(4)]
    shown = " ".join(" ".join(drawn(lambda _: StatusView(dead_lettering + dropping, None))).split())
    assert "a0 and 4 more: a message that is returned more than 20 times goes to" in shown
    assert "b0 and 3 more: a message that is returned more than 20 times is dropped" in shown


def test_the_fix_for_many_queues_keeps_to_the_selection():
    view = StatusView([status_of("a1"), status_of("a2")], None, selection=Selection((), ("a*",)))
    assert "  fix: sacctl fix '--match=a*'" in drawn(lambda _: view)


def many(count):
    stuck = Finding("stuck", "critical", "it has acked nothing " * 5, "sacctl handover")
    others = [
        Finding(code, "warning", "a long sentence " * 9, "#") for code in ("auto-ack", "flapping")
    ]
    names = [f"billing.invoices.{number}.events" for number in range(count - 1)]
    return [*(status_of(name, *others) for name in names), status_of("zz", stuck)]


def test_thirteen_queues_fit_one_screen_with_the_worst_first():
    """S13."""
    lines = drawn(lambda screen: StatusView(many(13), None).on_one_screen(screen))
    assert len(lines) <= 22 and max(map(len, lines)) <= 80
    assert lines[0].startswith("CRITICAL")
    assert lines[3].split() == ["CRIT", "zz", "10.0.3.17:40001", "1", "1,234", "stuck", "+1"]
    assert sum(line.startswith("WARN ") for line in lines) == 12


def test_a_longer_list_is_whole_and_ends_with_its_verdict():
    """S13."""
    lines = drawn(lambda screen: StatusView(many(60), None).on_one_screen(screen))
    assert lines[-1] == lines[0] and sum(line.startswith("WARN ") for line in lines) == 59


def test_a_watch_gives_its_lines_to_the_queues_first():
    """S13."""
    lines = drawn(lambda _: StatusView(many(13), None, 19))
    assert len(lines) <= 19 and sum(line.startswith("WARN ") for line in lines) == 12


def test_a_file_gets_all_that_a_wide_terminal_shows():
    view = StatusView([*many(60), status_of("red\x1b[31m")], None)
    screen = Console(file=io.StringIO(), width=10_000)
    screen.print(view)
    assert view.for_a_file().splitlines() == screen.file.getvalue().splitlines()
    assert r"red\x1b[31m" in view.for_a_file()
