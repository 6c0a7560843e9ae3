"""Where sacctl's command lines differ from typer's own parsing."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import Field, fields, is_dataclass
from functools import partial, update_wrapper
from inspect import Parameter, Signature, signature
from itertools import pairwise
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

from sacctl.base.durations import parse_duration
from sacctl.base.errors import BadUsage
from sacctl.base.options import REQUIRED
from sacctl.base.text import shell_line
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
VerbFunction = Callable[..., int | None]
_PLAIN_TEXT = str, str | None, list[str], list[str] | None


def require_values(options: Sequence[Any], words: Sequence[str]) -> None:
    """Refuse `--a --b`, where an empty shell variable has made `--b` the value of `--a`."""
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


def for_typer(verb: VerbFunction) -> VerbFunction:
    """Turn each parameter whose default is an `option` or `argument` into what typer expects."""
    parameters = signature(verb).parameters.values()
    repeatable = {each.name for each in parameters if get_origin(each.annotation) is tuple}

    def call(**values: Any) -> int | None:
        return verb(**values | {name: tuple(values[name] or ()) for name in repeatable})

    return _wrapping(verb, call, map(_typer_parameter, parameters))


def with_group(
    name: str,
    declared: Callable[..., object],
    make: Callable[..., object] | None = None,
    without: Container[str] = (),
) -> Callable[[VerbFunction], VerbFunction]:
    """Replace a verb's parameter by the options that a function or a dataclass declares.

    The verb gets what `make`, or else `declared` itself, makes of their values.
    """
    parameters = list(signature(declared).parameters.values())
    if is_dataclass(declared):  # Its signature has the plain defaults, and not the `option`s.
        options = {each.name: each for each in fields(declared)}
        parameters = [each.replace(default=options[each.name]) for each in parameters]
    group = [each for each in parameters if _is_declared(each) and each.name not in without]

    def decorate(verb: VerbFunction) -> VerbFunction:
        def call(**values: Any) -> int | None:
            made = (make or declared)(**{each.name: values.pop(each.name) for each in group})
            return verb(**values, **{name: made})

        own = dict(signature(verb).parameters)
        place = list(own).index(name) or len(own)  # The first parameter's options are shown last.
        del own[name]
        rest = list(own.values())
        return _wrapping(verb, call, [*rest[:place], *group, *rest[place:]])

    return decorate


def those_set(**values: Any) -> dict[str, Any]:
    """The options that have a value, for a verb that has to add to them."""
    return {name: value for name, value in values.items() if value not in (None, ())}


def _is_declared(parameter: Parameter) -> bool:
    return isinstance(parameter.default, Field) and bool(parameter.default.metadata)


def _wrapping(
    verb: VerbFunction, call: VerbFunction, parameters: Iterable[Parameter]
) -> VerbFunction:
    named = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters]
    update_wrapper(call, verb)
    call.__signature__ = Signature(named)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in named}
    return call


def _typer_parameter(parameter: Parameter) -> Parameter:
    if not _is_declared(parameter):
        return parameter
    option, kind = parameter.default, parameter.annotation
    settings = dict(option.metadata)
    default = Parameter.empty if option.default is REQUIRED else option.default
    flags = settings.pop("flag", "--" + parameter.name.replace("_", "-")).split()
    if get_origin(kind) is tuple:
        kind, default = GenericAlias(list, get_args(kind)[0]) | None, None
    if settings.pop("computed", False):
        kind, default = kind | None, None
    if settings.pop("seconds", False):
        settings |= {
            "metavar": "DURATION",
            "parser": partial(_seconds, settings.pop("positive", False)),
        }
    is_argument = settings.pop("is_argument", False)
    about = typer.Argument(**settings) if is_argument else typer.Option(*flags, **settings)
    return parameter.replace(default=default, annotation=Annotated[kind, about])


def _seconds(must_be_positive: bool, text: str | float) -> float:
    try:
        seconds = parse_duration(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if must_be_positive and not seconds:
        raise typer.BadParameter("it has to be longer than 0")
    return seconds


def _validating_only_where_needed(parameters: list[Any]) -> list[Any]:
    """Skip typer's validator where we can, as importing it takes a quarter of a whole `status`."""
    for parameter in parameters:
        if not parameter.required and "process_value" not in vars(parameter):
            parameter.process_value = partial(_process, parameter, parameter.process_value)
    return parameters


def _process(parameter: Any, validate: Any, ctx: Any, value: Any) -> Any:
    is_text = parameter.type_descriptor.validation_annotation in _PLAIN_TEXT
    return value if is_text or value is None or value is parameter.default else validate(ctx, value)


class Root(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _validating_only_where_needed(super().get_params(ctx))


class Verb(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _validating_only_where_needed(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        options: list[Any] = [each for each in self.params if each.param_type_name == "option"]
        require_values(options, args)
        left = super().parse_args(ctx, list(args))
        self._require_all_used(ctx, options, args)
        return left

    def _require_all_used(self, ctx: Any, options: list[Any], args: list[str]) -> None:
        """typer keeps only an option's last value, so parse again and keep them all."""
        parser = self.make_parser(ctx)
        for option in options:
            if not option.is_flag:
                parser.add_option(option, option.opts, option.name, action="append")
        require_all_used(self.name or "", options, parser.parse_args(list(args))[0])

    def sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        """The lines of its help, by heading. typer itself groups them only when rich draws them."""
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in sorted(self.get_params(ctx), key=lambda each: each.param_type_name):
            if parameter.name != "help" and (record := parameter.get_help_record(ctx)):
                usage = re.sub("<int( range)?>", "N", record[0]).replace("<str>", "TEXT")
                heading = parameter.rich_help_panel or "Options"
                if parameter.param_type_name == "argument":
                    heading, usage = "Arguments", usage.removesuffix(" TEXT").split(" <list")[0]
                sections.setdefault(heading, []).append((usage.strip(), record[1]))
        return sections

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, records in self.sections(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(records)
        formatter.write(f"\nFor more, run: sacctl docs {self.name}\n")


class VerbWithCommand(Verb):
    """Keeps what follows `--` for the verb. Otherwise `consume -- cat` would name a queue."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND [ARGUMENT]...]"]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            split = args.index("--")
            ctx.meta["command"], args = args[split + 1 :], args[:split]
        ctx.allow_extra_args = True
        has_header = any(word.startswith("--post-header") for word in args)
        left = super().parse_args(ctx, args)
        if left and has_header and not ctx.resilient_parsing:  # It may be part of a secret.
            advice = "Put each header in quotes: --post-header 'Name: value'"
            raise BadUsage("there is one argument too many", advice)
        if left and not ctx.resilient_parsing:
            raise BadUsage(
                f"'{left[0]}' is one argument too many",
                f"A command goes after two dashes: sacctl {self.name} ... -- {shell_line(*left)}",
            )
        return left
