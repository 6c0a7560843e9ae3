"""The worker's state machine in single steps."""

from typing import get_args

import pytest

from sacctl.base.errors import Forbidden
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import (
    Identity,
    Lower,
    PrefetchInUse,
    Present,
    Promoted,
    Stopped,
    Takeover,
    Working,
)
from sacctl.rabbit.queues import QUORUM_ARGUMENTS, Queue
from sacctl.worker.dispatcher import _ACTIONS
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.events import Inspection, Outcome
from sacctl.worker.logic.worker import _REACTIONS, Worker
from tests.unit.worker.options import options_for

ME = Identity("me", "host", 1, "0" * 8)


class Steps:
    """One worker that is in line on its queues, and is told of one event at a time."""

    def __init__(
        self,
        queues="q",
        limit=None,
        shared=5,
        parallel=None,
        arguments=QUORUM_ARGUMENTS,
        term=3.0,
        **rules,
    ):
        self.now, self._delivery_tags = 100.0, iter(range(1, 10**6))
        self.worker = Worker(options_for("q", ME, count=limit, parallel=parallel, **rules))
        found = [Inspection(Behaviour(Queue(q, "/", "quorum", arguments), (4, 3))) for q in queues]
        joins = self.tell(events.Connected(found, shared, term), actions.Subscribe)
        self.tags = [join.tag for join in joins]
        self.tag = self.tags[0] if joins else None
        for tag in self.tags:
            self.tell(events.Subscribing(tag))
            self.tell(events.Proved(tag, self.now, 0.001))
            self.tell(events.Subscribed(tag))

    def tell(self, event, kind=object):
        given = self.worker.handle(event, self.now)
        for each in given:
            if isinstance(each, actions.LookForHeldKeys):
                seen = events.HeldKeysSeen(each.tag, each.asked, False)
                given += self.worker.handle(seen, self.now)
            elif isinstance(each, actions.LookForPause):
                given += self.worker.handle(
                    events.PauseSeen(each.tag, each.number, False), self.now
                )
            elif isinstance(each, actions.MarkLimit):
                given += self.worker.handle(events.LimitMarked(each.queue), self.now)
            elif isinstance(each, actions.Count):
                given += self.worker.handle(events.Counted(each.tag, False), self.now)
        return [each for each in given if isinstance(each, kind)]

    def end(self, attempt, outcome=Outcome.DONE, kind=object):
        return self.tell(events.AttemptEnded(attempt.origin.tag, attempt.job, outcome, "no"), kind)

    def deliver(self, count=1, again=0, tag=None, kind=object, key=None):
        """`again` is how often they have been returned."""
        headers = {"key": key} | ({"x-delivery-count": int(again)} if again else {})
        deliveries = [
            Delivery(
                next(self._delivery_tags), bool(again), "", "q", headers, {}, b"", b"", self.now
            )
            for _ in range(count)
        ]
        for each in deliveries:
            each.key = key if self.worker.options.key else None
        return self.tell(events.Delivered(tag or self.tag, deliveries), kind)

    def wait(self, seconds, kind=object, proving=(), receiving=False):
        """The actions of that kind, up to the first tick that gives any."""
        end = self.now + seconds
        while self.now < end:
            self.now += 0.1
            given = self.tell(events.Tick(receiving))
            for action in given:
                if isinstance(action, actions.Wake) and not action.after:
                    given += self.tell(events.Woken(action.tag))
                elif isinstance(action, actions.Prove) and action.tag in proving:
                    given += self.tell(events.Proved(action.tag, self.now, 0.001))
                elif isinstance(action, actions.Ping) and proving:
                    self.tell(events.Pinged(self.now, 0.001))
            if found := [action for action in given if isinstance(action, kind)]:
                return found
        return []

    def rejoin(self):
        """Let a subscription that is stopping leave, and return what follows."""
        given = self.tell(events.DestinationStopped(self.tag))
        assert any(isinstance(action, actions.Leave) for action in given)
        return self.tell(events.Left(self.tag))


