"""Causes, from hand-made sightings and from a seeded model of consumers with known flaws."""

import random
from collections import deque
from itertools import combinations, count

import pytest

from sacctl.drill.causes import causes_of
from sacctl.drill.conduct import Printed, Process, SawCancel, SawDelivery, SawSettle, Struck
from sacctl.verify.checker import Judgement

FLAWS = "concurrent", "cancel", "early-ack", "requeue", "reject", "stale"
DISORDERED = Judgement("broken", reordered=1)
LOSSY = Judgement("broken", lost=1)
ACTS = "ack", "auto-ack", "requeue", "reject"


def story(text):
    """Such as "a gets 1 2, a prints 2". A process is a letter, and `a2` its second subscription."""
    sightings, numbers = [], {}
    for sentence in text.split(","):
        who, verb, *rest = sentence.split()
        process, number = Process(who[0], "q", 1), numbers.setdefault(who, len(numbers))
        if verb == "cancels":
            sightings.append(SawCancel(number))
        elif verb == "meets":
            sightings.append(Struck(process, 1, rest.pop()))
        for message in (("", int(word)) for word in rest):
            if verb == "gets":
                sightings.append(SawDelivery(process, number, message))
            if verb in ("prints", "handles"):
                sightings.append(Printed(process, message))
            if verb in ("handles", *ACTS):
                sightings.append(SawSettle(number, message, "ack" if verb == "handles" else verb))
    return sightings


def codes(judgement, sightings, limit=None):
    return sorted(cause.code for cause in causes_of(judgement, sightings, limit))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a gets 1 2, a handles 2 1", "concurrent"),
        ("a gets 1 2, a requeue 1, a gets 1, a handles 2 1", "requeue"),
        ("a gets 1, a prints 1, a requeue 1, a gets 1, a handles 1", "requeue"),
        ("a gets 1, a requeue 1, b gets 2 1, b handles 2 1", "requeue"),
        ("a gets 1, a cancels, b gets 2, b handles 2, a handles 1", "cancel"),
        ("a gets 1, a cancels, b gets 2 1, b handles 2 1", "cancel"),
        ("a gets 1, a requeue 1, a cancels, b gets 2 1, b handles 2 1", "cancel"),
        ("a gets 1 2, a requeue 1, a handles 2, a cancels, b gets 1, b handles 1", "requeue"),
        ("a gets 1, a handles 1, a cancels, b gets 3 2, b handles 3 2", "cancel"),
        ("a gets 1, a ack 1, b gets 2, b handles 2, a prints 1", "early-ack"),
        ("a gets 1 2 3, b gets 1 2 3, b handles 1, a prints 1 2", "stale"),
        # The broker's own order, a harmless cancel or requeue, and the one message in hand
        ("a gets 2 1, a handles 2 1", "unknown"),
        ("a gets 1 2, b gets 2 1, b handles 2 1", "unknown"),
        ("a gets 1, a handles 1, b gets 3 2, b handles 3 2", "unknown"),
        ("a gets 1, a handles 1, a cancels, b gets 2 4 3, b handles 2 4 3", "unknown"),
        ("a gets 1, a requeue 1, a gets 1 2, a handles 1 2", "unknown"),
        ("a gets 1, b gets 1, b handles 1, a prints 1", "unknown"),
        # It may have skipped the first one, and it may print from either subscription.
        ("a gets 1 2, a handles 2, b gets 1, b handles 1", "unknown"),
        ("a gets 1 2, a2 gets 1 2, a prints 2 1", "unknown"),
        # With an EXTERNAL login, or another protocol, only the lines are seen.
        ("a prints 2 1", "unknown"),
    ],
)
def test_a_break_in_order(text, expected):
    assert codes(DISORDERED, story(text)) == [expected]


@pytest.mark.parametrize(
    ("text", "limit", "expected"),
    [
        ("a gets 1, a ack 1", None, "early-ack"),
        ("a gets 1, a auto-ack 1", None, "early-ack"),
        ("a gets 1, a reject 1", None, "reject"),
        ("a gets 1, b gets 1", 1, "delivery-limit"),
        ("a gets 1, b gets 1", 2, "unknown"),
        ("a gets 1, b gets 1", None, "unknown"),
        ("a gets 1, a ack 1, a prints 1", None, "unknown"),
    ],
)
def test_a_loss(text, limit, expected):
    assert codes(LOSSY, story(text), limit) == [expected]


