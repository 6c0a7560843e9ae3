"""The manual's SQL for an idempotent handler, and the example handler, on repeats and on gaps."""

import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/how-to/make-a-handler-idempotent.md").read_text()
SCHEMA, FOR_EACH_MESSAGE = re.findall(r"```sql\n(.*?);\n```", PAGE, re.DOTALL)


def new_database():
    database = sqlite3.connect(":memory:")
    database.execute(SCHEMA)
    return closing(database)


def handle(database, order, version):
    """How many rows the last statement changed."""
    values = {"id": order, "version": version, "state": f"state {version}"}
    with database:
        return [database.execute(sql, values) for sql in FOR_EACH_MESSAGE.split(";")][-1].rowcount


def test_the_sql_fails_after_a_parked_event_as_the_page_says():
    with new_database() as database:
        handle(database, "a", 1)
        with pytest.raises(sqlite3.IntegrityError) as failure:
            handle(database, "a", 3)
    assert f"```\n{failure.value}\n```" in PAGE


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 4))))
def test_the_sql_applies_the_next_skips_a_repeat_and_fails_on_a_gap(messages):
    applied = {}
    with new_database() as database:
        for order, version in messages:
            last = applied.get(order, 0)
            if version > last + 1:
                with pytest.raises(sqlite3.IntegrityError):
                    handle(database, order, version)
            else:
                assert handle(database, order, version) == (version > last)
                applied[order] = max(last, version)
        rows = set(database.execute("SELECT id, version, state FROM orders"))
    assert rows == {(order, last, f"state {last}") for order, last in applied.items()}


@pytest.mark.parametrize("refusal", ["park", "retry"])
def test_the_example_refuses_after_a_gap_and_takes_that_message_later(tmp_path, refusal):
    # The second is a step that the order could take, so only its version is against it.
    events = [(1, "placed"), (3, "paid"), (1, "placed"), (2, "paid"), (3, "shipped")]
    bodies = (json.dumps({"order": "a", "version": n, "event": event}) for n, event in events)
    options = ["--retry"] * (refusal == "retry")
    answers = subprocess.check_output(
        [sys.executable, ROOT / "examples/order_machine.py", tmp_path / "db", *options],
        input="".join(json.dumps({"body": body}) + "\n" for body in bodies),
        text=True,
    )
    assert [line.split()[0] for line in answers.splitlines()] == ["ok", refusal, "ok", "ok", "ok"]
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        assert list(database.execute("SELECT * FROM orders")) == [("a", "shipped", 3)]
