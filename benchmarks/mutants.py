"""Can a drill fail? Each mutant is the worker less one guard, in a drill where no other stands.

    python mutants.py [--seeds N] [NAME]...

It passes if each drill reports its mutant as broken on every seed, and is ok with the guard.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "sacctl"
QUICK_TO_NOTICE = "net_ticktime = 8\n"


@dataclass(frozen=True)
class Mutant:
    name: str
    file: str
    old: str
    new: str
    drill: str
    violation: str
    """The count that has to be above zero."""
    in_both: tuple[tuple[str, str, str], ...] = ()
    """Changes to the unmutated worker too, without which no drill gets as far as the guard."""
    also: tuple[tuple[str, str, str], ...] = ()
    """Further parts of the mutation."""
    policy: str = ""
    """For the drill's queue."""

    def write_to(self, folder, mutated=True):
        shutil.copytree(SOURCE, folder / "sacctl", ignore=shutil.ignore_patterns("__pycache__"))
        mutation = [(self.file, self.old, self.new), *self.also]
        for file, old, new in [*self.in_both, *mutation * mutated]:
            path = folder / "sacctl" / file
            source = path.read_text()
            if source.count(old) != 1:
                raise LookupError(f"the guard of the mutant '{self.name}' has changed in {file}")
            path.write_text(source.replace(old, new))


MUTANTS = [
    Mutant(
        "lease", "worker/logic/lease.py",
        "self.expires = max(self.expires, asked + self.term)",
        "self._proven = self.expires = self._excused_until = asked + 3600",
        "--fault cut --heartbeat 1 --rounds 1", "overlaps",
    ),
    Mutant(
        "majority", "worker/consumer.py",
        "if not self._wanted.behaviour.may_be_quorum:", "if True:",
        "--fault split --type quorum --rounds 1", "overlaps",
        # The control channel moves to a healthy node, where the successor's word reaches it.
        in_both=(("worker/control_channel.py", "count(first_node)", "count(first_node, 0)"),),
    ),
    Mutant(
        "guardian", "host/guardian.py",
        "    _kill_all(secret)\n    if folder:", "    if folder:",
        "--fault kill --rounds 1", "overlaps",
    ),
    Mutant(
        "deadline", "worker/destinations/handlers.py",
        "self._processes.kill_at(deadline)", "pass",
        "--fault freeze --rounds 1", "overlaps",
    ),
    Mutant(
        "stop-when-lost", "worker/destinations/handlers.py",
        "self._kill(slot.handler)\n        self._slots[slot.tag]", "self._slots[slot.tag]",
        "--fault disconnect --rounds 1", "overlaps",
    ),
    Mutant(
        "predecessor", "worker/logic/succession.py",
        "self._at_work[word.queue] = word", "pass",
        "--fault disconnect --latency 250ms --rounds 1", "overlaps",
    ),
    Mutant(
        "no-cancel", "worker/consumer.py",
        "        if self._proofs:",
        "        from pika.spec import Basic\n"
        "        self._channel._send_methods(Basic.Cancel(self._tag, nowait=True))\n"
        "        if self._proofs:",
        "--fault term --type quorum --prefetch 10 --rounds 1", "reordered",
    ),
    Mutant(
        "ack-after-handler", "worker/dispatcher.py",
        "        return self.destination.take(work)\n",
        "        acks = self._consumers[action.origin.tag].acks\n"
        "        type(acks).add(acks, actions.Ack(action.origin.tag, action.job, 1, True, False))\n"
        "        acks.add = lambda *_: None\n"
        "        return self.destination.take(work)\n",
        "--fault kill --rounds 1", "lost",
        # It would see more deliveries than its prefetch, and leave before it had handled one.
        in_both=(
            ("worker/logic/subscription.py", " and not 0 < self.prefetch < len(unacked)", ""),
        ),
    ),
    Mutant(
        "pause", "worker/logic/state.py",
        "if not subscription.pause.allows_work:", "if False:",
        "--fault pause --rounds 1", "pauses_broken",
        # An honest answer would keep `pause` waiting, and the drill would have no verdict.
        also=(("worker/logic/subscription.py", '"finishing" if is_at_work else ', ""),),
    ),
    Mutant(
        "one-of-a-key", "worker/key_reader.py",
        "key_of(each, *self._fields)", "str(each.tag)",
        "--parallel 8 --work 10ms --fault term --rounds 1", "overlaps",
    ),
    Mutant(
        "failed-batch", "worker/logic/turn.py",
        "> 1:\n            self._halve(job, reason)", "> 1:\n            return self._record(job)",
        "--batch 10 --fault term --rounds 1", "lost",
    ),
    Mutant(
        "key-in-one-batch", "worker/logic/window.py",
        "rests[key] = islice(self._by_key[key], 1, None)",
        # The key's next message is left free for another batch.
        "if len(taken) == most > 1 and len(of_key := self._by_key[key]) > 1:\n"
        "                    of_key.remove(later := of_key[1])\n"
        "                    later.key = str(later.tag)\n"
        "                    self._by_key[later.key] = deque([later])\n"
        "                    heappush(free, (later.tag, later.key))\n"
        "                rests[key] = islice(self._by_key[key], 1, None)",
        "--batch 5 --parallel 4 --work 10ms --fault term --rounds 1", "overlaps",
    ),
    Mutant(
        "close-when-lost", "worker/destinations/post.py",
        "self._requests.pop(name).abort()", "self._requests.pop(name)",
        "--post --fault disconnect --rounds 1", "overlaps",
    ),
    Mutant(
        "delivery-limit", "rabbit/returns.py",
        "left <= reserve(limit)", "False",
        "--app-defaults --type quorum --fail-for 15s --prefetch 5 --fault handover --rounds 1",
        "lost",
        # Unlike a queue's own timeout and its default limit, these two work on every version.
        in_both=(("rabbit/behaviour.py", "TIMEOUT = 1800.0", "TIMEOUT = 0.3"),),
        policy='{"delivery-limit": 12}',
    ),
    Mutant(
        "returned-messages", "worker/logic/subscription.py",
        "if more_may_wait and self._may_have_only_some_returns:", "if False:",
        "--type quorum --fail-for 100ms --prefetch 5 --fault handover --rounds 3", "reordered",
        # One worker stands for another library's consumer, whose larger prefetch nobody follows.
        in_both=(
            (
                "worker/logic/line.py", "    assert prefetch is not None\n",
                "    prefetch *= 4 if worker.context.identity.name.endswith('1') else 1\n",
            ),
            ("worker/logic/prefetch.py", "and subscription.prefetch != 1:", "and False:"),
            ("worker/logic/prefetch.py", "if is_listed and self._raise_to(enough):", "if False:"),
        ),
    ),
    Mutant(
        "held-keys-first", "worker/logic/hold/keys.py",
        "may_open and (queue.is_read or queue.is_surely_empty)", "may_open",
        "--hold --fault kill --rounds 1", "reordered",
        # A few held messages are read before the wait for the predecessor is over. Many are not.
        in_both=(
            ("worker/logic/hold/queue.py", "= now, now + BLOCKED_WRITE_WAIT", "= now + 2, now + 3"),
        ),
    ),
    Mutant(
        "copy-before-ack", "worker/logic/hold/keys.py",
        "            self.queue.store(self._moving)\n",
        "            self.queue.store(self._moving)\n"
        "            first, *others = tags = [each.tag for each in self._moving]\n"
        "            ack = actions.Ack(self._tag, first, len(tags), False, False, others)\n"
        "            self._context.do(ack)\n",
        "--hold --fault kill --rounds 3", "lost",
        also=(("worker/logic/hold/keys.py", "self._context.do(actions.Ack(", "(actions.Ack("),),
        in_both=(
            # With a slow disk, a copy is on its way at nearly any moment.
            (
                "broker/copier.py", "        async with self._in_order:\n            # A",
                "        await asyncio.sleep(0.2)\n"
                "        async with self._in_order:\n            # A",
            ),
            ("worker/logic/subscription.py", " and not 0 < self.prefetch < len(unacked)", ""),
        ),
    ),
    Mutant(
        "missing-copies", "worker/logic/hold/queue.py",
        "self.loss, news.found = found.loss, ", "self.loss, news.found = None, ",
        "--hold --fault kill --rounds 1", "lost",
    ),
]  # fmt: skip


