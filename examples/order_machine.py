#!/usr/bin/env python3
"""A sequential state machine as an idempotent stream handler.

    sacctl consume orders --max-parked 10 --stream -- examples/order_machine.py orders.db

Each body is an event such as {"order": "A-17", "version": 2, "event": "paid"}. The state and
its version change in one transaction, so a repeated message is recognised and does nothing.
Workers on several hosts need a database that they share, in place of SQLite.
"""

import json
import sqlite3
import sys

TRANSITIONS = {
    (None, "placed"): "open",
    ("open", "paid"): "paid",
    ("open", "cancelled"): "cancelled",
    ("paid", "shipped"): "shipped",
}


def apply(database, event):
    order, version = event["order"], event["version"]
    with database:
        # The lock keeps a replaced worker's last message from landing between read and write.
        database.execute("BEGIN IMMEDIATE")
        row = database.execute("SELECT state, version FROM orders WHERE id = ?", [order]).fetchone()
        state, applied = row or (None, 0)
        if version <= applied:
            return
        if version > applied + 1 or (state, event["event"]) not in TRANSITIONS:
            raise ValueError(f"{order} is {state} at version {applied}, and cannot take this")
        row = order, TRANSITIONS[state, event["event"]], version
        database.execute("REPLACE INTO orders VALUES (?, ?, ?)", row)


def main():
    database = sqlite3.connect(sys.argv[1])
    database.execute("CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, state, version)")
    for line in sys.stdin:
        try:
            apply(database, json.loads(json.loads(line)["body"]))
        except sqlite3.Error as error:  # An outage, which passes.
            print("retry", repr(error), flush=True)
        except (ValueError, KeyError, TypeError) as error:  # A bad message, which does not.
            print("park", repr(error), flush=True)
        else:
            print("ok", flush=True)


if __name__ == "__main__":
    main()
