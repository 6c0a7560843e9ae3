"""The entry point: loads the one verb that is needed, and turns failures into exit codes."""

import errno
import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from sacctl.base.errors import BadUsage, Bug, SacctlError
from sacctl.base.text import printable
from sacctl.cli.parsing import Root, Verb, VerbWithCommand, for_typer
from sacctl.host.command_line import blank_secrets

VERBS = (
    *("declare", "publish", "consume", "status", "verify", "check", "exporter", "wait"),
    *("handover", "rebalance", "pause", "resume", "fix", "peek", "park", "replay"),
    *("migrate", "delete", "drill", "sandbox", "node", "docs"),
)
_PASSWORD_IN_URL = re.compile(r"(://[^:/\s]*:)\S*@")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"sacctl {version('sacctl')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run, inspect and prove RabbitMQ Single Active Consumer queues.

    \b
    Examples:
      sacctl declare orders --type quorum
      sacctl consume orders --standby -- ./handle-order
      sacctl status orders
      sacctl sandbox -- sacctl drill
      sacctl docs first-run
    """


def build_app(verbs: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(
        cls=Root,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for verb in verbs:
        function = getattr(import_module(f"sacctl.cli.{verb}"), verb)
        app.command(cls=VerbWithCommand if verb in ("consume", "pause", "sandbox") else Verb)(
            for_typer(function)
        )
    return app


def main() -> None:
    blank_secrets(sys.argv[1:])
    _prepare_streams()
    args = sys.argv[1:] or ["--help"]
    verb = args[0]
    try:
        _require_utf8(args[: args.index("--")] if "--" in args else args)
        _require_verb_first(args)
        app = build_app((verb,) if verb in VERBS else VERBS)
        code = app(args, prog_name="sacctl", standalone_mode=False)
        sys.stdout.flush()
    except SacctlError as error:
        _fail(verb, error)
    except typer.TyperException as error:
        cause = getattr(error, "format_message", error.__str__)().replace("\n\t", " ")
        _fail(verb, BadUsage(cause, f"See: sacctl {verb + ' ' if verb in VERBS else ''}--help"))
    except typer.Abort:
        code = 1
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:
        code = 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE):
            _crash(verb)
        _fail(
            verb,
            BadUsage(
                f"cannot go on: {error.strerror}", "Check the free disk space and `ulimit -n`."
            ),
        )
    except Exception:
        _crash(verb)
    _exit(code or 0)


def _crash(verb: str) -> NoReturn:
    """Report a bug with its own exit code. Python's would be 1, which scripts read as "no"."""
    import traceback

    traceback.print_exc()
    _fail(verb, Bug(f"internal error: {sys.exception()!r}", "This is a bug. Please report it."))


def _prepare_streams() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            # The stream was closed at startup, and our next socket would take its descriptor.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(getattr(sys, name).fileno(), True)
        getattr(sys, name).reconfigure(errors="backslashreplace")


def _exit(code: int) -> NoReturn:
    """Exit without the interpreter's teardown, which takes longer than most commands' work."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)


def _require_utf8(args: list[str]) -> None:
    settings = [value for name, value in os.environ.items() if name.startswith("SACCTL_")]
    if re.search("[\ud800-\udfff]", "".join([*args, *settings])):
        raise BadUsage("an argument or a SACCTL_ variable is not UTF-8", "Check your locale.")


def _require_verb_first(args: list[str]) -> None:
    option = args[0].partition("=")[0]
    verb = next((arg for arg in args if arg in VERBS), None)
    if verb and option.startswith("-") and option not in ("-h", "--help", "--version"):
        cause = f"options go after the command, and {option} is before it"
        raise BadUsage(cause, f"Write: sacctl {verb} {option} ...")


def _fail(verb: str, error: SacctlError) -> NoReturn:
    # A URL can turn up wherever an argument is quoted back.
    cause, *advice = (
        _PASSWORD_IN_URL.sub(r"\1***@", printable(line)) for line in (error.cause, *error.advice)
    )
    if verb == "check":
        from sacctl.status.logic.check import UNKNOWN

        with suppress(OSError):
            print(f"SAC UNKNOWN - {cause.replace('|', '/')}")
        _exit(UNKNOWN)
    print(f"sacctl: {cause}", *(f"  {line}" for line in advice), sep="\n", file=sys.stderr)
    _exit(error.exit_code)
