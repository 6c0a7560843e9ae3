"""What sacctl relies on a broker to do. Each test runs on a real RabbitMQ and on the simulation.

A decision that is tested only in the simulation needs its broker fact here.
"""

import asyncio
import inspect
from contextlib import closing
from functools import wraps

import pytest
from pika import spec

from sacctl.base.errors import Conflict, Forbidden, Missing, Refused, Unknown
from sacctl.broker import properties
from sacctl.broker.control_exchange import open_temporary_queue
from sacctl.broker.gateway import Gateway, reaching, settings_by_redeclaring, type_by_subscribing
from sacctl.broker.locks import acquire
from sacctl.broker.outbox import Outbox
from sacctl.broker.taking import Arrivals
from sacctl.host.clock import polling
from sacctl.rabbit.queues import NEVER_REACHED, Policy, target_of
from sacctl.rabbit.routing import NOT_FEDERATED, End
from sacctl.rabbit.statistics import Counts
from tests.integration.harness.backends import Real, Simulated
from tests.simulation.lab import Lab
from tests.simulation.rabbit.line import V3, V40, V43

pytestmark = pytest.mark.quick
SIMULATED = {"simulated-3.10": V3, "simulated-4.0": V40, "simulated-4.3": V43}
ANY = pytest.mark.any_version


@pytest.fixture(params=["real", *(pytest.param(name, marks=ANY) for name in SIMULATED)])
def backend(request):
    if request.param == "real":
        yield Real(request.getfixturevalue("lab"))
    else:
        with closing(Lab(SIMULATED[request.param])) as lab:
            yield Simulated(lab)


def contract(test):
    """Runs the test on the backend's own loop, and gives it a `Client` as `client`."""

    @wraps(test)
    def run(backend, **fixtures):
        async def connected():
            async with reaching(backend.broker(), "contract") as gateway:
                await test(Client(backend, gateway), **fixtures)

        backend.run(connected())

    _, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature(
        [inspect.signature(run, follow_wrapped=False).parameters["backend"], *others]
    )
    return run


async def until(condition, patience=60):
    async for _ in polling(patience, 0.05):
        if found := await condition():
            return found
    raise AssertionError(f"not true within {patience} s")


class Client:
    def __init__(self, backend, gateway):
        self.backend, self.gateway, self.version = backend, gateway, backend.version

    async def queue(self, name, kind="classic", sac=True, **arguments):
        named = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        named |= {"x-queue-type": kind} | ({"x-single-active-consumer": True} if sac else {})
        async with self.gateway.channel() as channel:
            await channel.declare_queue(name, named, durable=True)

    async def send(self, key, bodies, exchange="", **about):
        """One message for each word, each confirmed before the next."""
        outbox = Outbox(target_of(key, None), "", 30)
        await outbox.open(self.gateway.link)
        for body in bodies.split():
            wire = properties.encode(**about)
            await outbox.wait_for(outbox.send_copy(exchange, key, wire, body.encode()))
        await outbox.close()

    async def subscribe(self, queue, prefetch, tag="tag", **arguments):
        channel = await self.gateway.link.channel()
        taken = Taken(channel)
        await channel.consume(queue, taken.add, prefetch, consumer_tag=tag, arguments=arguments)
        await channel.counts(queue)
        return taken

    async def has(self, queue, ready, consumers=0):
        async def is_so():
            return await self.gateway.counts(queue) == Counts(ready, consumers)

        await until(is_so)

    async def contents(self, queue, ready):
        await self.has(queue, ready)
        taken = await self.subscribe(queue, 0)
        return await taken.bodies(ready)


class Taken(Arrivals):
    def __init__(self, channel):
        super().__init__(channel.link)
        self.channel = channel

    async def bodies(self, count):
        assert await self.reaches(count, 60)
        return " ".join(each.body.decode() for each in self.deliveries)

    async def reject(self):
        await self.bodies(1)
        self.channel._send_methods(spec.Basic.Nack(self.deliveries[-1].tag, requeue=False))


@contract
async def test_only_a_classic_queue_counts_its_standbys(client, kind):
    with pytest.raises(Missing):
        await client.gateway.counts("q")
    await client.queue("q", kind)
    await client.send("q", "1 2 3")
    for tag in "ab":
        await client.subscribe("q", 1, tag)
    await client.has("q", 2, 2 if kind == "classic" else 1)