def drill(mutant, seed, source):
    """The drill itself ignores PYTHONPATH, so only its workers are mutants."""
    command = [sys.executable, "-I", "-m", "sacctl", "drill", "--json", f"--seed={seed}"]
    with tempfile.TemporaryDirectory() as logs:
        environment = os.environ | {"PYTHONPATH": str(source), "TMPDIR": logs}
        done = subprocess.run(
            [*command, *mutant.drill.split()], env=environment, capture_output=True
        )
    return json.loads(done.stdout) if done.stdout else {"verdict": done.stderr.decode().strip()}


@contextmanager
def policy(definition):
    def control(*words):
        if definition:
            subprocess.run(["rabbitmqctl", "--quiet", *words], check=True)

    control("set_policy", "--apply-to", "queues", "mutant", "^sacctl.drill", definition)
    try:
        yield
    finally:
        control("clear_policy", "mutant")


def is_caught(mutant, seeds):
    with tempfile.TemporaryDirectory() as folder, policy(mutant.policy):
        mutated, guarded = Path(folder, "mutated"), Path(folder, "guarded")
        mutant.write_to(mutated)
        mutant.write_to(guarded, mutated=False)
        reports = [drill(mutant, seed, mutated) for seed in range(1, seeds + 1)]
        real = drill(mutant, 1, guarded)
    caught = sum(each["verdict"] == "broken" and each[mutant.violation] > 0 for each in reports)
    print(
        f"| {mutant.name} | `{mutant.drill}` | {caught} of {seeds} | {real['verdict']} |",
        flush=True,
    )
    for report in [*reports, real]:
        if report.get("reason"):
            print(f"{mutant.name}: {report['reason']}", file=sys.stderr)
    return caught == seeds and real["verdict"] == "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    chosen = [each for each in MUTANTS if each.name in options.names or not options.names]
    if options.seeds < 1 or len(chosen) < len(set(options.names)):
        parser.error(f"give a seed or more, and names among: {' '.join(m.name for m in MUTANTS)}")
    if options.inside:
        print("| Guard | Drill | Mutant caught | With the guard |\n|---|---|---|---|", flush=True)
        escaped = [mutant for mutant in chosen if not is_caught(mutant, options.seeds)]
        return 1 if escaped else 0
    with tempfile.NamedTemporaryFile("w", buffering=1) as config:
        config.write(QUICK_TO_NOTICE)
        sandbox = ["sacctl", "sandbox", "--nodes", "3", "--broker-config", config.name, "--"]
        return subprocess.call([*sandbox, sys.executable, *sys.argv, "--inside"])


if __name__ == "__main__":
    sys.exit(main())
