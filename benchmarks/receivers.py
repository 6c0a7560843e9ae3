"""Where the messages of the rows about services end. Given a COUNT, it prints its rate.

receivers.py store COUNT | sleep [SECONDS] | serve COUNT SECONDS PORT | tally FILE 0|1
    | customers FILE PORT TROUBLE TROUBLED
"""

import asyncio
import json
import os
import re
import sqlite3
import sys
import tempfile
import time

NO_CONTENT = b"HTTP/1.1 204 No Content\r\n\r\n"


class Meter:
    """It leaves out the first call, and so every start-up."""

    def __init__(self, count):
        self._left, self._first = count, None

    def note(self, messages):
        self._left -= messages
        self._first = self._first or (time.monotonic(), self._left)
        if self._left <= 0:
            began, messages = self._first
            os.write(2, b"rate %f\n" % (messages / (time.monotonic() - began)))
        return self._left <= 0


class Store:
    """Balances in SQLite, with one commit for each batch."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._database = sqlite3.connect(f"{self._folder.name}/accounts.db")
        self._database.executescript(
            "pragma journal_mode = wal; create table accounts (id primary key, balance)"
        )

    def apply(self, events):
        with self._database:
            self._database.executemany(
                "insert into accounts values (:account, :amount) "
                "on conflict do update set balance = balance + :amount",
                events,
            )


def store(count):
    """A stream handler for batches."""
    accounts, meter = Store(), Meter(int(count))
    for line in sys.stdin.buffer:
        events = [json.loads(record["body"]) for record in json.loads(line)]
        accounts.apply(events)
        meter.note(len(events))
        os.write(1, b"ok\n")


def tally(file, is_broken):
    """A stream handler that adds a byte to the file for each event, but those of the account 0."""
    counts = os.open(file, os.O_WRONLY | os.O_APPEND)
    for line in sys.stdin.buffer:
        is_other = json.loads(json.loads(line)["body"])["account"] != 0
        os.write(counts, b"." * is_other)
        os.write(1, b"ok\n" if is_other or is_broken == "0" else b"retry\n")


def sleep(start=None):
    """A stream handler that spends 5 ms on each call, and perhaps seconds on its start."""
    if start:
        time.sleep(float(start))
        os.write(1, b"ready\n")
    for line in sys.stdin.buffer:
        json.loads(line)
        time.sleep(0.005)
        os.write(1, b"ok\n")


def serve(count, seconds, port):
    """An HTTP service that costs next to nothing, so that it is the client that is measured."""
    meter, seconds = Meter(int(count)), float(seconds)
    _listen(port, lambda _: (seconds, NO_CONTENT, lambda: meter.note(1)))


def customers(file, port, trouble, troubled):
    """An HTTP service at which the accounts below `troubled` are throttled, down, slow or healthy.

    It writes the time of its first request, and then the time of each event of the other accounts.
    """
    handled = os.open(file, os.O_WRONLY | os.O_APPEND)
    healthy = 0, NO_CONTENT
    in_trouble = {
        "healthy": healthy,
        "throttled": (0, b"HTTP/1.1 429 Wait\r\nRetry-After: 30\r\nContent-Length: 0\r\n\r\n"),
        "down": (0, b"HTTP/1.1 503 Down\r\nContent-Length: 0\r\n\r\n"),
        "slow": (2, NO_CONTENT),
    }[trouble]

    def note():
        os.write(handled, b"%.6f\n" % time.time())

    def respond(body):
        if not os.fstat(handled).st_size:
            note()
        is_other = json.loads(body)["account"] >= int(troubled)
        return (*healthy, note) if is_other else (*in_trouble, lambda: None)

    _listen(port, respond)


def _listen(port, respond):
    """For a body, `respond` gives the seconds to take, the answer, and what to call after it."""

    class Service(asyncio.Protocol):
        unread = b""

        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            self.unread += data
            head, is_whole, body = self.unread.partition(b"\r\n\r\n")
            if is_whole and len(body) >= int(re.search(rb"(?i)content-length: (\d+)", head)[1]):
                self.unread = b""
                seconds, *rest = respond(body)
                loop.call_later(seconds, self.answer, *rest) if seconds else self.answer(*rest)

        def answer(self, response, then):
            self.transport.write(response)
            then()

    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(Service, "127.0.0.1", int(port)))
    os.write(2, b"serving on\n")
    loop.run_forever()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
