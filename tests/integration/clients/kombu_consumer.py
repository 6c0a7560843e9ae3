"""An application on kombu, which restarts whenever it dies: kombu_consumer.py URL LIFETIME

It dies when it has been given messages for LIFETIME seconds or, on a queue with none, when it has
been connected that long. Each life is a child process, and all have the same consumer tag.
"""

import os
import sys
import time
from contextlib import suppress

import kombu

url, lifetime, is_idle = sys.argv[1], float(sys.argv[2]), "idle" in sys.argv


def live():
    parent, end = os.getppid(), time.monotonic() + (lifetime if is_idle else 10**6)

    def take(body, message):
        nonlocal end
        end = min(end, time.monotonic() + lifetime)
        if time.monotonic() >= end:
            os._exit(1)
        message.ack()

    with kombu.Connection(url) as connection:
        queue = kombu.Queue("q", no_declare=True)
        with connection.Consumer(queue, callbacks=[take], prefetch_count=5):
            print("ready", file=sys.stderr, flush=True)
            while os.getppid() == parent and not (is_idle and time.monotonic() >= end):
                with suppress(TimeoutError):
                    connection.drain_events(timeout=0.2)
            os._exit(1)


while True:
    if not os.fork():
        live()
    os.wait()
