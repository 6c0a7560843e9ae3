"""Where sacctl's command lines differ from typer's own parsing."""

import shlex
from functools import partial
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from sacctl.core.durations import parse_duration
from sacctl.core.errors import BadUsage

_PLAIN_TEXT = str, str | None, list[str], list[str] | None


def duration(help: str, positive: bool = False, **more: Any) -> Any:
    def parse(text: str | float) -> float:
        try:
            seconds = parse_duration(str(text))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        if positive and not seconds:
            raise typer.BadParameter("it has to be longer than 0")
        return seconds

    return typer.Option(parser=parse, metavar="DURATION", help=help, **more)


def _validating_only_where_needed(parameters: list[Any]) -> list[Any]:
    """Importing typer's validator takes a quarter of a whole `status`."""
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


class VerbWithCommand(Verb):
    """Keeps what follows `--` for the verb. Otherwise `consume -- cat` would name a queue."""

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
                f"A command goes after two dashes: sacctl {self.name} ... -- {shlex.join(left)}",
            )
        return left
