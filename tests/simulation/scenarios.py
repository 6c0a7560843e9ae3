"""The jobs that the sweep runs. A command joins it with a function here that is marked `swept`."""

from functools import partial

from sacctl.worker.logic.pause import PAUSE_POLL
from tests.simulation.lab import NO_LIMIT
from tests.simulation.sweep import Job

SCENARIOS = {}
"""By name, which begins with the command's."""
SETTLED = 11
"""After this long, the statistics show a scene."""


def swept(*kinds):
    def add(scenario):
        for kind in kinds:
            SCENARIOS[f"{scenario.__name__}-{kind}"] = partial(scenario, kind=kind)
        return scenario

    return add


def safe_queue(lab, name, kind, **more):
    limit = {"delivery_limit": NO_LIMIT} if kind == "quorum" else {}
    return lab.queue(name, kind, **limit, **more)


def once_each(names):
    return list(dict.fromkeys(names))


def is_served_in_order(lab, queue="q", but=()):
    """The workers go on, and finish all that was sent, in its order."""
    lab.failing.clear()
    wanted = [name for name in lab.sent if name not in but]
    lab.until(lambda: set(wanted) <= set(lab.handled[queue]))
    assert [name for name in once_each(lab.handled[queue]) if name not in but] == wanted


def two_workers(lab, kind, **options):
    safe_queue(lab, "q", kind)
    lab.worker("a", **options)
    lab.worker("b", standby=True, **options)


@swept("classic", "quorum")
def declare_a_group(lab, kind):
    def claim(_):
        for key in "abcdef":
            lab.send(key, exchange="amq.topic")
        assert lab.bodies("g.0") and lab.bodies("g.1")
        assert all(lab.node.queues[name].is_sac for name in ("g.0", "g.1"))

    return Job(
        f"declare g --type {kind} --partitions 2 --bind amq.topic:# --key routing-key", claim
    )


@swept("classic", "quorum")
def publish_three(lab, kind):
    queue = safe_queue(lab, "q", kind)

    def claim(_):
        assert once_each(each.headers["sacctl-seq"] for each in queue.messages) == [1, 2, 3]

    return Job("publish q --count 3 --yes", claim)


@swept("classic", "quorum")
def delete_an_empty_queue(lab, kind):
    safe_queue(lab, "q", kind)
    safe_queue(lab, "q.parked", kind)
    lab.send("q.parked")
    lab.wait(SETTLED)

    def claim(_):
        assert "q" not in lab.node.queues

    return Job("delete q", claim)


@swept("classic", "quorum")
def delete_a_queue_that_fills_at_the_question(lab, kind):
    """C1."""
    safe_queue(lab, "q", kind)
    lab.wait(SETTLED)
    return Job("delete q", at_question=lambda: lab.send("q", 50))


@swept("classic")
def delete_a_queue_with_a_cancelled_consumer(lab, kind):
    queue = safe_queue(lab, "q", kind)
    lab.wait(SETTLED)

    def take_one():
        lab.application("q", work=None)
        lab.send("q")
        queue.cancel(queue.active)

    return Job("delete q", at_question=take_one)


@swept("classic")
def delete_the_new_queue_of_a_migration(lab, kind):
    """C2."""
    safe_queue(lab, "old", kind, bind=("shop", "#"))
    lab.send("old")
    lab.run("migrate old new --watch-for 0 --timeout 1s --yes", code=1)
    return Job("delete new", afterwards=lambda: lab.send("key", exchange="shop"))


@swept("classic")
def delete_a_dead_letter_queue(lab, kind):
    """C3."""
    safe_queue(lab, "q", kind, dead_letter_exchange="dlx")
    lab.queue("dead", kind, sac=False, bind=("dlx", "#"))
    lab.wait(SETTLED)

    def reject_one():
        lab.send("q")
        lab.reject("q")

    return Job("delete dead", afterwards=reject_one)


@swept("quorum")
def fix_limits_under_a_policy_that_changes_at_the_question(lab, kind):
    lab.queue("q", kind)
    lab.policy("^q", delivery_limit=5)
    lab.wait(SETTLED)

    def afterwards():
        assert list(lab.node.policies) == ["theirs"]

    def change():
        lab.policy("^q", delivery_limit=5, max_length=9)

    return Job("fix", at_question=change, afterwards=afterwards)


