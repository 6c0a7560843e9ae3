"""sacctl and each peer in turn on one broker: sacctl sandbox -- python bench.py [WORD]...

Words choose the rows whose titles hold them. Every ratio is above 1 where sacctl does better.
"""

import json
import os
import statistics
import sys
import time
from functools import partial
from itertools import cycle
from pathlib import Path

from distance import round_trips
from holding import holding, others_rate, posted_rate
from idle import CONSUMERS_OF_A_QUEUE, QUEUES, idle_cost
from on_call import on_call
from rig import (
    PEER,
    api,
    background,
    new_file,
    output_rate,
    peak_megabytes,
    queue,
    run,
    timed,
    until,
)
from services import (
    SLOW_START,
    batched_cat_rate,
    committing_rate,
    hot_key_rate,
    posting_memory,
    posting_rate,
)
from watching import watching

REPEATS = int(os.environ.get("REPEATS", 5))
KILL_PHASES = cycle([0.5, 0.5, 1.5, 1.5, 2.5, 2.5, 3.5, 3.5, 4.5, 4.5])
STREAM = "--stream", "--", sys.executable, "-ISP", Path(__file__).with_name("ok_handler.py"), 0
SLOW_STREAM = *STREAM[:-1], 0.02


def publish_rate(kind, *peer):
    count = 10_000 if "publish_aio_pika" in peer else 60_000
    with queue(kind) as name:
        ours = "sacctl", "publish", name, "--count", count, "--json"
        return count / json.loads(run(*((*peer, name, count) if peer else ours)))["seconds"]


def our_rate(kind, count, prefetch, *handler):
    with queue(kind, count) as name:
        log = ["--log", "/dev/stdout"] if "--stream" in handler else []
        options = "--count", count, "--prefetch", prefetch, *log
        return output_rate(count, "sacctl", "consume", name, *options, *handler)


def pika_rate(kind, count, prefetch):
    with queue(kind, count) as name:
        return output_rate(count, *PEER, "consume_pika", name, count, prefetch)


def keyed_rate(kind, count, parallel, *handler):
    with queue(kind, count, keys=1000) as name:
        log = ["--log", "/dev/stdout"] if "--stream" in handler else []
        by_key = ["--parallel", parallel, "--key", "key"] if parallel else []
        options = "--count", count, *by_key, *log
        return output_rate(count, "sacctl", "consume", name, *options, *handler)


def by_32_keys(kind):
    return keyed_rate(kind, 12_000, 32, *SLOW_STREAM)


def threads_rate(kind):
    with queue(kind, 12_000, keys=1000, is_plain=True) as name:
        return output_rate(12_000, *PEER, "consume_threads", name, 12_000, 32)


def amqp_consume_rate(kind, prefetch):
    with queue(kind, 1500) as name:
        options = (
            "-u",
            os.environ["SACCTL_URL"].split(",")[0],
            "-q",
            name,
            "-c",
            1500,
            "-p",
            prefetch,
        )
        return output_rate(1500, "amqp-consume", *options, "cat")


def consumer(name, ours):
    return ("sacctl", "consume", name) if ours else (*PEER, "consume_pika", name, 10**9, 1)


def gap_ms(kind, ours):
    """From the kill to the standby's first record."""
    with (
        queue(kind, 20_000) as name,
        background(*consumer(name, ours)) as (active, _),
        background(*consumer(name, ours)) as (_, log),
    ):
        killed = time.time()
        active.kill()
        first = until(lambda: b"\n" in (text := log.read_bytes()) and text.partition(b"\n")[0])
        return 1000 * (json.loads(first)["started"] - killed)


def with_flowing_queue(kind, measure):
    with (
        queue(kind) as name,
        background("sacctl", "consume", name, "--name", "first") as (active, log),
        background("sacctl", "consume", name, "--name", "second"),
        background("sacctl", "publish", name, "--count", 10**6, "--rate", 50, subscribed=False),
    ):
        until(lambda: log.stat().st_size)
        return 1000 * measure(name, active)


def our_status(name, _):
    return timed("sacctl", "status", name)


def list_consumers(name, _):
    return timed("rabbitmqctl", "list_consumers")


def named_by_api(name):
    body = api("GET", f"queues/%2F/{name}")
    tag = body.get("single_active_consumer_tag") or body.get("single_active_consumer_ctag")
    rows = body.get("consumer_details", [])
    return next((tag for row in rows if row["active"] and row["consumer_tag"] == tag), "")


def after_kill(ask, name, active):
    until(lambda: "first" in named_by_api(name))
    # Statistics come every 5 s. Spread the kills over that cycle, as real ones are.
    time.sleep(next(KILL_PHASES))
    killed = time.monotonic()
    active.kill()
    until(lambda: "second" in ask(name))
    return time.monotonic() - killed