@contract
async def test_a_slow_leader_leaves_the_counts_unknown(client):
    """C1."""
    await client.queue("q", "quorum")
    await client.send("q", "1 2")
    await client.has("q", 2)
    await client.backend.suspend_leader("q")
    waiting = asyncio.ensure_future(client.gateway.sure_counts("q", patience=240))
    for _ in range(3):
        assert isinstance(await client.gateway.counts("q"), Unknown)
    assert not waiting.done()
    await client.backend.resume_leader("q")
    assert await waiting == Counts(2, 0)


@contract
async def test_a_standby_gets_what_the_active_one_held_first(client, kind):
    await client.queue("q", kind)
    active, standby = [await client.subscribe("q", 2, tag) for tag in "ab"]
    await client.send("q", "1 2 3")
    assert (await active.bodies(2), standby.deliveries) == ("1 2", [])
    await active.channel.close()
    assert await standby.bodies(2) == "1 2"
    first = standby.deliveries[0]
    assert first.redelivered
    assert first.headers.get("x-delivery-count") == (1 if kind == "quorum" else None)


@contract
async def test_after_a_cancel_a_quorum_queues_standby_overtakes(client):
    await client.queue("q", "quorum")
    active, standby = [await client.subscribe("q", 1, tag) for tag in "ab"]
    await client.send("q", "1 2")
    await active.bodies(1)
    active.channel.cancel("a")
    assert await standby.bodies(1) == "2"


@contract
async def test_only_a_quorum_queue_puts_a_return_behind_earlier_returns(client, kind):
    await client.queue("q", kind)
    await client.send("q", "1 2 3 4")
    for prefetch in 3, 1:
        taken = await client.subscribe("q", prefetch)
        await taken.bodies(prefetch)
        await taken.channel.close()
        await client.has("q", 4)
    assert await client.contents("q", 4) == ("2 3 1 4" if kind == "quorum" else "1 2 3 4")


@contract
async def test_a_higher_priority_takes_a_4_x_quorum_queue_once_all_is_acked(client):
    await client.queue("q", "quorum")
    low = await client.subscribe("q", 1, "low")
    await client.send("q", "1 2")
    await low.bodies(1)
    high = await client.subscribe("q", 1, "high", **{"x-priority": 1})
    low.channel.ack(1)
    if client.version >= (4,):
        assert await high.bodies(1) == "2"
    else:
        assert await low.bodies(2) == "1 2"


@contract
async def test_by_default_only_4_x_drops_a_message_at_its_21st_return(client):
    await client.queue("q", "quorum")
    await client.send("q", "1 2")
    for _ in range(21):
        await client.has("q", 2)
        taken = await client.subscribe("q", 1)
        assert await taken.bodies(1) == "1"
        await taken.channel.close()
    assert await (await client.subscribe("q", 1)).bodies(1) == (
        "2" if client.version >= (4,) else "1"
    )


@contract
async def test_a_nack_counts_against_a_policys_limit_only_before_4_3(client):
    policy = Policy("p", 0, {"delivery-limit": 1}, "^q$")
    await (await client.gateway.api()).set_policy(client.gateway.vhost, policy)
    await client.queue("q", "quorum")
    await client.send("q", "1 2")
    taken = await client.subscribe("q", 1)
    for tag in 1, 2:
        await taken.bodies(tag)
        taken.channel.give_back(tag)
    assert await taken.bodies(3) == ("1 1 1" if client.version >= (4, 3) else "1 1 2")


@pytest.mark.parametrize("limit", [{"max_length": 2}, {"max_length_bytes": 250}], ids=str)
@contract
async def test_a_length_limit_leaves_out_unacked_messages_until_they_return(client, kind, limit):
    """C5 and C6."""
    first, second, third = (letter * 100 for letter in "abc")
    await client.queue("q", kind, **limit)
    holder = await client.subscribe("q", 1)
    await client.send("q", first)
    await holder.bodies(1)
    await client.send("q", f"{second} {third}")
    await client.has("q", 2, 1)
    await holder.channel.close()
    assert await client.contents("q", 2) == f"{second} {third}"


@contract
async def test_a_full_queue_that_rejects_says_so(client, kind):
    await client.queue("q", kind, max_length=1, overflow="reject-publish")

    async def is_refused():
        try:
            await client.send("q", "more")
        except Refused:
            return True
        return False

    await client.send("q", "first")
    await until(is_refused)
    assert await (await client.subscribe("q", 1)).bodies(1) == "first"


