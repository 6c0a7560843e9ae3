import re
import sys
from typing import Annotated

import typer

from sacctl.host import manual


def _complete(incomplete: str) -> list[str]:
    return sorted(manual.files())


def docs(
    page: Annotated[
        str,
        typer.Argument(
            metavar="PAGE",
            autocompletion=_complete,
            show_default=False,
            help="A page, a command or an example's file name.  [default: the list of pages]",
        ),
    ] = manual.CONTENTS,
) -> None:
    """Print a page of the manual, or one of its examples.

    \b
    Examples:
      sacctl docs
      sacctl docs first-run | less
      sacctl docs alerts.yml > alerts.yml
    """
    path = manual.find(page)
    text = path.read_text(encoding="utf-8")
    sys.stdout.write(_for_terminal(text) if path.suffix == ".md" else text)


def _for_terminal(markdown: str) -> str:
    """A link cannot be followed there, so each becomes the command that prints its page."""
    known = manual.files()

    def command(link: re.Match[str]) -> str:
        name = manual.name_in(link[2])
        return f"{link[1]} (sacctl docs {name})" if name in known else link[1]

    markdown = re.sub(r"<!--.*?-->\n", "", markdown)
    return re.sub(r"\[([^\[\]]+)\]\(([^)]*)\)", command, markdown)
