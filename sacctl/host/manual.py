"""The manual's pages and examples, which are installed with the package."""

from pathlib import Path

from sacctl.base.errors import BadUsage
from sacctl.base.text import suggestion

CONTENTS = "README"
_PACKAGE = Path(__file__).parents[1]


def files() -> dict[str, Path]:
    """By name: a page's has no `.md`, and an example's has its suffix."""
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
    """It also takes the path in a link, so that one can be pasted."""
    known, wanted = files(), name_in(name)
    if wanted not in known:
        advice = suggestion(wanted, list(known)) or "For the list of pages, run: sacctl docs"
        raise BadUsage(f"the manual has no page or example '{name}'", advice)
    return known[wanted]
