"""The worker's state machine: whole, through seeded faults, and in single steps."""

import random
from dataclasses import replace

import pytest

from sacctl.core.behaviour import Behaviour
from sacctl.core.checker import judge
from sacctl.core.history import History
from sacctl.core.identity import Identity
from sacctl.core.messages import KEY, Delivery
from sacctl.core.protocol import Promoted, Stopped, Takeover, Working
from sacctl.core.queues import Queue
from sacctl.core.working import events, orders
from sacctl.core.working.events import Outcome
from sacctl.core.working.rules import Quota, Rules
from sacctl.core.working.worker import Worker
from tests.unit.simulation import Process, World

POLITE = [Process.terminate, Process.step_aside]
HARSH = [Process.kill, Process.force_close, Process.freeze, Process.cut, Process.split]
MESSAGES = 40


def simulate(seed, faults, parallel, strict=False):
    chance = random.Random(seed)
    park = chance.random() < 0.5
    rules = Rules("g", True, max_attempts=2 if park else None, park=park, takeover_delay=0.1)
    rules = replace(rules, key=parallel and KEY)
    queues = ["g.0", "g.1"][: chance.randint(1, 2)]
    world = World(
        chance, rules, chance.choice([4, 12] if parallel else [1, 4]), queues, MESSAGES, parallel
    )
    for _ in range(25):
        while sum(each.is_alive for each in world.processes) < 3:
            world.start_worker(latency=chance.choice([0.0005, 0.0005, 0.25]))
        world.run(world.now + chance.choice([0.05, 0.7, 3, 6]))
        alive = [each for each in world.processes if each.is_alive]
        if victims := [each for each in alive if each.running] or alive:
            chance.choice(faults)(chance.choice(victims))
    world.start_worker(latency=0.0005)
    world.run(world.now + 600, lambda: world.is_drained)
    assert world.is_drained and world.most_at_once >= (2 if parallel else 1)
    history = History()
    for line, attempt in enumerate(world.attempts):
        attempt.total = world.totals[attempt.queue, attempt.sequence[2]]
        if not (strict and attempt.interrupted):
            history.add(attempt.consumer, line, attempt)
    return judge(history, strict), len(queues)


@pytest.mark.parametrize("parallel", [None, 3])
@pytest.mark.parametrize("seed", range(150))
def test_no_interleaving_of_faults_loses_reorders_or_overlaps(seed, parallel):
    judgement, queues = simulate(seed, POLITE + HARSH, parallel)
    assert (judgement.first_violation, judgement.messages) == (None, queues * MESSAGES)


@pytest.mark.parametrize("parallel", [None, 3])
@pytest.mark.parametrize("seed", range(30))
def test_polite_exits_repeat_nothing(seed, parallel):
    judgement, _ = simulate(seed, POLITE, parallel, strict=True)
    assert judgement.verdict == "ok" and judgement.failovers


class Steps:
    """One worker that is in line on its queues, and is told of one event at a time."""

    def __init__(self, queues="q", limit=None, prefetch=5, parallel=None, **rules):
        self.now, self._tags = 100.0, iter(range(1, 10**6))
        self.worker = Worker(
            Identity("me", "host", 1, "0" * 8), Rules("q", **rules), Quota(limit, parallel)
        )
        behaviours = [Behaviour(Queue(name, "/", "quorum"), (4, 3)) for name in queues]
        self.tell(events.Connected(behaviours, prefetch, 3.0))
        self.turns = list(self.worker.turns.values())
        self.turn = self.turns[0]
        for turn in self.turns:
            self.tell(events.Subscribing(turn))
            self.tell(events.Proved(turn, self.now, 0.001))
            self.tell(events.Subscribed(turn))

    def tell(self, event, kind=object):
        return [each for each in self.worker.handle(event, self.now) if isinstance(each, kind)]

    @property
    def handling(self):
        return next(iter(self.turn.in_hand))

    def deliver(self, count=1, again=False, turn=None, kind=object, key=None):
        headers = {"key": key} | ({"x-delivery-count": 1} if again else {})
        deliveries = [
            Delivery(next(self._tags), again, "", "q", headers, {}, b"", b"", self.now)
            for _ in range(count)
        ]
        return self.tell(events.Delivered(turn or self.turn, deliveries), kind)

    def wait(self, seconds, kind=object, proving=None, receiving=False):
        """The orders of that kind, up to the first tick that gives any."""
        end = self.now + seconds
        while self.now < end:
            self.now += 0.1
            given = self.tell(events.Tick(receiving))
            for order in list(given):
                if isinstance(order, orders.Wake):
                    given += self.tell(events.Woken(order.turn))
                elif isinstance(order, orders.Prove) and order.turn in (proving or ()):
                    self.tell(events.Proved(order.turn, self.now, 0.001))
            if found := [order for order in given if isinstance(order, kind)]:
                return found
        return []


def test_retries_back_off_up_to_a_cap():
    steps, pauses = Steps(has_handler=True), []
    steps.deliver()
    for _ in range(11):
        (wake,) = steps.tell(events.AttemptEnded(steps.handling, Outcome.FAILED, "no"), orders.Wake)
        pauses.append(wake.after)
        assert steps.wait(31, orders.Run, proving=steps.turns)
    assert pauses[:3] == [0.1, 0.2, 0.4] and pauses[-2:] == [30, 30]


