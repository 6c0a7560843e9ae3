"""Where sacctl's command lines differ from typer's own parsing."""

import re
from functools import partial
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from sacctl.base.durations import parse_duration
from sacctl.base.errors import BadUsage
from sacctl.base.text import shell_line
from sacctl.cli.given import require_all_used, require_values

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
        for parameter in self.get_params(ctx):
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