def named_by_us(name):
    return run("sacctl", "status", name, "--active").decode()


def slow_handler_rate(kind, partitions):
    count = 150 * (partitions or 1)
    with queue(kind, 4 * count, partitions) as name:
        options = "--count", count, "--log", "/dev/stdout"
        return output_rate(count, "sacctl", "consume", name, *options, *SLOW_STREAM)


def first_message(kind, ours):
    with queue(kind, 2) as name:
        peer = *PEER, "consume_pika", name, 1, 1
        return round_trips(*(("sacctl", "consume", name, "--count", 1) if ours else peer))


def parking_rate(kind):
    with queue(kind, 1000) as name:
        options = "--count", 1000, "--log", "/dev/stdout"
        rate = output_rate(1000, "sacctl", "consume", name, *options, *STREAM, "park")
        api("DELETE", f"queues/%2F/{name}.parked")
        return rate


def pika_parking_rate(kind):
    with queue(kind, 1000) as name:
        run("sacctl", "declare", f"{name}.parked", "--type", kind)
        rate = output_rate(1000, *PEER, "park_pika", name, 1000)
        api("DELETE", f"queues/%2F/{name}.parked")
        return rate


def dead_letter(name, to, count):
    """Let messages expire in the queue, so that each has a real `x-death`."""
    policy, path = f"policies/%2F/{name}", f"queues/%2F/{name}"
    rules = {"message-ttl": 0, "dead-letter-exchange": "", "dead-letter-routing-key": to}
    api("PUT", policy, pattern=f"^{name}$", definition=rules)
    until(lambda: api("GET", path).get("policy"))
    run("sacctl", "publish", name, "--count", count)
    until(lambda: api("GET", f"queues/%2F/{to}").get("messages") == count)
    api("DELETE", policy)
    until(lambda: not api("GET", path).get("policy"))


def replay_rate(kind, count, suffix):
    """With the command's start, as it writes nothing before its end."""
    with queue(kind) as name:
        source = name + suffix
        run("sacctl", "declare", source, "--type", kind)
        if suffix == ".parked":
            run("sacctl", "publish", source, "--count", count)
            options = []
        else:
            dead_letter(name, source, count)
            options = ["--from", source]
        seconds = timed("sacctl", "replay", name, *options, "--yes")
        api("DELETE", f"queues/%2F/{source}")
        return count / seconds


def timing(measure):
    return partial(with_flowing_queue, measure=measure)


def fairness_row(title, trouble, troubled, count):
    ours, healthy = (
        partial(posted_rate, trouble=trouble, troubled=troubled, count=count, is_troubled=each)
        for each in (True, False)
    )
    title = f"`--hold --post --parallel 8`: the other keys, {title}"
    return title, "the same, with all keys healthy", "/s", 0.7, ours, healthy


