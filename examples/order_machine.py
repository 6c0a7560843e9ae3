#!/usr/bin/env python3
"""A sequential state machine as an idempotent stream handler.

    sacctl consume orders --key order --hold --stream -- examples/order_machine.py orders.db --retry

Each body is an event such as {"order": "A-17", "version": 2, "event": "paid"}. The state and
its version change in one transaction, so a repeated message is recognised and does nothing.
Workers on several hosts need a database that they share, in place of SQLite.

With --retry, an event that its order cannot take fails, and is held with that order's later ones.
Without it, that event is parked, and so is each later one.
"""

import sqlite3
import sys

from sacctl.handler import Park, run

TRANSITIONS = {
    (None, "placed"): "open",
    ("open", "paid"): "paid",
    ("open", "cancelled"): "cancelled",
    ("paid", "shipped"): "shipped",
}


class CannotApply(Exception):
    pass


def event_in(message):
    try:
        match message.json():
            case {"order": str(order) | int(order), "version": int(version), "event": str(event)}:
                if version >= 1:
                    return order, version, event
    except ValueError:
        raise Park("it is not JSON") from None
    raise Park("it lacks an order, a version from 1, or an event")


def apply(database, refusal, order, version, event):
    """An error of the database is an outage, which passes, so it is left to cause a retry."""
    with database:
        # The lock keeps a replaced worker's last message from landing between read and write.
        database.execute("BEGIN IMMEDIATE")
        row = database.execute("SELECT state, version FROM orders WHERE id = ?", [order]).fetchone()
        state, applied = row or (None, 0)
        if version <= applied:
            return
        if version > applied + 1 or (state, event) not in TRANSITIONS:
            raise refusal(f"{order} is {state} at version {applied}, and cannot take this")
        row = order, TRANSITIONS[state, event], version
        database.execute("REPLACE INTO orders VALUES (?, ?, ?)", row)


def main():
    database = sqlite3.connect(sys.argv[1])
    database.execute("CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, state, version)")
    refusal = CannotApply if sys.argv[2:] == ["--retry"] else Park
    run(lambda message: apply(database, refusal, *event_in(message)))


if __name__ == "__main__":
    main()