def test_retries_back_off_up_to_a_cap():
    steps, pauses = Steps(has_handler=True), []
    (attempt,) = steps.deliver(kind=actions.Attempt)
    for _ in range(11):
        (wake,) = steps.end(attempt, Outcome.FAILED, actions.Wake)
        pauses.append(wake.after)
        assert steps.wait(31, actions.Attempt, proving=steps.tags)
    assert pauses[:3] == [0.1, 0.2, 0.4] and pauses[-2:] == [30, 30]


def test_the_workers_own_trouble_uses_up_no_attempt():
    steps = Steps(has_handler=True, max_attempts=1, park=True)
    (attempt,) = steps.deliver(kind=actions.Attempt)
    for _ in range(3):
        steps.end(attempt, Outcome.TROUBLE)
        (again,) = steps.wait(1, actions.Attempt | actions.ParkMessage, proving=steps.tags)
        assert isinstance(again, actions.Attempt) and again.number == 1


def test_queues_share_one_count():
    steps = Steps("ab", limit=3, batch=9)
    writes = [steps.deliver(2, tag=tag, kind=actions.Attempt)[0] for tag in steps.tags]
    assert [len(write.deliveries) for write in writes] == [2, 1]


def test_a_proof_that_comes_after_the_lapse_revives_nothing():
    steps = Steps(has_handler=True)
    steps.now += 3.1
    assert steps.tell(events.Proved(steps.tag, steps.now - 0.1, 0.001), actions.Disconnect)
    assert not steps.deliver(kind=actions.Attempt)


def test_a_starved_worker_wakes_its_queues_once_and_not_for_each_late_proof():
    steps = Steps("abcdefgh", has_handler=True)
    before, steps.now = steps.now, steps.now + 1
    for tag in steps.tags:
        assert not steps.deliver(tag=tag, kind=actions.Attempt)

    def wakes_after_proofs(asked):
        proofs = [events.Proved(tag, asked, 0.001) for tag in steps.tags]
        return [wake.tag for proof in proofs for wake in steps.tell(proof, actions.Wake)]

    assert wakes_after_proofs(steps.now) == []  # No tick has shown yet that it runs again.
    steps.tell(events.Tick(False))
    assert wakes_after_proofs(before) == []
    assert wakes_after_proofs(steps.now) == steps.tags


def test_a_starved_worker_asks_for_few_proofs_between_rounds_and_still_goes_round():
    steps = Steps([f"q.{number}" for number in range(512)], has_handler=True, term=24)
    steps.deliver()
    asked = []
    for _ in range(30):
        steps.now += 1
        proofs = steps.tell(events.Tick(False), actions.Prove)
        for proof in proofs:
            steps.tell(events.Proved(proof.tag, steps.now, 0.001))
        asked.append({proof.tag for proof in proofs})
    assert all(0 < len(tags) <= 4 for tags in asked[:3])
    assert set().union(*asked[:16]) == set().union(*asked[14:]) == set(steps.tags)


def test_a_handler_that_the_guardian_killed_has_not_failed():
    for news in None, events.DeadlineMissed():
        steps = Steps(has_handler=True, max_attempts=1, park=True)
        (attempt,) = steps.deliver(kind=actions.Attempt)
        if news:
            steps.tell(news)
        else:
            steps.now += 3.1
        assert not steps.end(attempt, Outcome.FAILED, actions.ParkMessage)


def test_time_for_which_the_worker_stood_still_is_not_the_attempts():
    steps = Steps(has_handler=True, timeout=1)
    steps.deliver()
    steps.now += 2
    assert steps.wait(5, actions.Interrupt, proving=steps.tags)
    assert steps.now - 100 == pytest.approx(3.1, abs=0.11)


