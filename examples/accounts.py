#!/usr/bin/env python3
"""Apply versioned account events to PostgreSQL, with one transaction for each batch.

    pip install 'psycopg[binary]'
    psql -f examples/accounts.sql
    sacctl consume accounts --batch 200 --parallel 8 --key account --hold --warm \\
        --stream -- examples/accounts.py

Each body is an event such as {"account": "A-17", "version": 2, "amount": -350}, in cents.
PGHOST, PGDATABASE and PostgreSQL's other variables name the database.
"""

import psycopg

from sacctl.handler import Park, run_batches

CREATE = "INSERT INTO accounts (id) SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING"
LOCK = "SELECT id, version, balance FROM accounts WHERE id = ANY(%s) ORDER BY id FOR UPDATE"
STORE = """
    UPDATE accounts SET version = new.version, balance = new.balance
    FROM unnest(%s::text[], %s::bigint[], %s::bigint[]) AS new (id, version, balance)
    WHERE accounts.id = new.id
"""


class BadEvent(Exception):
    """The account's later events depend on this one, so they are held with it."""


def event_in(message):
    try:
        event = message.json()
        account, version, amount = event["account"], event.get("version"), event.get("amount")
    except (ValueError, KeyError, TypeError):
        raise Park("it is not JSON with an account") from None
    if not (type(account) is str and account.isprintable() and len(account) <= 200):
        raise Park("its account is not a name")
    if not (type(version) is int and version >= 1 and type(amount) is int):
        raise BadEvent("its version is not a whole number from 1, or its amount is not whole")
    return account, version, amount


def apply(database, events):
    """No state outlives the transaction, so it does not matter when the handler was started."""
    names = sorted({account for account, _, _ in events})
    with database.transaction():
        database.execute(CREATE, [names])
        # The locks keep a replaced worker's last batch from landing between read and write.
        rows = database.execute(LOCK, [names]).fetchall()
        versions = {account: version for account, version, _ in rows}
        balances = {account: balance for account, _, balance in rows}
        for account, version, amount in events:
            if version <= versions[account]:
                continue  # A repeat.
            if version > versions[account] + 1:
                raise BadEvent(
                    f"version {version} comes after a gap, as {versions[account]} is stored"
                )
            versions[account] = version
            balances[account] += amount
        database.execute(STORE, [list(versions), list(versions.values()), list(balances.values())])


def connect():
    # The timeouts end the wait for a server that has vanished, and free a vanished client's locks.
    database = psycopg.connect(
        autocommit=True, connect_timeout=5, keepalives_idle=5, tcp_user_timeout=15_000
    )
    database.execute("SET idle_in_transaction_session_timeout = '15s'")
    return database


def main():
    database = None

    def handle(messages):
        nonlocal database
        events = [event_in(message) for message in messages]
        if database is None or database.closed:
            database = connect()  # In an outage this raises, and the worker retries.
        apply(database, events)

    run_batches(handle)


if __name__ == "__main__":
    main()
