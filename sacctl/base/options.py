"""Declaring an option, as the default of a verb's parameter or of a dataclass's field."""

from dataclasses import field
from typing import Any, TypeVar

T = TypeVar("T")


def option(default: T, help: str, heading: str | None = None, **settings: Any) -> T:
    """Declare an option. `settings` are those of `typer.Option`, and four of our own.

    `flag` overrides the option's name. `seconds` makes it a duration, and `positive` requires that
    to be above 0. With `computed`, the command sets the field if the user has not.
    """
    # No option shows in a repr, as one may be a secret.
    settings |= {"help": help, "rich_help_panel": heading}
    return field(default=default, repr=False, metadata=settings)
