"""What the manual links to, and the commands, options and findings that it names, all exist."""

import re
from pathlib import Path

import pytest

from sacctl.cli import docs
from sacctl.rabbit.findings import CODES
from scripts import command_pages
from tests.integration.harness import run

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
OPTIONS = {
    verb: {"--help", *(name for each in command.params for name in each.opts)}
    for verb, command in command_pages.commands().items()
}
OF_OTHER_PROGRAMS = {"--prefix", "--tail", "--timestamps", "--all", "--fork", "--only", "--retry"}
OPTION = r"(?<![\w#-])--[a-z][a-z-]*"
CODE_BLOCK = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links_of(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        yield ((page.parent / path).resolve() if path else page), anchor


@EACH_PAGE
def test_links_lead_somewhere(page):
    def is_broken(path, anchor):
        return not path.exists() or (anchor and anchor not in anchors_of(path))

    assert [link for link in links_of(page) if is_broken(*link)] == []


@EACH_PAGE
def test_options_exist(page):
    text, wrong = page.read_text().replace("\\\n", ""), set()
    for verb, rest in re.findall(r"(?:^|[$|`] ?|fix: )sacctl ([a-z]+)([^`|#\n]*)", text, re.M):
        if verb in OPTIONS:
            wrong |= {*re.findall(OPTION, rest.partition(" -- ")[0])} - OPTIONS[verb]
    wrong |= {*re.findall(OPTION, prose_of(page))}.difference(*OPTIONS.values(), OF_OTHER_PROGRAMS)
    assert wrong == set()


def test_the_command_pages_are_not_stale():
    stale = [path.name for path, text in command_pages.pages() if path.read_text() != text]
    assert stale == [], "run: make docs"


def test_the_contents_list_every_page_and_each_has_its_own_name():
    pages, contents = PAGES[2:], ROOT / "docs/README.md"
    assert {*pages} - {path for path, _ in links_of(contents)} == {contents}
    assert sorted(docs.find(page.stem) for page in pages) == pages


def test_every_finding_is_explained():
    page = docs.find("findings").read_text()
    rows = re.findall(r"^\| (`.*?) \| (?:critical|warning|note) ", page, re.MULTILINE)
    assert {code for row in rows for code in re.findall("`(.*?)`", row)} == {*CODES}


def test_messages_and_pages_name_pages_that_exist():
    paths = [*PAGES, *(ROOT / "sacctl").rglob("*.py"), *(ROOT / "examples").glob("*.y*ml")]
    # A long message is split over several strings.
    texts = [re.sub(r'"\s+f?"', "", path.read_text()) for path in paths]
    named = {name for text in texts for name in re.findall(r"sacctl docs ([a-z][\w@.-]*\w)", text)}
    assert named - {*docs.files(), *CODES} == set() and "permissions" in named


def test_docs_prints_links_as_commands_and_examples_as_they_are():
    shown = run("docs", "how-to/set-up-alerts.md#load-the-rules").stdout
    assert "(sacctl docs findings)" in shown and "](" not in shown
    assert run("docs", "alerts.yml").stdout == (ROOT / "examples/alerts.yml").read_text()
    assert "'runbook'" in run("docs", "runbok", code=2).stderr


@pytest.mark.parametrize("code", CODES)
def test_docs_explains_a_finding_by_its_code(code):
    first, _, meaning = docs.explanation(code).partition("\n\n")
    assert re.fullmatch(rf"{code} \((critical|warning|note)\)", first)
    assert len(meaning) > 20 and "](" not in meaning and code not in docs.files()


def test_docs_takes_a_code_and_suggests_one():
    assert "Nobody is subscribed." in run("docs", "no-consumer").stdout
    assert "'crash-loop'" in run("docs", "crashloop", code=2).stderr
