"""What goes wrong, and what operators and other consumers do. Each takes the process it hits."""

from sacctl.rabbit.returns import plan_circuit, times_returned
from sacctl.verify.history import Entry
from sacctl.worker.logic import events
from tests.simulation.rabbit.line import Consumer

NODE_TIMEOUT = 12


def kill(process):
    process.kill()


def terminate(process):
    process.terminate()


def hand_over(process):
    process.step_aside()


def new_worker(process):
    process.world.start_worker()


def peek(process):
    world = process.world
    world.spawn(_peek(world, world.chance.choice(list(world.queues.values()))))


def _peek(world, queue):
    """As `sacctl.messages.visit` does it. It refuses a queue with a delivery limit."""
    if queue.is_quorum and queue.behaviour.delivery_limit is not None:
        return
    active, arrived = queue.active, []
    workers = [each.connection.process for each in queue.line if each.connection]
    owner = active.connection.process if active and active.connection else None
    prefetch = active.prefetch if active else world.options.prefetch
    yield world.chance.uniform(0.05, 0.3)
    visitor = Consumer("peek", prefetch, arrived.append)
    queue.subscribe(visitor)
    for process in sorted(workers, key=lambda each: each is owner):
        tags = process.step_aside()
        yield from world.until(lambda tags=tags: all(c.tag not in tags for c in queue.line), 10)
    if (yield from world.until(lambda: arrived, 10)):
        yield world.chance.choice([0.01, 0.3])
    is_full = len(arrived) == prefetch and times_returned(arrived[-1]) is not None
    if is_full and queue.ready and (circuit := plan_circuit(arrived, queue.behaviour)):
        yield from world.go_round(queue, visitor, circuit, 0.001)
    queue.close(visitor)


def preempt(process):
    """Another library's consumer outranks the workers, handles a few, and dies on the next."""
    world = process.world
    queue = next(iter(world.queues.values()))
    if queue.behaviour.has_priorities and not any(each.priority for each in queue.line):
        world.spawn(_preempt(world, queue))


def _preempt(world, queue):
    arrived = []
    theirs = Consumer("theirs", world.options.prefetch, arrived.append, priority=5)
    queue.subscribe(theirs)
    for _ in range(world.chance.randint(1, 3)):
        if not (yield from world.until(lambda: arrived, 60)):
            break
        # It hears from no predecessor, so it waits until any has surely stopped.
        yield 1.5 * world.setup.heartbeat
        delivery = arrived.pop(0)
        message = world.messages[int(delivery.body)]
        sequence, message.is_taken = (queue.name, "r", message.key), True
        entry = Entry(queue.name, "theirs", world.now, world.now, sequence, message.seq)
        entry.turn, entry.redelivered = str(id(theirs)), delivery.redelivered
        world.attempts.append(entry)
        queue.ack(theirs, delivery.tag)
    yield 0.01
    queue.close(theirs)


def force_close(process):
    if process.connection:
        process.world.drop(process.connection)


def freeze(process):
    world = process.world

    def thaw():
        waiting, process.inbox = process.inbox or [], None
        ticks = [each for each in waiting if each[0] == process._tick]
        process.local(0, process.tell, events.Resumed())
        # The timer may come before or after what has arrived meanwhile.
        others = [each for each in waiting if each[0] != process._tick]
        for action, args in world.chance.choice([ticks + others, others + ticks]):
            process.local(0, action, *args)

    if process.inbox is None:
        process.inbox, seconds = [], world.chance.choice([0.3, 2, 9])
        world.later(seconds, thaw)
        _lose_touch(process, seconds, 2 * world.setup.heartbeat)


def cut(process):
    world = process.world
    _silence(process, world.chance.choice([1, 9]), 2 * world.setup.heartbeat)


def split(process):
    _silence(process, process.world.chance.choice([1, 20]), NODE_TIMEOUT)


def fail_proofs(process):
    """As in an election."""
    world = process.world
    process.proofs_fail_until = world.now + world.chance.choice([1, 5])


def delay_proofs(process):
    world = process.world
    process.proof_delay = world.chance.choice([1, 2.5, 4])
    world.later(6, setattr, process, "proof_delay", 0.0)


def close_behind_a_large_message(process):
    """Bytes keep arriving on a slow link. All else waits behind them, the forced close too."""
    world, connection = process.world, process.connection
    if connection and connection.held is None:
        process.receiving_until = world.now + 25
        _hold(world, connection, 25)
        world.later(4, lambda: process.control and _hold(world, process.control, 21))
        world.later(5, world.drop, connection)


def reset_link(process):
    """From 3.11 to 4.2 the role moves at once, and the worker is neither told nor cut off."""
    world = process.world

    def mend(queue, consumer):
        consumer.is_suspected = False
        queue.deliver()

    for queue, consumer in process.consumers.values():
        has_standby = any(each is not consumer and not each.is_suspected for each in queue.line)
        moves_unseen = queue.behaviour.may_be_quorum and (3, 11) <= queue.behaviour.version < (4, 3)
        if moves_unseen and consumer in queue.line and has_standby:
            queue.suspect(consumer)
            process.proofs_fail_until = world.now + 0.5
            world.later(0.5, mend, queue, consumer)


def write_late(process):
    """Its next copies are stuck on their way. It may be gone long before they arrive."""
    world = process.world
    process.holding.write_delay = world.chance.choice([0.3, 3, 20])
    world.later(2, setattr, process.holding, "write_delay", 0.0)
    world.later(world.chance.uniform(0, 2), world.chance.choice([kill, force_close, cut]), process)


def alarm(process):
    world = process.world
    world.alarm_until = world.now + world.chance.choice([0.5, 8])


def refuse_copies(process):
    for queue in process.world.queues.values():
        queue.aside.refuses_until = process.world.now + 3


def shuffle_held_line(process):
    """As when workers join at one moment: the two roles then go to different ones."""
    for queue in process.world.queues.values():
        process.world.chance.shuffle(queue.aside.line)


def _silence(process, seconds, noticed_after):
    connections = [each for each in (process.connection, process.control) if each]
    if all(connection.held is None for connection in connections):
        for connection in connections:
            _hold(process.world, connection, seconds)
        _lose_touch(process, seconds, noticed_after)


def _hold(world, connection, seconds):
    def heal():
        waiting, connection.held = connection.held, None
        for send in waiting:
            send()

    if connection.held is None:
        connection.held = []
        world.later(seconds, heal)


def _lose_touch(process, seconds, noticed_after):
    if seconds > noticed_after:
        for connection in filter(None, (process.connection, process.control)):
            process.world.later(noticed_after, process.world.drop, connection)


POLITE = [terminate, hand_over, peek, new_worker]
HARSH = [kill, force_close, freeze, cut, split, fail_proofs, delay_proofs]
OF_HOLDING = [write_late, alarm, refuse_copies, shuffle_held_line]
