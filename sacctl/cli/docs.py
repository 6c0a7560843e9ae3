import re
import sys
import textwrap
from pathlib import Path

from sacctl.base.errors import BadUsage
from sacctl.base.options import argument
from sacctl.base.text import suggestion
from sacctl.rabbit.findings import CODES

CONTENTS = "README"
_PACKAGE = Path(__file__).parents[1]


def docs(
    page: str = argument(
        CONTENTS,
        "PAGE",
        "A page, a command, a finding's code or an example's file name.  "
        "[default: the list of pages]",
        autocompletion=lambda: sorted([*files(), *CODES]),
    ),
) -> None:
    """Print a page of the manual, or one of its examples, or explain a finding.

    \b
    Examples:
      sacctl docs
      sacctl docs first-run | less
      sacctl docs delivery-limit
      sacctl docs alerts.yml > alerts.yml
    """
    if page in CODES:
        sys.stdout.write(explanation(page))
        return
    path = find(page)
    text = path.read_text(encoding="utf-8")
    sys.stdout.write(_for_terminal(text) if path.suffix == ".md" else text)


def explanation(code: str) -> str:
    """The finding's row in the manual, as a paragraph."""
    page = _for_terminal(find("findings").read_text(encoding="utf-8"))
    rows = re.findall(r"^\| (`.*?`) \| (\w+) \| (.*) \|$", page, re.MULTILINE)
    severity, meaning = next(row[1:] for row in rows if f"`{code}`" in row[0])
    paragraph = textwrap.fill(meaning, 80, break_long_words=False, break_on_hyphens=False)
    return f"{code} ({severity})\n\n{paragraph}\n\nFor all findings, run: sacctl docs findings\n"


def _for_terminal(markdown: str) -> str:
    """Replace each link by the command that prints its page, as a terminal cannot follow it."""
    known = files()

    def command(link: re.Match[str]) -> str:
        name = name_in(link[2])
        return f"{link[1]} (sacctl docs {name})" if name in known else link[1]

    markdown = re.sub(r"<!--.*?-->\n", "", markdown)
    return re.sub(r"\[([^\[\]]+)\]\(([^)]*)\)", command, markdown)


def files() -> dict[str, Path]:
    """The pages, by name without `.md`, and the examples, by file name."""
    # A wheel has them inside the package, and a checkout beside it.
    root = _PACKAGE / "manual" if (_PACKAGE / "manual").is_dir() else _PACKAGE.parent
    pages = {path.stem: path for path in (root / "docs").rglob("*.md")}
    examples = (path for path in (root / "examples").rglob("*") if path.is_file())
    to_copy = _PACKAGE / "handler.py", *examples
    return pages | {path.name: path for path in to_copy if path.suffix != ".pyc"}


def name_in(link: str) -> str:
    """The name under which `files` has the target of a link."""
    return Path(link.partition("#")[0]).name.removesuffix(".md")


def find(name: str) -> Path:
    """Find a page or an example by its name, or by a path that was copied from a link."""
    known, wanted = files(), name_in(name)
    if wanted not in known:
        advice = suggestion(wanted, [*known, *CODES]) or "For the list of pages, run: sacctl docs"
        raise BadUsage(f"the manual has no page or example '{name}'", advice)
    return known[wanted]