@swept("quorum")
def fix_limits(lab, kind):
    ours = [lab.queue(name, kind) for name in ("a", "b")]
    other = lab.queue("ab", kind, sac=False)
    lab.policy("^a", "first", delivery_limit=5, dead_letter_exchange="dlx")
    lab.policy("^b", "second", delivery_limit=5)
    lab.wait(SETTLED)

    def claim(_):
        assert [each.setting("delivery-limit") for each in ours] == [NO_LIMIT] * 2

    def afterwards():
        assert other.policy["name"] == "first"
        assert ours[0].policy["definition"]["dead-letter-exchange"] == "dlx"

    return Job("fix", claim, afterwards=afterwards)


def b_takes_over_under_traffic(lab, command, settling):
    stop = lab.keep_sending(0.5, "q")
    lab.wait(settling)

    def claim(_):
        assert lab.active() == "b"

    def afterwards():
        stop()
        is_served_in_order(lab)

    return Job(command, claim, afterwards=afterwards)


@swept("classic", "quorum")
def handover_between_workers(lab, kind):
    two_workers(lab, kind)
    return b_takes_over_under_traffic(lab, "handover q --to b", SETTLED)


@swept("classic", "quorum")
def handover_by_force(lab, kind):
    safe_queue(lab, "q", kind)
    lab.application("q", "a")
    lab.application("q", "b")
    return b_takes_over_under_traffic(lab, "handover q --force --yes", 2 * SETTLED)


@swept("classic", "quorum")
def handover_of_a_host(lab, kind):
    for name in "q", "other":
        safe_queue(lab, name, kind)
    leaver = lab.application("q", "a")
    lab.application("q", "b")
    lab.application("other", "c")
    job = b_takes_over_under_traffic(
        lab, f"handover --from-host 127.0.0.1:{leaver.port} --force", 2 * SETTLED
    )

    def afterwards():
        job.afterwards()
        assert lab.active("other") == "c"

    return Job(job.command, job.claim, afterwards=afterwards)


def is_at_rest(lab):
    handled = len(lab.handled["q"])
    lab.wait(SETTLED)
    return len(lab.handled["q"]) == handled


@swept("classic", "quorum")
def pause_workers(lab, kind):
    two_workers(lab, kind)
    stop = lab.keep_sending(0.5, "q")
    lab.wait(SETTLED)

    def claim(_):
        assert is_at_rest(lab)

    def afterwards():
        stop()
        lab.run("resume q")
        is_served_in_order(lab)

    return Job("pause q", claim, afterwards=afterwards)


@swept("classic", "quorum")
def pause_applications(lab, kind):
    safe_queue(lab, "q", kind)
    lab.application("q", "a", prefetch=3)
    stop, times = lab.keep_sending(0.5, "q"), []
    lab.wait(2 * SETTLED)
    lab.node.every(1, lambda: times.append(len(lab.handled["q"])))

    def claim(_):
        assert max(map(times.count, times)) >= 4

    def afterwards():
        stop()
        lab.application("q", "back", prefetch=3)
        is_served_in_order(lab)

    return Job("pause q --for 5s --force --yes", claim, afterwards=afterwards)


@swept("classic")
def resume_paused_workers(lab, kind):
    two_workers(lab, kind)
    lab.run("pause q --yes")
    lab.send("q", 3)

    def claim(_):
        lab.wait(PAUSE_POLL + 1)
        assert lab.handled["q"] == lab.sent

    def afterwards():
        lab.run("resume q")
        is_served_in_order(lab)

    return Job("resume q", claim, afterwards=afterwards)


@swept("classic")
def rebalance_a_group(lab, kind):
    lab.run(f"declare g --type {kind} --partitions 2")
    lab.worker("a", "g")
    lab.worker("b", "g")
    lab.run("handover g --from b --yes")
    lab.send("key", 3, exchange="g")

    def claim(_):
        assert {lab.active("g.0"), lab.active("g.1")} == {"a", "b"}

    def afterwards():
        lab.send("key", 3, exchange="g")
        lab.until(lambda: not lab.bodies("g.0") + lab.bodies("g.1"))
        assert once_each(lab.handled["g.0"] + lab.handled["g.1"]) == lab.sent

    return Job("rebalance g --include b", claim, afterwards=afterwards)