@contract
async def test_a_dead_letter_has_its_last_death_first(client, kind):
    """C8."""
    for name, onward, more in ("delay", "pay", {"message_ttl": 1}), ("pay", "dead", {}):
        await client.queue(
            name, kind, dead_letter_exchange="", dead_letter_routing_key=onward, **more
        )
    await client.queue("dead", sac=False)
    await client.send("delay", "1", expiration="60000")
    await (await client.subscribe("pay", 1)).reject()
    dead = await client.subscribe("dead", 1)
    await dead.bodies(1)
    (message,) = dead.deliveries
    deaths = [(d["queue"], d["reason"], d["routing-keys"]) for d in message.headers["x-death"]]
    assert deaths == [("pay", "rejected", ["pay"]), ("delay", "expired", ["delay"])]
    assert message.headers["x-first-death-queue"] == "delay"
    assert (message.routing_key, message.properties.get("expiration")) == ("dead", None)


@contract
async def test_a_classic_queue_counts_as_empty_while_all_is_unacked(client):
    await client.queue("q")
    await client.send("q", "1")
    with pytest.raises(Conflict):
        async with client.gateway.channel() as channel:
            await channel.delete_queue("q", if_empty=True)
    holder = await client.subscribe("q", 1)
    await holder.bodies(1)
    holder.channel.cancel("tag")
    await client.has("q", 0)
    async with client.gateway.channel() as channel:
        await channel.delete_queue("q", if_empty=True, if_unused=True)
    assert not await client.gateway.exists("q")


@contract
async def test_refusals_show_a_queues_type_and_arguments(client, kind):
    await client.queue("q", kind, max_length=7)
    found = await settings_by_redeclaring(client.gateway.link, "q")
    assert (found.type, found.is_sac, found.arguments["x-max-length"]) == (kind, True, 7)
    assert await type_by_subscribing(client.gateway.link, "q") == kind
    with pytest.raises(Conflict):
        await client.queue("new", "classic", delivery_limit=NEVER_REACHED)


@contract
async def test_a_lock_and_a_temporary_queue_go_with_their_connection(client):
    async with reaching(client.backend.broker(), "other") as other:
        assert await acquire(other, "lock")
        assert not await acquire(client.gateway, "lock", patience=0)
        channel = await open_temporary_queue(other.link, "temporary", print)
        await channel.declare_exchange("x", "fanout", auto_delete=True)
        await channel.bind("temporary", "x", "")
    assert await acquire(client.gateway, "lock", patience=60)

    async def are_gone():
        return not (
            await client.gateway.exists("temporary") or await client.gateway.has_exchange("x")
        )

    await until(are_gone)


@contract
async def test_one_unbind_turns_a_fanout_to_its_alternate(client):
    for name in "old", "new", "copied":
        await client.queue(name)
    async with client.gateway.channel() as channel:
        await channel.declare_exchange("ahead", "fanout")
        await channel.declare_exchange("switch", "fanout", {"alternate-exchange": "ahead"})
        await channel.bind_exchange("switch", "amq.topic", "order.#")
        for queue, exchange in ("old", "switch"), ("new", "ahead"):
            await channel.bind(queue, exchange, "", NOT_FEDERATED)
        await client.send("order.a.b", "1", "amq.topic", headers={"CC": ["copied"]})
        await channel.unbind("old", "switch", "")
        await client.send("order", "2", "amq.topic")
        await channel.unbind("old", "switch", "", NOT_FEDERATED)
    await client.send("order", "3", "amq.topic")
    assert (await client.contents("old", 2), await client.contents("new", 1)) == ("1 2", "3")
    await client.has("copied", 0)
    with pytest.raises(Missing):
        await client.send("user", "4", "amq.topic")


@contract
async def test_the_api_lists_and_removes_bindings_at_once(client):
    api, vhost = await client.gateway.api(), client.gateway.vhost
    assert (await api.bindings(vhost, "x"), await api.queue(vhost, "q")) == ([], None)
    await client.queue("q")
    async with client.gateway.channel() as channel:
        await channel.declare_exchange("x", "direct", durable=True, auto_delete=True)
        await channel.bind("q", "x", "key", {"count": 1} | NOT_FEDERATED)
        await channel.bind_exchange("x", "x", "self", {"to": "new", "flag": True})
    topology = await api.topology(vhost)
    assert topology.reach("x", "key").certain == {"q"}
    assert topology.routes_to(End("x", True))[0].arguments == {"to": "new", "flag": True}
    for route, end in await api.bindings(vhost, "x"):
        await api.unbind(vhost, end, route)
    assert not await api.has_exchange(vhost, "x")