def test_a_cause_of_disorder_does_not_explain_a_loss():
    both = Judgement("broken", lost=1, reordered=1)
    concurrent, unknown = causes_of(both, story("a gets 1 2, a handles 2 1"))
    assert concurrent.code == "concurrent" and unknown.evidence.endswith("explains the loss.")


def test_only_a_broken_verdict_has_causes_and_a_slow_one_blames_no_consumer():
    sightings = story("a gets 1 2, a handles 2 1")
    assert codes(Judgement("ok"), sightings) == codes(Judgement("unknown"), sightings) == []
    assert codes(Judgement("broken"), sightings) == ["unknown"]


def test_a_fault_is_named_only_if_it_had_struck_that_consumer():
    text = "a gets 1 2 3, a handles 2 1, a meets term, a cancels, b gets 4 3, b handles 4 3"
    concurrent, cancel = causes_of(DISORDERED, story(text))
    assert (concurrent.consumer, concurrent.fault) == ("a", None)
    assert cancel.evidence == (
        "In round 1 (term), a cancelled with message 3 unacked, and b finished message 4 first."
    )


def test_a_later_fault_does_not_hide_the_one_that_replaced_a_consumer():
    text = "a gets 1 2, a meets cut, b gets 1 2, b handles 1, a prints 1, a meets kill, a prints 2"
    assert [cause.fault for cause in causes_of(DISORDERED, story(text))] == ["cut"]


class Model:
    """A SAC queue whose consumers show one flaw in each turn, and are otherwise correct."""

    def __init__(self, seed):
        self.chance, self.sightings = random.Random(seed), []
        self._returned, self._fresh, self._turns = deque(), count(1), count(1)
        self._next_turn()

    def _next_turn(self):
        self.number = next(self._turns)
        self.process = Process(f"worker-{self.number % 3}", "q", self.number)

    def get(self, amount):
        seqs = [self._returned.popleft() if self._returned else next(self._fresh) for _ in amount]
        self.sightings += [SawDelivery(self.process, self.number, ("", seq)) for seq in seqs]
        return seqs

    def settle(self, seq, act):
        self.sightings.append(SawSettle(self.number, ("", seq), act))

    def handle(self, seqs):
        for seq in seqs:
            self.sightings.append(Printed(self.process, ("", seq)))
            self.settle(seq, "ack")

    def turn(self, flaw):
        self.handle(self.get(range(self.chance.randint(1, 9))))
        first, *rest = held = self.get(range(self.chance.randint(3, 9)))
        old = self.process
        if flaw == "concurrent":
            self.handle([*self.chance.sample(rest, len(rest)), first])
        elif flaw == "requeue":
            self.settle(first, "requeue")
            self._returned.appendleft(first)
            self.handle(rest + self.get(range(1)))
        elif flaw in ("early-ack", "reject"):
            self.settle(first, "reject" if flaw == "reject" else "ack")
            self.handle(rest)
        elif flaw == "cancel":
            self.sightings.append(SawCancel(self.number))
            self._next_turn()
            self.handle(self.get(range(self.chance.randint(1, 9))))
            self._returned.extendleft(reversed(held))
        else:
            if flaw is None and self.chance.random() < 0.5:
                self.sightings.append(SawCancel(self.number))  # And it closes at once.
            self._returned.extendleft(reversed(held))
            self._next_turn()
            self.handle(self.get(range(1)))
            late = held if flaw == "stale" else held[: self.chance.randint(0, 1)]
            self.sightings += [Printed(old, ("", seq)) for seq in late]
        self.handle(self.get(range(len(self._returned))))


@pytest.mark.parametrize("size", [0, 1, 2, 3, len(FLAWS)])
def test_exactly_the_flaws_that_consumers_have_are_named(size):
    for flaws in combinations(FLAWS, size):
        for seed in range(10):
            model = Model(seed)
            turns = [*flaws, *flaws, None, None, None]
            for flaw in model.chance.sample(turns, len(turns)):
                model.turn(flaw)
            losing = {"early-ack", "reject"} & set(flaws)
            is_disordered = not flaws or len(losing) < len(flaws)
            judgement = Judgement("broken", lost=len(losing), reordered=int(is_disordered))
            assert codes(judgement, model.sightings) == (sorted(flaws) or ["unknown"]), seed
