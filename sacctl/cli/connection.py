"""The options that say where the broker is, and who we are to it."""

import inspect
import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from sacctl.base.errors import BadUsage, SacctlError
from sacctl.base.text import printable
from sacctl.cli.parsing import CONNECTING, duration, with_parameters
from sacctl.host.config import SecretFile, load_profile, read_profiles, usual_config
from sacctl.rabbit.endpoints import Broker, Choices, Secret, resolve

PATIENCE = 0.5
_FOR_TLS = "ca_file", "cert_file", "key_file", "tls_server_name"


def profiles(ctx: typer.Context, incomplete: str) -> list[str]:
    config = ctx.params.get("config")
    return offer(lambda: read_profiles(Path(config).expanduser() if config else usual_config()))


def offer(find: Callable[[], Iterable[str]]) -> list[str]:
    found: list[str] = []

    def look() -> None:
        with suppress(SacctlError):
            found.extend(sorted(find()))

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    # zsh's completion script evaluates these names, and bash's inserts them unquoted.
    safe = [
        name for name in found if printable(name) == name and not re.search(r"""['"\\$`]""", name)
    ]
    if os.environ.get("_SACCTL_COMPLETE") == "complete_bash":
        return [re.sub(r"([^\w./@+=,%:-])", r"\\\1", name) for name in safe]
    return safe


def _setting(name: str, metavar: str, help: str, **more: Any) -> Any:
    variable = "SACCTL_" + name.upper().replace("-", "_")
    return typer.Option(
        f"--{name}", envvar=variable, metavar=metavar, help=help, rich_help_panel=CONNECTING, **more
    )


def broker_from(
    url: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="amqp[s]://user:password@host:port/vhost. Repeat it, or use commas, for a "
            "cluster. The default is guest on localhost.  [env var: SACCTL_URL]",
            rich_help_panel=CONNECTING,
        ),
    ] = None,
    api: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="The management API. The default is the URL's host, at its port plus 10000.  "
            "[env var: SACCTL_API]",
            rich_help_panel=CONNECTING,
        ),
    ] = None,
    vhost: Annotated[
        str | None, _setting("vhost", "NAME", "Use this vhost, in place of the URL's.")
    ] = None,
    profile: Annotated[
        str | None,
        _setting(
            "profile",
            "NAME",
            "Use this profile of the config file.",
            autocompletion=profiles,
        ),
    ] = None,
    config: Annotated[
        str | None,
        _setting(
            "config", "FILE", "Read this config file, which may be sacctl's or rabbitmqadmin v2's."
        ),
    ] = None,
    password_file: Annotated[
        str | None, _setting("password-file", "FILE", "Read the password from this file.")
    ] = None,
    token_file: Annotated[
        str | None, _setting("token-file", "FILE", "Read an OAuth 2 token from this file.")
    ] = None,
    ca_file: Annotated[
        str | None, _setting("ca-file", "FILE", "Trust this CA, and no other.")
    ] = None,
    cert_file: Annotated[
        str | None, _setting("cert-file", "FILE", "Present this client certificate.")
    ] = None,
    key_file: Annotated[
        str | None, _setting("key-file", "FILE", "The private key of the client certificate.")
    ] = None,
    tls_server_name: Annotated[
        str | None,
        _setting(
            "tls-server-name",
            "NAME",
            "Expect this name in the broker's certificate, in place of the host's.",
        ),
    ] = None,
    external: Annotated[
        bool,
        typer.Option(
            "--external",
            envvar="SACCTL_EXTERNAL",
            help="Log in with the client certificate.",
            rich_help_panel=CONNECTING,
        ),
    ] = False,
    api_timeout: Annotated[
        float | None,
        duration(
            "How long one request to the management API may take.",
            True,
            envvar="SACCTL_API_TIMEOUT",
            rich_help_panel=CONNECTING,
        ),
    ] = None,
) -> Broker:
    def urls(flags: list[str] | None, variable: str) -> tuple[str, ...] | None:
        # Not through typer, which would split the variable at a password's spaces.
        return tuple(flags or filter(None, [os.environ.get(variable)])) or None

    def secret(file: str | None, what: str) -> Secret | None:
        return SecretFile(file, what) if file else os.environ.get(f"SACCTL_{what.upper()}") or None

    given = Choices(
        url=urls(url, "SACCTL_URL"),
        api=urls(api, "SACCTL_API"),
        vhost=vhost,
        username=os.environ.get("SACCTL_USERNAME") or None,
        password=secret(password_file, "password"),
        token=secret(token_file, "token"),
        ca_file=ca_file,
        cert_file=cert_file,
        key_file=key_file,
        tls_server_name=tls_server_name,
        external=external or None,
        api_timeout=api_timeout,
    )
    broker = resolve(given, load_profile(config, profile, has_url=bool(given.url or given.api)))
    if not any(node.tls for node in (*broker.nodes, *broker.apis)):
        _refuse_tls_options(given)
    return broker


def _refuse_tls_options(given: Choices) -> None:
    """Their variables may be set for other brokers, so those are left alone."""
    for name in _FOR_TLS:
        if getattr(given, name) not in (None, os.environ.get(f"SACCTL_{name.upper()}")):
            cause = f"--{name.replace('_', '-')} has no effect, as no address uses TLS"
            raise BadUsage(cause, "Begin --url with amqps://, or leave the option out.")


CONNECTION_OPTIONS = inspect.signature(broker_from).parameters


def with_broker(verb: Callable[..., int | None]) -> Callable[..., int | None]:
    """Replace the verb's `broker` parameter by the options that describe one."""

    @wraps(verb)
    def command(**values: Any) -> int | None:
        broker = broker_from(**{name: values.pop(name) for name in CONNECTION_OPTIONS})
        return verb(broker=broker, **values)

    own = [p for p in inspect.signature(verb).parameters.values() if p.name != "broker"]
    return with_parameters(command, [*own, *CONNECTION_OPTIONS.values()])