@swept("classic", "quorum")
def peek_behind_workers(lab, kind):
    two_workers(lab, kind)
    lab.failing.add(lab.send("q", 3)[0])
    lab.wait(SETTLED)

    def claim(result):
        assert [each["identity"] for each in result.json["messages"]] == ["m1"]

    return Job("peek q --json", claim, afterwards=lambda: is_served_in_order(lab))


@swept("classic", "quorum")
def peek_at_dead_letters(lab, kind):
    lab.queue("dead", kind, sac=False)
    lab.policy("^dead$", delivery_limit=NO_LIMIT)
    lab.send("dead", 5)
    lab.wait(SETTLED)

    def claim(result):
        assert [each["identity"] for each in result.json["messages"]] == ["m1", "m2"]
        assert lab.bodies("dead") == lab.sent

    return Job("peek dead --count 2 --json", claim)


@swept("classic")
def peek_at_a_byte_limit_with_slow_statistics(lab, kind):
    """C6. The limit is reached just after a report, and the next one is a minute away."""
    lab.node.statistics_interval = 60
    queue = safe_queue(lab, "q", kind, max_length_bytes=1000)
    lab.worker("a")
    lab.failing.update(lab.send("q", size=10))
    lab.until(lambda: queue.reports.details and queue.reports.details["messages"])
    lab.wait(6)
    lab.send("q", 4, size=250)
    return Job("peek q")


@swept("classic", "quorum")
def park_a_failing_message(lab, kind):
    two_workers(lab, kind)
    lab.failing.add(lab.send("q", 3)[0])
    lab.wait(SETTLED)

    def claim(_):
        assert lab.bodies("q.parked") == ["m1"] and "m1" not in lab.bodies("q")

    def afterwards():
        assert set(lab.bodies("q.parked")) <= {"m1"}
        is_served_in_order(lab, but=["m1"])

    return Job("park q", claim, afterwards=afterwards)


@swept("classic", "quorum")
def park_a_held_message(lab, kind):
    safe_queue(lab, "q", kind)
    lab.worker("a", key=("account",), hold=True, retry_max=1)
    lab.failing.add(lab.send("q", 2, headers={"account": "x"})[0])
    lab.send("q", 30, prefix="other", headers={"account": "y"})
    lab.until(lambda: "other30" in lab.handled["q"])
    lab.wait(SETTLED)

    def claim(_):
        assert lab.bodies("q.parked") == ["m1"] and "m1" not in lab.bodies("q.held")

    def afterwards():
        assert set(lab.bodies("q.parked")) <= {"m1"}
        lab.failing.clear()
        lab.until(lambda: "m2" in lab.handled["q"])

    return Job("park q --held x --id m1 --yes", claim, afterwards=afterwards)


def with_a_purged_held_queue(lab, kind):
    """Returns the names of the messages that came after the lost ones."""
    safe_queue(lab, "q", kind)
    worker = lab.worker("a", key=("account",), hold=True)
    lab.failing.add(lab.send("q", 2, prefix="gone", headers={"account": "x"})[0])
    lab.until(lambda: not lab.bodies("q"))
    worker.kill()
    lab.wait(1)
    lab.node.queues["q.held"].returned.clear()
    lab.sent.clear()
    return lab.send("q", 2, headers={"account": "x"})


@swept("classic", "quorum")
def resume_beside_a_worker(lab, kind):
    later = with_a_purged_held_queue(lab, kind)
    lab.worker("b", key=("account",), hold=True)
    lab.wait(SETTLED)
    assert not lab.handled["q"]
    return Job("resume q --accept-loss", lambda _: lab.until(lambda: lab.handled["q"] == later))


@swept("classic")
def resume_with_no_worker(lab, kind):
    later = with_a_purged_held_queue(lab, kind)
    lab.wait(SETTLED)

    def claim(_):
        lab.worker("b")
        lab.until(lambda: lab.handled["q"] == later)

    return Job("resume q --accept-loss", claim)


@swept("classic", "quorum")
def replay_parked_messages(lab, kind):
    safe_queue(lab, "q", kind)
    safe_queue(lab, "q.parked", kind)
    lab.send("q.parked", 2)
    lab.wait(SETTLED)

    def claim(_):
        assert (lab.bodies("q"), lab.bodies("q.parked")) == (lab.sent, [])

    def afterwards():
        lab.run("replay q --yes")
        assert once_each(lab.bodies("q")) == lab.sent

    return Job("replay q", claim, afterwards=afterwards)


