"""The worker's state machine, under every order of events that hypothesis can find."""

from hypothesis import given
from hypothesis import strategies as st

from sacctl.core.messages import RUN, SEQ, Delivery
from sacctl.core.turn import (
    Ack,
    Decline,
    GiveUp,
    Halt,
    Leave,
    Park,
    Pause,
    Quota,
    Rules,
    Run,
    Turn,
    Write,
)


def delivery(tag, is_test=True, redelivered=False):
    headers = {RUN: "r", SEQ: tag} if is_test else {}
    return Delivery(tag, redelivered, "", "q", headers, {}, b"", b"", 0.0)


class World:
    """Plays broker, handler and disk, and holds every effect against what really happened."""

    def __init__(self, rules, limit):
        self.rules, self.quota, self.has_lease = rules, Quota(limit), True
        self.turn = Turn(rules, self.quota, lambda: self.has_lease)
        self.delivered = self.acked = self.recorded = self.handled = self.attempts = 0
        self.running = self.parking = self.writing = None
        self.left = self.stopped = False

    def happen(self, event):
        turn = self.turn
        if event in ("test", "application", "redelivery"):
            self.delivered += 1
            effects = turn.delivered(
                [delivery(self.delivered, event != "application", event == "redelivery")]
            )
        elif event in ("lease lost", "lease renewed"):
            self.has_lease = event == "lease renewed"
            effects = turn.resume()
        elif event == "failed":
            self.running = None
            effects = turn.failed("no")
        else:
            if event == "succeeded" and self.running:
                self.handled, self.running = self.running, None
            elif event == "parked" and self.parking:
                self.handled, self.parking = self.parking, None
            elif event == "written" and self.writing:
                self.recorded, self.writing = self.writing, None
            self.stopped |= event == "stop"
            effects = getattr(turn, event)()
        for effect in effects:
            assert not self.left, "an effect after leaving"
            self.check(effect)

    def check(self, effect):
        match effect:
            case Run(message, attempt):
                self.check_start()
                assert message.tag == self.recorded + 1 == self.handled + 1
                assert attempt <= (self.rules.max_attempts or attempt)
                self.running, self.attempts = message.tag, attempt
            case Write(messages, _):
                tags = [message.tag for message in messages]
                assert tags == list(range(self.recorded + 1, tags[-1] + 1))
                if self.rules.has_handler:
                    assert tags == [self.handled]
                else:
                    self.check_start()
                    assert self.rules.takes_any_message or all(m.is_test for m in messages)
                self.writing = tags[-1]
            case Ack(tag, count):
                assert tag == self.recorded == self.acked + count <= (self.quota.limit or tag)
                self.acked = tag
            case Park(failure):
                assert self.rules.park and self.attempts == self.rules.max_attempts
                self.parking = failure.delivery.tag
            case GiveUp():
                assert not self.rules.park and self.attempts == self.rules.max_attempts
            case Halt():
                self.running = self.parking = self.writing = None
            case Leave():
                assert not (self.running or self.parking or self.writing)
                assert self.acked == self.recorded == self.quota.started == self.quota.finished
                self.left = True
            case _:
                assert isinstance(effect, Pause | Decline)

    def check_start(self):
        assert self.has_lease and not self.stopped
        assert not (self.running or self.parking or self.writing)


RULES = st.builds(
    Rules,
    has_handler=st.booleans(),
    takes_any_message=st.booleans(),
    batch=st.integers(1, 4),
    max_attempts=st.none() | st.integers(1, 3),
    park=st.booleans(),
    takeover_delay=st.sampled_from([0, 0.1]),
)
WORK = [
    "test",
    "redelivery",
    "succeeded",
    "failed",
    "pause_ended",
    "parked",
    "written",
    "lease renewed",
]
EVENTS = st.sampled_from(WORK * 6 + ["application", "lease lost", "lease lost", "stop", "abandon"])


@given(RULES, st.none() | st.integers(1, 5), st.lists(EVENTS, min_size=30, max_size=120))
def test_no_interleaving_acks_an_unhandled_message_or_handles_one_out_of_order(
    rules, limit, events
):
    world = World(rules, limit)
    for event in events:
        world.happen(event)
    # Whatever came before, a world that behaves from now on gets everything done.
    for _ in range(world.delivered + 1):
        for event in "lease renewed", "pause_ended", "succeeded", "parked", "written":
            world.happen(event)
    assert world.left or world.acked == min(world.delivered, limit or world.delivered)
    assert world.left or not world.stopped


def test_retries_back_off_up_to_a_cap():
    turn = Turn(Rules(has_handler=True), Quota(), lambda: True)
    turn.delivered([delivery(1)])
    pauses = []
    for _ in range(2000):
        pauses += [effect.seconds for effect in turn.failed("no")]
        turn.pause_ended()
    assert pauses[:3] == [0.1, 0.2, 0.4] and pauses[-1] == 30


def test_turns_share_one_count():
    quota = Quota(3)
    first, second = (Turn(Rules(batch=9), quota, lambda: True) for _ in range(2))
    (write,) = first.delivered([delivery(1), delivery(2)])
    (rest,) = second.delivered([delivery(1), delivery(2)])
    assert (len(write.deliveries), len(rest.deliveries)) == (2, 1)