@pytest.mark.parametrize("idle_for", [0, 60])
def test_one_silent_partition_is_given_up_and_the_others_go_on(idle_for):
    steps, ends = Steps("abc", has_handler=True), actions.StopDestination | actions.Disconnect
    assert not steps.wait(idle_for, ends, proving=steps.tags)
    stopped = steps.wait(12, ends, proving=steps.tags[1:])
    assert stopped == [actions.StopDestination(steps.tag, at_once=True)]


def test_every_one_of_512_partitions_is_proved_before_a_split_could_move_it():
    steps, proved = Steps([str(number) for number in range(512)]), set()
    while steps.now < 100 + 30 - 3:
        proved |= {each.tag for each in steps.wait(1, actions.Prove, proving=set(steps.tags))}
    assert len(proved) == 512


def test_an_idle_worker_asks_for_few_proofs_and_for_one_before_it_starts():
    steps, proofs = Steps(has_handler=True), 0
    steps.wait(4, actions.Disconnect, proving=steps.tags)
    while steps.now < 160:
        proofs += len(steps.wait(10, actions.Prove, proving=steps.tags))
    assert proofs <= 10
    steps.wait(2, actions.Disconnect, proving=steps.tags)
    (asked,) = steps.deliver(kind=actions.Prove | actions.Attempt)
    assert isinstance(asked, actions.Prove)
    assert steps.wait(1, actions.Attempt, proving=steps.tags)


@pytest.mark.parametrize(
    ("at_work", "is_echoed", "lasts"), [(True, True, 30), (True, False, 3), (False, False, 200)]
)
def test_an_arriving_message_excuses_late_proofs_while_a_successor_would_wait(
    at_work, is_echoed, lasts
):
    steps = Steps(has_handler=True)
    steps.tell(events.ControlChanged(is_open=True))
    if at_work:
        (word, _) = sorted(
            steps.deliver(kind=actions.Send), key=lambda s: type(s.notice) is PrefetchInUse
        )
        assert steps.tell(word.notice, actions.Attempt)
        (word,) = steps.wait(2, actions.Send, receiving=True)
        steps.tell(word.notice if is_echoed else events.Tick())
    steps.wait(300 - steps.now, actions.Disconnect, receiving=True)
    assert steps.now - 100 == pytest.approx(lasts, abs=0.2)
    assert not steps.deliver(kind=actions.Attempt)


def test_messages_that_come_again_on_one_subscription_end_it():
    steps = Steps(has_handler=True)
    steps.deliver(2)
    assert steps.deliver(again=True, kind=actions.StopDestination)


def test_a_permission_that_goes_missing_is_waited_for_once_it_has_been_in_line():
    steps = Steps()
    assert not steps.tell(events.Lost(steps.tag, Forbidden("refused")), actions.ShutDown)
    (inspect,) = steps.rejoin()
    assert not steps.tell(events.Inspected(inspect.tag, Forbidden("refused")), actions.ShutDown)


def test_a_queue_that_drops_at_the_first_return_is_never_joined():
    steps = Steps(arguments={"x-delivery-limit": 0})
    assert not steps.tags and steps.worker.at_limit == ["q"]


@pytest.mark.parametrize(("is_busy", "after"), [(False, 2), (True, 250)])
def test_the_prefetch_comes_down_only_with_nothing_held_and_not_below_its_own(is_busy, after):
    steps = Steps(shared=250, prefetch=2, has_handler=True)
    if is_busy:
        steps.deliver()
    stops = steps.tell(Lower(1, [ME.id]), actions.StopDestination)
    assert steps.worker.prefetch.current == after and bool(stops) != is_busy
    assert is_busy or steps.rejoin()[0].prefetch == 2


@pytest.mark.parametrize(
    ("word", "wait"),
    [(Stopped("q", "old"), 0), (events.Vanished(Takeover("q", "old")), 0.6), (None, 7.5)],
)
def test_a_successor_waits_for_word_the_delay_or_the_lease(word, wait):
    steps = Steps(has_handler=True, takeover_delay=0.1)
    steps.tell(Working("q", "old", "1" * 8, term=7.5, round_trip=0.5))
    assert not steps.deliver(again=True, kind=actions.Attempt)
    assert (word and steps.tell(word, actions.Attempt)) or steps.wait(
        9, actions.Attempt, proving=steps.tags
    )
    assert steps.now - 100 == pytest.approx(wait, abs=0.11)


