"""Write each command's usage and options into its page in docs/reference/commands."""

import inspect
import re
from pathlib import Path

import typer

from sacctl.cli.main import VERBS, build_app
from sacctl.cli.parsing import CONNECTING

FOLDER = Path(__file__).parents[1] / "docs/reference/commands"
GENERATED = re.compile(r"(?<=<!-- `make docs` writes this part. -->\n).*?(?=<!-- end -->)", re.S)


def commands():
    root = typer.main.get_command(build_app(VERBS))
    return {verb: root.commands[verb] for verb in VERBS}


def cell(text):
    text = re.sub(r"\s+", " ", text).replace("|", r"\|")
    return re.sub(r"`([^`]*)`|((?<!\w)--[a-z][a-z-]*|\b\d*<?=?x[<>]=[\d.]+)", r"`\1\2`", text)


def generated_part(verb, command):
    ctx = command.context_class(command, info_name=verb)
    about, examples = command.help.split("\b\nExamples:\n")
    usage = " ".join(["sacctl", verb, *command.collect_usage_pieces(ctx)])
    parts = [about.strip(), f"```\n{usage}\n```", f"```sh\n{inspect.cleandoc(examples)}\n```"]
    for heading, records in command.sections(ctx).items():
        if heading == CONNECTING:
            parts.append("It also takes the [options for connecting](../connection.md).")
            continue
        rows = ["| `{}` | {} |".format(name.replace("|", r"\|"), cell(t)) for name, t in records]
        parts.append("\n".join([f"| {heading} | |", "|---|---|", *rows]))
    return "\n" + "\n\n".join(parts) + "\n\n"


def pages():
    """Each page's path, with the text that it should have."""
    for verb, command in commands().items():
        path, part = FOLDER / f"{verb}.md", generated_part(verb, command)
        before, after = GENERATED.split(path.read_text())
        yield path, before + part + after


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