ROWS = [
    ("`publish`", "aio-pika, 500 confirms at a time", "/s", 3, publish_rate,
     lambda kind: publish_rate(kind, *PEER, "publish_aio_pika")),
    ("`publish`", "pika, window of 1,000", "/s", 0.85, publish_rate,
     lambda kind: publish_rate(kind, *PEER, "publish_pika")),
    ("`consume --prefetch 300`", "a pika loop", "/s", 1.5,
     lambda kind: our_rate(kind, 60_000, 300), lambda kind: pika_rate(kind, 30_000, 300)),
    ("`consume`", "a pika loop", "/s", 0.9,
     lambda kind: our_rate(kind, 5000, 1), lambda kind: pika_rate(kind, 5000, 1)),
    ("`consume -- cat`", "`amqp-consume -p 1 cat`", "/s", 0.9,
     lambda kind: our_rate(kind, 1500, 1, "--", "cat"), lambda kind: amqp_consume_rate(kind, 1)),
    ("`consume --stream`", "`amqp-consume -p 1 cat`", "/s", 3,
     lambda kind: our_rate(kind, 5000, 1, *STREAM), lambda kind: amqp_consume_rate(kind, 1)),
    ("`consume --stream --prefetch 100`", "`amqp-consume -p 100 cat`", "/s", 8,
     lambda kind: our_rate(kind, 20_000, 100, *STREAM), lambda kind: amqp_consume_rate(kind, 100)),
    ("gap after `kill -9`", "a pika standby", " ms", 0.67,
     partial(gap_ms, ours=True), partial(gap_ms, ours=False)),
    ("`status` of a steady queue", "`rabbitmqctl list_consumers`", " ms", 2,
     timing(our_status), timing(list_consumers)),
    ("first right `status` after a kill", "polling the API", " ms", 5,
     timing(partial(after_kill, named_by_us)), timing(partial(after_kill, named_by_api))),
    ("8 partitions, 20 ms handler", "one queue", "/s", 6.5,
     partial(slow_handler_rate, partitions=8), partial(slow_handler_rate, partitions=None)),
    ("`--parallel 32 --stream`, 20 ms handler, 1,000 keys", "the same, one at a time", "/s", 25,
     by_32_keys, lambda kind: keyed_rate(kind, 150, None, *SLOW_STREAM)),
    ("`--parallel 32 --stream`, the same", "32 unordered pika threads on a plain queue", "/s", 0.85,
     by_32_keys, threads_rate),
    ("`--parallel 4 -- cat`", "`amqp-consume -p 1 cat`", "/s", 1.2,
     lambda kind: keyed_rate(kind, 3000, 4, "--", "cat"), lambda kind: amqp_consume_rate(kind, 1)),
    ("from the start to the first message", "a pika consumer", " round trips", 0.3,
     partial(first_message, ours=True), partial(first_message, ours=False)),
    ("`consume --stream`, parking 1,000", "the same, answering `ok`", "/s", 0.5,
     parking_rate, lambda kind: our_rate(kind, 1000, 1, *STREAM)),
    ("`consume --stream`, parking 1,000", "a pika loop that only copies and acks", "/s", "none",
     parking_rate, pika_parking_rate),
    ("`replay --from`", "`replay` of parked messages, one at a time", "/s", 5,
     lambda kind: replay_rate(kind, 30_000, ".dead"),
     lambda kind: replay_rate(kind, 3000, ".parked")),
    ("`--batch 200 --stream`, a commit for each batch", "a pika loop that batches alike", "/s", 1,
     partial(committing_rate, ours=True), partial(committing_rate, ours=False)),
    ("`--batch 200 --parallel 8`, 5 ms a call, a hot key", "the same, without `--batch`", "/s", 15,
     lambda kind: hot_key_rate(kind, 60_000, "--batch", 200),
     lambda kind: hot_key_rate(kind, 2500)),
    ("`--batch 100 -- cat`", "`amqp-consume -p 100 cat`", "/s", 15,
     batched_cat_rate, lambda kind: amqp_consume_rate(kind, 100)),
    ("`--post --parallel 32`, an answer at once", "aio-pika and aiohttp, unordered", "/s", 1,
     lambda kind: posting_rate(kind, 12_000, 0, 32),
     lambda kind: posting_rate(kind, 12_000, 0, 32, ours=False)),
    ("`--post --parallel 32`, a 20 ms service", "the same, one at a time", "/s", 25,
     lambda kind: posting_rate(kind, 5000, 0.02, 32),
     lambda kind: posting_rate(kind, 100, 0.02, None)),
    ("`--hold`: the other keys, while a hot one fails", "the same, with none failing", "/s", 0.7,
     lambda kind: others_rate(kind, True, 40_000), lambda kind: others_rate(kind, False, 40_000)),
    ("`--hold --parallel 4`, the same", "the same, with none failing", "/s", 0.7,
     lambda kind: others_rate(kind, True, 40_000, "--parallel", 4),
     lambda kind: others_rate(kind, False, 40_000, "--parallel", 4)),
    fairness_row("beside a throttled one", "throttled", 1, 4000),
    fairness_row("with 100 of 500 down", "down", 100, 8000),
    fairness_row("beside a slow one, 2 s a request, with 4,000 events waiting", "slow", 1, 4000),
]  # fmt: skip
IDLE = f"the broker's CPU, with {QUEUES * CONSUMERS_OF_A_QUEUE} idle workers on {QUEUES} queues"


def cell(kind, unit, ours, theirs):
    return compared([(ours(kind), theirs(kind)) for _ in range(REPEATS)], unit)


def compared(pairs, unit):
    ratios = [our / their if unit == "/s" else their / our for our, their in pairs]
    our, their = (statistics.median(figures) for figures in zip(*pairs, strict=True))
    digits = 1 if min(our, their) < 100 else 0
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    medians = f"{our:,.{digits}f} to {their:,.{digits}f}{unit}"
    return f"**{statistics.median(ratios):.2f}** ({spread}): {medians}"


