"""The manual shows the examples that were drilled, and all that was changed in them."""

import re
from pathlib import Path

import pytest

from scripts.drill_frameworks import EXAMPLES, LIBRARIES, PAGE


def lines_of(example):
    return {line.strip() for line in (EXAMPLES / example).read_text().splitlines()}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_snippets_are_what_the_mended_example_adds(library):
    defaults, mended = LIBRARIES[library]
    section = PAGE.read_text().split(f"\n## {library}\n")[1].split("\n## ")[0]
    shown = "".join(re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)).splitlines()
    added = lines_of(mended) - lines_of(defaults)
    scaffolding = {line for line in added if re.search(r"import |class |app = |app\.run", line)}
    assert set(shown) == added - scaffolding != set()


def test_the_table_has_every_example_and_the_verdicts_that_the_text_claims():
    rows = re.findall(r"^\|.*\| \[(\w+)\]\((.*?)\) \| (.*) \|$", PAGE.read_text(), re.MULTILINE)
    assert [Path(link).name for _, link, _ in rows] == [e for p in LIBRARIES.values() for e in p]
    for label, _, cells in rows:
        verdicts = {cell.split(":")[0] for cell in cells.split(" | ")}
        assert verdicts == {"ok"} if label == "mended" else "broken" in verdicts