def test_the_workers_own_trouble_uses_up_no_attempt():
    steps = Steps(has_handler=True, max_attempts=1, park=True)
    steps.deliver()
    for _ in range(3):
        steps.tell(events.AttemptEnded(steps.handling, Outcome.TROUBLE, "too many open files"))
        (again,) = steps.wait(1, orders.Run | orders.Park, proving=steps.turns)
        assert isinstance(again, orders.Run) and again.handling.attempt == 1


def test_turns_share_one_count():
    steps = Steps("ab", limit=3, batch=9)
    writes = [steps.deliver(2, turn=turn, kind=orders.Write)[0] for turn in steps.turns]
    assert [len(write.handling.deliveries) for write in writes] == [2, 1]


def test_a_proof_that_comes_after_the_lapse_revives_nothing():
    steps = Steps(has_handler=True)
    steps.now += 3.1
    assert steps.tell(events.Proved(steps.turn, steps.now - 0.1, 0.001), orders.Disconnect)
    assert not steps.deliver(kind=orders.Run)


def test_a_handler_that_the_guardian_killed_has_not_failed():
    for news in None, events.DeadlineMissed():
        steps = Steps(has_handler=True, max_attempts=1, park=True)
        steps.deliver()
        if news:
            steps.tell(news)
        else:
            steps.now += 3.1
        killed = events.AttemptEnded(steps.handling, Outcome.FAILED, "killed by signal 9")
        assert not steps.tell(killed, orders.Park)


def test_one_silent_partition_is_given_up_and_the_others_go_on():
    steps = Steps("abc", has_handler=True)
    stopped = steps.wait(10, orders.StopHandler | orders.Disconnect, proving=steps.turns[1:])
    assert stopped == [orders.StopHandler(steps.turn, at_once=True)]


def test_every_one_of_512_partitions_is_proved_before_a_split_could_move_it():
    steps, proved = Steps([str(number) for number in range(512)]), set()
    while steps.now < 100 + 30 - 3:
        proved |= {order.turn for order in steps.wait(1, orders.Prove, proving=set(steps.turns))}
    assert len(proved) == 512


@pytest.mark.parametrize(("at_work", "lasts"), [(True, 30), (False, 200)])
def test_an_arriving_message_excuses_late_proofs(at_work, lasts):
    steps = Steps(has_handler=True)
    if at_work:
        steps.deliver()
    steps.wait(200, orders.Disconnect, receiving=True)
    assert steps.now - 100 == pytest.approx(lasts, abs=0.2)
    assert not steps.deliver(kind=orders.Run)


def test_messages_that_come_again_on_one_subscription_end_it():
    steps = Steps(has_handler=True)
    steps.deliver(2)
    assert steps.deliver(again=True, kind=orders.StopHandler)


@pytest.mark.parametrize(
    ("word", "wait"),
    [(Stopped("q", "old"), 0), (events.Vanished(Takeover("q", "old")), 0.6), (None, 7.5)],
)
def test_a_successor_waits_for_word_the_delay_or_the_lease(word, wait):
    steps = Steps(has_handler=True, takeover_delay=0.1)
    steps.tell(Working("q", "old", "1" * 8, term=7.5, round_trip=0.5))
    assert not steps.deliver(again=True, kind=orders.Run)
    assert (word and steps.tell(word, orders.Run)) or steps.wait(9, orders.Run, proving=steps.turns)
    assert steps.now - 100 == pytest.approx(wait, abs=0.11)


def test_a_newcomer_that_can_reach_none_of_the_others_waits_for_a_lease():
    steps = Steps(has_handler=True, takeover_delay=0.1)
    steps.tell(events.ControlChanged(is_open=True, has_absentees=True))
    (question,) = steps.deliver(again=True, kind=orders.Send)
    assert question.notice == Promoted("q", steps.turns[0].tag)
    assert not steps.wait(2.8, orders.Run, proving=steps.turns)
    assert steps.wait(9, orders.Run, proving=steps.turns)


def test_word_of_a_promotion_ends_any_turn_at_work_but_the_promoted_one():
    steps = Steps(has_handler=True)
    assert not steps.tell(Promoted("q", "other"), orders.StopHandler)
    steps.deliver()
    assert not steps.tell(Promoted("q", steps.turns[0].tag), orders.StopHandler)
    assert steps.tell(Promoted("q", "other"), orders.StopHandler)


def test_with_no_control_channel_a_listed_predecessor_is_not_waited_for():
    worker = Worker(Identity("me", "host", 1, "0" * 8), Rules("q", True), Quota())
    listed = {"q": Identity("other", "host", 2, "1" * 8).tag(1)}
    worker.handle(events.Connected([Behaviour(Queue("q", "/"), (4, 3))], 1, 3.0, listed), 0)
    turn = worker.turns["q"]
    worker.handle(events.Proved(turn, 0, 0), 0)
    again = Delivery(1, True, "", "q", {}, {}, b"", b"", 0)
    assert isinstance(worker.handle(events.Delivered(turn, [again]), 0)[-1], orders.Run)


def test_with_no_echo_it_starts_only_on_a_proof_from_after_its_word():
    steps = Steps(has_handler=True)
    steps.tell(events.ControlChanged(is_open=True))
    steps.wait(0.1)
    assert steps.deliver(kind=orders.Send)
    assert not steps.wait(1, orders.Run)
    assert steps.wait(1, orders.Run, proving=steps.turns)