def idle():
    """Each side starts once, as that takes longer than measuring it five times."""
    cells = []
    for kind in "classic", "quorum":
        costs = [idle_cost(kind, partial(consumer, ours=ours), REPEATS) for ours in (True, False)]
        pairs = zip(*(cost.percent_of_a_core for cost in costs), strict=True)
        cells.append(compared(list(pairs), "% of a core"))
    print(f"| {IDLE} | pika consumers | none | {' | '.join(cells)} |")
    print("\n| An idle quorum queue's Raft log, in a day | Entries | Size |\n|---|---|---|")
    for who, cost in zip(("two workers", "two pika consumers"), costs, strict=True):
        size = "unknown" if cost.megabytes_a_day is None else f"{cost.megabytes_a_day:,.1f} MB"
        print(f"| with {who} | {cost.entries_a_day:,.0f} | {size} |", flush=True)


def scale():
    large, small = new_file(), new_file()
    with queue("classic") as name:
        sending = peak_megabytes("sacctl", "publish", name, "--count", 10**6)
        options = "--count", 10**6, "--prefetch", 300, "--log", large
        receiving = peak_megabytes("sacctl", "consume", name, *options)
    with queue("classic", 10**5) as name:
        run("sacctl", "consume", name, "--count", 10**5, "--prefetch", 300, "--log", small)
    seconds = [
        statistics.median(timed("sacctl", "verify", log) for _ in range(3))
        for log in (small, large)
    ]
    print("\n| A million messages | Target | Measured |\n|---|---|---|")
    print(f"| `publish`, peak memory | 80 MB | {sending:.0f} MB |")
    print(f"| `consume`, peak memory | 80 MB | {receiving:.0f} MB |")
    print(
        f"| `verify`, peak memory | 300 MB | {peak_megabytes('sacctl', 'verify', large):.0f} MB |"
    )
    growth = f"{seconds[1] / seconds[0]:.1f} ({seconds[1]:.1f} s to {seconds[0]:.1f} s)"
    print(f"| `verify`, time over that for a tenth | 12 | {growth} |")


def handover_gap(about, *handler, warming=0):
    """From one handler's end to the next one's start, with a backlog waiting."""
    gaps = []
    for kind in "classic", "quorum":
        with queue(kind, 50_000) as name:
            logs = new_file(), new_file()
            workers = [("sacctl", "consume", name, "--log", log, *handler) for log in logs]
            with background(*workers[0]), background(*workers[1]):
                for _ in range(2 * REPEATS):
                    time.sleep(warming)
                    run("sacctl", "handover", name, "--yes")
            failovers = json.loads(run("sacctl", "verify", *logs, "--json", check=False))[
                "failovers"
            ]
            gaps.append(f"{1000 * statistics.median(each['gap'] for each in failovers):.0f} ms")
    print(f"\n{about} leaves a gap of {gaps[0]} (classic) and {gaps[1]} (quorum).")


def long_list():
    """Half of the queues have a consumer, and the user is tagged only `monitoring`."""
    api("PUT", "users/watcher", password="watcher", tags="monitoring")
    login = os.environ | {"SACCTL_USERNAME": "watcher", "SACCTL_PASSWORD": "watcher"}

    def seconds(read):
        api("PUT", "permissions/%2F/watcher", configure="^$", write="^$", read=read)
        run("sacctl", "status", env=login, check=False)
        return statistics.median(timed("sacctl", "status", env=login) for _ in range(REPEATS))

    with background(*PEER, "hold_queues", "listed", 2000):
        permitted, unpermitted = seconds("^listed"), seconds("^$")
    print(f"\n`status` of 2,000 queues takes {permitted:.1f} s, against a target of 3 s.", end=" ")
    print(f"For a user with no permission on them, it takes {unpermitted:.1f} s.")


def main(words):
    print(f"RabbitMQ {api('GET', 'overview')['rabbitmq_version']}, {os.cpu_count()} cores\n")
    print("| Work | Peer | Target | Classic | Quorum |\n|---|---|---|---|---|")
    for title, peer, unit, target, ours, theirs in ROWS:
        if not words or any(word in title for word in words):
            cells = (cell(kind, unit, ours, theirs) for kind in ("classic", "quorum"))
            print(f"| {title} | {peer} | {target} | {' | '.join(cells)} |", flush=True)
    if not words or any(word in IDLE for word in words):
        idle()
    if not words or "million" in words:
        scale()
    if not words or "handover" in words:
        handover_gap("A handover", "--", "true")
    if not words or "warm" in words:
        handover_gap("With `--warm` and a start of 3 s, it", "--warm", *SLOW_START, warming=3.5)
    if not words or "post" in words:
        posting_memory()
    if not words or "hold" in words:
        holding(REPEATS)
    if not words or "on-call" in words:
        on_call(REPEATS)
    if not words or "exporter" in words:
        watching()
    if not words or "2,000" in words:
        long_list()


if __name__ == "__main__":
    main(sys.argv[1:])
