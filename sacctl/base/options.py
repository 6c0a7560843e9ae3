"""Declaring an option or argument, as the default of a verb's parameter or a dataclass's field."""

from dataclasses import MISSING, field
from typing import Any, TypeVar

T = TypeVar("T")
REQUIRED: Any = MISSING


def option(default: T, help: str, heading: str | None = None, **settings: Any) -> T:
    """Declare an option. `settings` are those of `typer.Option`, and four of our own.

    `flag` overrides the option's name. `seconds` makes it a duration, and `positive` requires that
    to be above 0. With `computed`, the command sets the field if the user has not.
    """
    # No option shows in a repr, as one may be a secret.
    settings |= {"help": help, "rich_help_panel": heading}
    return field(default=default, repr=False, metadata=settings)


def argument(default: T, metavar: str, help: str, **settings: Any) -> T:
    """Declare a positional argument. `settings` are those of `typer.Argument`."""
    return option(default, help, metavar=metavar, is_argument=True, show_default=False, **settings)