def test_a_newcomer_that_can_reach_none_of_the_others_waits_for_a_lease():
    steps = Steps(has_handler=True, takeover_delay=0.1)
    steps.tell(events.ControlChanged(is_open=True, has_company=True))
    said = [each.notice for each in steps.deliver(again=True, kind=actions.Send)]
    assert Promoted("q", steps.tag) in said
    assert not steps.wait(2.8, actions.Attempt, proving=steps.tags)
    assert steps.wait(9, actions.Attempt, proving=steps.tags)


def test_a_newcomer_that_is_answered_waits_only_for_word_of_who_is_at_work():
    """C15. A mailbox does not show that its worker can be reached, but an answer does."""
    steps = Steps(has_handler=True, takeover_delay=0.1)
    steps.tell(Present())
    steps.tell(events.ControlChanged(is_open=True, has_company=True))
    steps.deliver(again=True)
    assert steps.wait(2, actions.Send, proving=steps.tags)[0].notice.worker == ME.id
    assert steps.now - 100 == pytest.approx(1, abs=0.11)


def test_word_of_a_promotion_ends_any_turn_at_work_but_the_promoted_one():
    steps = Steps(has_handler=True)
    assert not steps.tell(Promoted("q", "other"), actions.StopDestination)
    steps.deliver()
    assert not steps.tell(Promoted("q", steps.tag), actions.StopDestination)
    assert steps.tell(Promoted("q", "other"), actions.StopDestination)


def test_with_no_control_channel_a_listed_predecessor_is_not_waited_for():
    worker = Worker(options_for("q", ME, True))
    listed = {"q": Identity("other", "host", 2, "1" * 8).tag(1)}
    found = Inspection(Behaviour(Queue("q", "/"), (4, 3)))
    (join,) = worker.handle(events.Connected([found], 1, 3.0, listed), 0)
    worker.handle(events.Proved(join.tag, 0, 0), 0)
    again = Delivery(1, True, "", "q", {}, {}, b"", b"", 0)
    worker.handle(events.Delivered(join.tag, [again]), 0)
    worker.handle(events.PauseSeen(join.tag, 1, False), 0)
    assert isinstance(
        worker.handle(events.HeldKeysSeen(join.tag, 0, False), 0)[-1], actions.Attempt
    )


def test_with_no_echo_it_starts_only_on_a_proof_from_after_its_word():
    steps = Steps(has_handler=True)
    steps.tell(events.ControlChanged(is_open=True))
    steps.wait(0.1)
    assert steps.deliver(kind=actions.Send)
    assert not steps.wait(1, actions.Attempt)
    assert steps.wait(1, actions.Attempt, proving=steps.tags)


def test_a_priority_is_reported_for_an_hour():
    """C13."""
    steps = Steps()
    steps.tell(
        events.Delivered(steps.tag, [Delivery(1, False, "", "q", {}, {"priority": 9}, b"", b"", 0)])
    )
    steps.wait(1)
    steps.deliver()
    assert steps.worker.tally.priorities(steps.now) == {"q": [9, None]}
    assert steps.worker.tally.priorities(steps.now + 3599.5) == {"q": [None]}


def kinds_of(union):
    for kind in get_args(union) or [union]:
        if subclasses := kind.__subclasses__():
            yield from (each for subclass in subclasses for each in kinds_of(subclass))
        else:
            yield kind


def test_each_event_has_a_reaction_and_each_action_is_carried_out():
    assert set(kinds_of(events.Event)) == set(_REACTIONS)
    assert set(kinds_of(actions.Action)) == set(_ACTIONS)
