"""Users' text stays text in every fix, printed command and metric."""

import re
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families

from sacctl.base.text import printable
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import advice, command
from sacctl.rabbit.hazards import delivery_limit, hazards
from sacctl.rabbit.policies import copies
from sacctl.rabbit.protocol import InHand
from sacctl.rabbit.queues import SAC, Policy, Queue, migration_advice
from sacctl.status.logic import metrics
from sacctl.worker.health_server import exposition
from sacctl.worker.logic.tally import BUCKETS, QueueVitals, Vitals
from tests.unit.status.test_held_status import findings, keys, look, worker
from tests.unit.status.test_observing import A, B

_PIECES = st.sampled_from([*"\n\r\t\x1b\x9b\u202e\u2028'\"$`\\ #;!-", "$(echo x)", "\necho x"])
TEXT = st.lists(_PIECES | st.characters(codec="utf-8", min_codepoint=1), min_size=1).map("".join)
PROGRAMS = r"""sacctl() { printf '%s\0' "$@"; }; rabbitmqctl() { sacctl "$@"; }; """


def words_of(fix):
    """The arguments that a shell gives the fix's program. Whatever else it ran would add some."""
    script = PROGRAMS + printable(fix)
    return subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1]


@settings(max_examples=100)
@given(TEXT)
@example("id\necho x")
def test_every_fix_is_one_printable_line(text):
    """C20."""
    policy = Policy(text, 0, {"message-ttl": 5, "dead-letter-exchange": text})
    operator = Policy(text, 0, {"expires": 5})
    queue = Queue(text, text, "quorum", {SAC: True, text: text}, policy, operator, False)
    found = list(hazards(Behaviour(queue, (4, 0))))
    failing = InHand(text, 70.0, 3, text, identity=text)
    named = structs.replace(A, name=text, host=text)
    for line in (
        [worker(named, structs.replace(keys(text), keyless=text), 1, window=2, key=text)],
        [worker(named, keys(text), key=text, trouble=text), worker(B)],
        [worker(named, None, 1, 1, failing)],
    ):
        found += look(*line).likely.findings
    codes = {"held-obstacle", "held", "mixed-hold", "worker-unfit", "retrying", "queue-expires"}
    assert codes <= {each.code for each in found}
    for fix in advice(text), *(each.fix for each in found):
        assert fix == printable(fix)


@settings(max_examples=40)
@given(TEXT)
@example("\x1b'\n")
def test_a_printed_command_gives_a_shell_exactly_the_users_text(text):
    """C20."""
    name, queue = f"q{text}", Queue(f"q{text}", f"v{text}", "quorum")
    parking = command("park", queue, f"--id={text}")
    assert words_of(parking) == ["park", name, f"--id={text}", "--vhost", queue.vhost]
    assert words_of(migration_advice(name).partition(": ")[2]) == ["migrate", name, f"{name}-v2"]
    behaviour = Behaviour(queue, (4, 0))
    assert words_of(delivery_limit(behaviour).fix) == ["fix", name, "--vhost", queue.vhost]
    ((policy, _),) = copies([(behaviour, ["delivery-limit"], False)])
    assert re.search(policy.pattern, name)
    assert not any(re.search(policy.pattern, other) for other in (name + "x", "x" + name))


def test_the_options_in_advice_can_be_pasted():
    """C20."""
    fix = findings(worker(A, keys("a"), key="order id"), worker(B))["mixed-hold"].fix
    assert words_of(fix.replace("# restart it with", "sacctl")) == ["--key=order id", "--hold"]


@pytest.mark.parametrize(
    ("fix", "words"),
    [
        (command("migrate", Queue("a", "/"), "-b", "--abort"), "migrate --abort -- a -b"),
        (command("delete", Queue("-a", "/"), "--force"), "delete --force -- -a"),
        (migration_advice("-a").partition(": ")[2], "migrate -- -a -a-v2"),
    ],
)
def test_a_name_is_not_taken_for_an_option(fix, words):
    """C20."""
    assert words_of(fix) == words.split()


@settings(max_examples=50)
@given(TEXT)
@example("\x1b[2J")
def test_a_worker_and_the_exporter_spell_a_queues_name_alike(name):
    """C20."""
    vitals = Vitals(True, True, 0, {name: QueueVitals()}, [0] * (len(BUCKETS) + 1), 0.0)
    status = structs.replace(look(worker(A, keys(name))).status, name=name, vhost=name)
    for page in exposition(vitals, name).decode(), metrics.exposition([status], 0):
        assert all(line == printable(line) for line in page.split("\n"))
        samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
        assert {s.labels["queue"] for s in samples if s.labels} == {printable(name)}
