"""Declaring an option, as the default of a verb's parameter or of a dataclass's field."""

from dataclasses import field
from typing import Any, TypeVar

T = TypeVar("T")


def option(default: T, help: str, heading: str | None = None, **settings: Any) -> T:
    """`settings` are those of `typer.Option`, and these of our own:

    `flag` is the option's name, if it has another. `seconds` makes it a duration, which
    `positive` keeps above 0. With `computed`, the command sets the field if the user has not.
    """
    # No option shows in a repr, as one may hold a secret.
    settings |= {"help": help, "rich_help_panel": heading}
    return field(default=default, repr=False, metadata=settings)
