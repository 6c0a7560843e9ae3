"""Options that several verbs share."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from sacctl.cli import completion
from sacctl.core.durations import parse_duration
from sacctl.core.endpoints import Broker, Choices, resolve
from sacctl.core.errors import BadUsage
from sacctl.core.queues import DEFAULT_QUEUE, check_name
from sacctl.host.config import load_profile, read_password

QueueArgument = Annotated[
    str | None,
    typer.Argument(
        envvar="SACCTL_QUEUE",
        metavar="QUEUE",
        autocompletion=completion.queues,
        help="A queue, or a partitioned group.",
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def queue_name(queue: str | None) -> str:
    return DEFAULT_QUEUE if queue is None else check_name(queue)


def duration(help: str, positive: bool = False) -> Any:
    def parse(text: str | float) -> float:
        try:
            seconds = parse_duration(str(text))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        if positive and not seconds:
            raise typer.BadParameter("it has to be longer than 0")
        return seconds

    return typer.Option(parser=parse, metavar="DURATION", help=help)


def at_most_one(**flags: object) -> None:
    given = [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]
    if len(given) > 1:
        raise BadUsage(f"{given[0]} and {given[1]} do not go together", "Give one of them.")


def _setting(name: str, metavar: str, help: str, **more: Any) -> Any:
    variable = "SACCTL_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, metavar=metavar, help=help, **more)


def broker_from(
    url: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="amqp[s]://user:password@host:port/vhost. Repeat it, or use commas, for a "
            "cluster. The default is guest on localhost.  [env var: SACCTL_URL]",
        ),
    ] = None,
    api: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="The management API. The default is the URL's host, at its port plus 10000.  "
            "[env var: SACCTL_API]",
        ),
    ] = None,
    vhost: Annotated[str | None, _setting("vhost", "NAME", "In place of the URL's vhost.")] = None,
    profile: Annotated[
        str | None,
        _setting(
            "profile", "NAME", "A profile of the config file.", autocompletion=completion.profiles
        ),
    ] = None,
    config: Annotated[
        str | None, _setting("config", "FILE", "A config file: sacctl's, or rabbitmqadmin v2's.")
    ] = None,
    password_file: Annotated[
        str | None, _setting("password-file", "FILE", "A file that holds the password.")
    ] = None,
    ca_file: Annotated[
        str | None, _setting("ca-file", "FILE", "Trust this CA, and no other.")
    ] = None,
    cert_file: Annotated[str | None, _setting("cert-file", "FILE", "A client certificate.")] = None,
    key_file: Annotated[str | None, _setting("key-file", "FILE", "That certificate's key.")] = None,
    external: Annotated[
        bool,
        typer.Option("--external", envvar="SACCTL_EXTERNAL", help="Log in with the certificate."),
    ] = False,
) -> Broker:
    def urls(flags: list[str] | None, variable: str) -> tuple[str, ...] | None:
        # Not through typer, which would split the variable at a password's spaces.
        return tuple(flags or filter(None, [os.environ.get(variable)])) or None

    given = Choices(
        url=urls(url, "SACCTL_URL"),
        api=urls(api, "SACCTL_API"),
        vhost=vhost,
        username=os.environ.get("SACCTL_USERNAME") or None,
        password=read_password(password_file)
        if password_file
        else os.environ.get("SACCTL_PASSWORD") or None,
        ca_file=ca_file,
        cert_file=cert_file,
        key_file=key_file,
        external=external or None,
    )
    return resolve(given, load_profile(config, profile, has_url=bool(given.url or given.api)))


CONNECTION_OPTIONS = inspect.signature(broker_from).parameters


def with_broker(verb: Callable[..., int | None]) -> Callable[..., int | None]:
    """Replace the verb's `broker` parameter by the options that describe one."""

    @wraps(verb)
    def command(**values: Any) -> int | None:
        broker = broker_from(**{name: values.pop(name) for name in CONNECTION_OPTIONS})
        return verb(broker=broker, **values)

    own = [p for p in inspect.signature(verb).parameters.values() if p.name != "broker"]
    parameters = [*own, *CONNECTION_OPTIONS.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