@contract
async def test_an_export_keeps_the_bindings_of_what_it_leaves_out(client):
    """C15."""
    await client.queue("q")
    async with client.gateway.channel() as channel:
        await channel.declare_queue("exclusive", {}, exclusive=True)
        await open_temporary_queue(client.gateway.link, "temporary", print)
        for name in "internal", "to-internal", "to-exclusive", "plain":
            await channel.declare_exchange(
                name, "fanout", durable=True, internal=name == "internal"
            )
        await channel.bind_exchange("internal", "to-internal", "")
        for queue, source in (
            ("q", "internal"),
            ("exclusive", "to-exclusive"),
            ("temporary", "plain"),
        ):
            await channel.bind(queue, source, "")
    assert await client.backend.dangling_sources() == {"internal", "to-internal", "to-exclusive"}


@contract
async def test_each_request_needs_its_own_permission(client):
    await client.queue("q")
    async with reaching(client.backend.broker(configure="^own$"), "user") as gateway:
        user = Client(client.backend, gateway)
        await user.queue("own")
        for request in user.queue("other"), user.subscribe("own", 1), user.send("own", "1"):
            with pytest.raises(Forbidden):
                await request
        if client.version >= (4, 3):
            with pytest.raises(Forbidden):
                await gateway.counts("q")
        elif client.version <= (4, 1):
            assert await gateway.counts("q") == Counts(0, 0)
        assert await (await gateway.api()).queue(gateway.vhost, "q")


@contract
async def test_a_vhost_that_is_hidden_is_not_an_empty_one(client):
    """C2."""
    await client.queue("q")
    gateway = Gateway(client.backend.broker(read=None))
    api, vhost = gateway.management(30), gateway.vhost
    for request in (
        api.queue(vhost, "q"),
        api.bindings(vhost, "x"),
        api.exchange(vhost, "amq.topic"),
    ):
        with pytest.raises(Forbidden):
            await request


@contract
async def test_the_next_report_has_all_that_came_before_it(client, kind):
    """C6."""
    gateway = client.gateway
    api = await gateway.api()
    await client.queue("q", kind)

    async def is_reported():
        return (await api.queue(gateway.vhost, "q")).revision

    await until(is_reported)
    for tag in "ab":
        await client.subscribe("q", 2, tag)
    await client.send("q", " ".join(["x" * 100] * 3))
    await client.has("q", 1, 2 if kind == "classic" else 1)
    if kind == "classic":
        (live,) = await api.own_counts_of_all(gateway.vhost)
        alone = await api.own_counts(gateway.vhost, "q")
        assert (live.unacked, alone.unacked) == (2, 2 if client.version >= (4,) else None)
    report = await gateway.next_report("q", with_size=True)
    assert (report.ready, report.unacked, report.size // 100, report.active_tag) == (1, 2, 3, "a")
    assert {row.tag: row.flagged for row in report.rows} == {"a": True, "b": False}
    assert (await api.queue(gateway.vhost, "q", with_trends=True)).revision is None


@contract
async def test_closing_a_connection_promotes_the_standby(client, kind):
    api, vhost = await client.gateway.api(), client.gateway.vhost
    await client.queue("q", kind)
    await client.send("q", "1")
    async with reaching(client.backend.broker(), "victim") as gateway:
        await Client(client.backend, gateway).subscribe("q", 1, "a")
        standby = await client.subscribe("q", 1, "b")

        async def connection():
            rows = (await api.queue(vhost, "q")).rows
            return next((row.connection for row in rows if row.tag == "a"), None)

        assert await api.close_connection(await until(connection))
        await asyncio.wait([asyncio.ensure_future(gateway.link.ended.wait())], timeout=60)
        assert "closed the connection" in gateway.link.failure.cause
    assert await standby.bodies(1) == "1"


@contract
async def test_publishes_to_several_queues_are_counted_at_one_moment(client):
    """C14."""
    api, names = await client.gateway.api(), ("one", "two")
    for name in names:
        await client.queue(name)
        async with client.gateway.channel() as channel:
            await channel.bind(name, "amq.fanout", "")
    channel, differences = await client.gateway.link.channel(), []
    async for _ in polling(60, 0.1):
        channel.send(channel.frames("amq.fanout", "", properties.encode(), b"", False))
        traffic = await api.traffic(client.gateway.vhost)
        if all(counts := [traffic[name].published for name in names]):
            differences.append(counts[0] - counts[1])
        if len(differences) == 60:
            break
    # The API can answer in the middle of an update.
    assert len(differences) == 60 and differences.count(0) >= 58
