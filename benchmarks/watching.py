"""What `sacctl exporter` costs itself and the broker, and whether its memory stays flat."""

import os
import socket
import statistics
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pika
import psutil
from idle import broker_clock
from rig import PEER, api, background, new_file, until

WINDOW = 20
LOOKS = 5400
"""As many as in three hours, at the default pace for a short list."""


class Exporter:
    def __init__(self, pid, port):
        self.process, self._port = psutil.Process(pid), port

    def scrape(self):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self._port}/metrics") as reply:
            return reply.read().decode()

    def value(self, name):
        return float(self.scrape().partition(f"\n{name} ")[2].partition("\n")[0] or 0)

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024


@contextmanager
def exporter(pattern, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = "sacctl", "exporter", "--listen", port, "--match", pattern, "--events", new_file()
    with background(*command, *options) as (process, _):
        running = Exporter(process.pid, port)
        until(lambda: running.value("sacctl_up"))
        yield running


@contextmanager
def held_queues(prefix, queues):
    """Every other one has an active consumer and a standby."""
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(background(*PEER, "hold_queues", prefix, queues))
        time.sleep(10)  # Until the broker has reported them.
        yield
    for number in range(queues):
        api("DELETE", f"queues/%2F/{prefix}-{number}")


def make_stuck(names):
    """Their consumers never ack."""
    with pika.BlockingConnection(pika.URLParameters(os.environ["SACCTL_URL"])) as connection:
        channel = connection.channel()
        for name in names:
            channel.basic_publish("", name, b"held")
    time.sleep(10)


def shares_of_a_core(*clocks):
    began, before = time.monotonic(), [clock() for clock in clocks]
    time.sleep(WINDOW)
    seconds = time.monotonic() - began
    return [100 * (clock() - used) / seconds for clock, used in zip(clocks, before, strict=True)]


def cost(queues, title=""):
    broker = broker_clock()
    (alone,) = shares_of_a_core(lambda: time.clock_gettime(broker))
    with exporter("watched-*") as running:
        watched, own = shares_of_a_core(
            lambda: time.clock_gettime(broker), lambda: sum(running.process.cpu_times()[:2])
        )
        scrapes = []
        for _ in range(21):
            began = time.monotonic()
            size = len(running.scrape())
            scrapes.append(time.monotonic() - began)
            time.sleep(0.3)
        assert running.value("sacctl_queues") == queues
        print(
            f"| {queues:,}{title} | {running.value('sacctl_look_seconds'):.2f} s "
            f"| {1000 * statistics.median(scrapes):.0f} ms, {size / 1000:,.0f} kB "
            f"| {running.megabytes('VmHWM'):.0f} MB | {own:.1f}% | {alone:.1f}% | {watched:.1f}% |",
            flush=True,
        )


def memory_under_churn(looks):
    """Its memory after each fifth of the looks, while queues and connections come and go."""
    sizes, living, where = [], [], pika.URLParameters(os.environ["SACCTL_URL"])
    numbers = count(1)
    with exporter("watched-*", "--interval", "0.001s") as running:
        while len(sizes) < 5:
            number = next(numbers)
            channel, name = pika.BlockingConnection(where).channel(), f"watched-new-{number}"
            channel.queue_declare(name, durable=True, arguments={"x-single-active-consumer": True})
            channel.basic_consume(name, print)
            living.append((channel, name))
            time.sleep(1)
            if running.value("sacctl_looks_total") >= looks * (len(sizes) + 1) / 5:
                sizes.append(f"{running.megabytes():.1f}")
            while len(living) > (0 if len(sizes) == 5 else 2):
                channel, name = living.pop(0)
                channel.queue_delete(name)
                channel.connection.close()
    return f"{', '.join(sizes)} MB over {looks:,} looks and {number} new queues"


def watching():
    print(
        "\n| Queues | A look | A scrape | Peak memory | Its CPU | The broker's, alone | With it |"
    )
    print("|---|---|---|---|---|---|---|")
    for queues in 2, 20, 100:
        with held_queues("watched", queues):
            cost(queues)
    with held_queues("watched", 2000):
        cost(2000)
        sizes = memory_under_churn(100)
        make_stuck(f"watched-{number}" for number in range(1, 2000, 2))
        cost(2000, ", half of them stuck")
    print(f"\nWith 2,000 queues: {sizes}.", flush=True)
    print(f"With a short list: {memory_under_churn(LOOKS)}.")
