"""Sees to it that no part of a command line is dropped in silence."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from sacctl.base.errors import BadUsage
from sacctl.cli.terminal import say

CONNECTING = "Connecting"
"""The heading of the options that every verb with a broker has."""
_MAY_BE_UNSET = "Leave it out or, if its value is in a shell variable, check that it is set."
_MAY_BE_EMPTY = "--held", "--reason"
_UNUSED_WITH = {
    ("check", "--definitions"): ("--min-standbys", "--max-backlog", "--stuck-after", CONNECTING),
    ("status", "--active"): ("--ignore", "--stuck-after"),
    ("migrate", "--abort"): ("--type", "--arg", "--partitions", "--key", "--watch-for"),
    ("drill", "--worker"): ("--prefetch", "--work"),
    ("drill", "--compare"): ("--mode", "--max-gap"),
}
"""The options, or whole headings of them, that a verb does not read in one of its modes."""


def require_values(options: Sequence[Any], words: Sequence[str]) -> None:
    """A variable that is not set and not quoted would make an option swallow the next one."""
    by_name = {name: each for each in options for name in (*each.opts, *each.secondary_opts)}
    for name, value in pairwise(words):
        if name in by_name and not by_name[name].is_flag and value.partition("=")[0] in by_name:
            advice = f"If its value really begins with a dash, write {name}=VALUE."
            raise BadUsage(f"{name} has no value", _MAY_BE_UNSET, advice)


def require_all_used(verb: str, options: Iterable[Any], values: Mapping[str, list[str]]) -> None:
    """`values` has all that was typed for each option. No error quotes one: it may be a secret."""
    given = {max(each.opts, key=len): each for each in options if each.name in values}
    for name, option in given.items():
        if option.is_flag:
            continue
        if not option.multiple and len(set(values[option.name])) > 1:
            raise BadUsage(f"{name} is given twice, with different values", "Give it once.")
        if "" in values[option.name] and name not in _MAY_BE_EMPTY:
            raise BadUsage(f"{name} is empty", _MAY_BE_UNSET)
    for mode in given:
        unused = _UNUSED_WITH.get((verb, mode), ())
        for name, option in given.items():
            if name in unused or option.rich_help_panel in unused:
                warn_unused(name, f"with {mode}")


def warn_unused(option: str, when: str) -> None:
    """Not an error, since the command still does what its script was written for."""
    say(f"warning: {option} has no effect {when}")