@swept("classic", "quorum")
def replay_from_a_shared_error_queue(lab, kind):
    """C7."""
    for name in "sales", "billing":
        safe_queue(lab, name, kind, dead_letter_exchange="dlx")
    lab.queue("error", kind, sac=False, bind=("dlx", "#"))
    lab.policy("^error$", delivery_limit=NO_LIMIT)
    for name in "sales", "billing":
        lab.send(name, prefix=name)
        lab.reject(name)
        lab.send("error", prefix=name, headers={"NServiceBus.FailedQ": name})
    lab.send("error", prefix="unknown")
    lab.wait(SETTLED)

    def claim(_):
        assert lab.bodies("sales") == ["sales1", "sales2"]
        assert lab.bodies("error") == ["billing1", "billing2", "unknown1"]

    homes = {"sales": ["sales", "error"], "billing": ["error"], "unknown": ["error"]}
    return Job("replay sales --from error", claim, homes)


@swept("classic", "quorum")
def replay_to_a_full_queue(lab, kind):
    """C5."""
    safe_queue(lab, "q", kind, max_length=10)
    safe_queue(lab, "q.parked", kind)
    lab.send("q", 10)
    lab.send("q.parked", 5)
    application = lab.application("q", prefetch=5, work=None)
    lab.wait(SETTLED)
    return Job("replay q", afterwards=application.close)


@swept("quorum")
def migrate_under_traffic(lab, kind):
    safe_queue(lab, "old", kind, bind=("shop", "#"))
    lab.application("old", work=0.25)
    stop = lab.keep_sending(0.3, "key", exchange="shop")
    lab.send("key", 10, exchange="shop")
    lab.wait(SETTLED)

    def claim(_):
        assert not lab.bodies("old") and "new" not in lab.node.exchanges
        assert lab.send("key", exchange="shop")[0] in lab.bodies("new")

    def afterwards():
        claim(lab.run("migrate old new --watch-for 0"))
        stop()
        assert lab.handled["old"] + lab.bodies("new") == lab.sent

    return Job("migrate old new --watch-for 1s --timeout 1m", claim, afterwards=afterwards)


@swept("classic")
def migrate_a_queue_that_nobody_drains(lab, kind):
    safe_queue(lab, "old", kind, bind=("shop", "#"))
    lab.application("old", work=None)
    lab.send("key", exchange="shop")
    lab.wait(SETTLED)
    return Job("migrate old new --watch-for 0 --timeout 20s --yes")


@swept("classic", "quorum")
def migrate_back(lab, kind):
    safe_queue(lab, "old", kind, bind=("shop", "#"))
    lab.send("key", 2, exchange="shop")
    lab.run("migrate old new --watch-for 0 --timeout 1s --yes", code=1)
    lab.send("key", 2, exchange="shop")
    lab.wait(SETTLED)

    def claim(_):
        assert not lab.bodies("new") and "new" not in lab.node.exchanges

    def afterwards():
        claim(lab.run("migrate old new --abort --yes"))
        lab.send("key", exchange="shop")
        assert once_each(lab.bodies("old")) == lab.sent

    return Job("migrate old new --abort", claim, afterwards=afterwards)


def under_traffic_that_nobody_consumes(lab, kind):
    """Returns a function that aborts, and finds all messages in the old queue."""
    safe_queue(lab, "old", kind, bind=("shop", "#"))
    stop = lab.keep_sending(0.5, "key", exchange="shop")
    lab.wait(SETTLED)

    def abort():
        lab.run("migrate old new --abort --force --yes")
        lab.wait(1)
        stop()
        assert set(lab.bodies("old")) == set(lab.sent) and not lab.bodies("new")
        assert {each.destination for each in lab.node.bindings if each.source == "shop"} == {"old"}
        assert not [name for name in lab.node.exchanges if name.startswith("sacctl.migrat")]

    return abort


@swept("classic")
def migrate_and_abort_from_any_step(lab, kind):
    abort = under_traffic_that_nobody_consumes(lab, kind)
    return Job("migrate old new --type quorum --watch-for 0 --timeout 1s --yes", afterwards=abort)


@swept("classic")
def migrate_back_under_traffic(lab, kind):
    abort = under_traffic_that_nobody_consumes(lab, kind)
    lab.run("migrate old new --type quorum --watch-for 0 --timeout 1s --yes", code=1)

    def claim(_):
        assert "new" not in lab.node.exchanges

    return Job("migrate old new --abort --force --yes", claim, afterwards=abort)
