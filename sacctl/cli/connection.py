"""The options that say where the broker is, and who we are to it."""

import os
import re
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from sacctl.base.errors import BadUsage, SacctlError
from sacctl.base.options import option
from sacctl.base.text import printable
from sacctl.cli.parsing import CONNECTING, with_group
from sacctl.host.config import SecretFile, load_profile, read_profiles, usual_config
from sacctl.rabbit.endpoints import TLS_SETTINGS, Broker, Choices, Secret, resolve

if TYPE_CHECKING:
    from sacctl.broker.management import Management

T = TypeVar("T")
PATIENCE = 0.5


def profiles(ctx: typer.Context, incomplete: str) -> list[str]:
    config = ctx.params.get("config")
    return offer(lambda: read_profiles(Path(config).expanduser() if config else usual_config()))


def vhosts(ctx: typer.Context, incomplete: str) -> list[str]:
    return offer(lambda: ask_api(broker_of(ctx), lambda api: api.vhosts()))


def ask_api(broker: Broker, question: "Callable[[Management], Coroutine[Any, Any, T]]") -> T:
    import asyncio

    from sacctl.broker.gateway import Gateway

    return asyncio.run(question(Gateway(broker).management(PATIENCE)))


def broker_of(ctx: typer.Context) -> Broker:
    return broker_from(**{name: ctx.params.get(name) for name in signature(broker_from).parameters})  # type: ignore[arg-type]


def offer(find: Callable[[], Iterable[str]]) -> list[str]:
    """The names that TAB offers. Nothing if finding them fails or is slow."""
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


def _setting(name: str, metavar: str, help: str, **more: Any) -> str | None:
    variable = "SACCTL_" + name.upper().replace("-", "_")
    return option(None, help, CONNECTING, envvar=variable, metavar=metavar, **more)


def broker_from(
    url: tuple[str, ...] = option(
        (),
        "amqp[s]://user:password@host:port/vhost. Repeat it, or use commas, for a "
        "cluster. The default is guest on localhost.  [env var: SACCTL_URL]",
        CONNECTING,
        metavar="URL",
    ),
    api: tuple[str, ...] = option(
        (),
        "The management API. The default is the URL's host, at its port plus 10000.  "
        "[env var: SACCTL_API]",
        CONNECTING,
        metavar="URL",
    ),
    vhost: str | None = _setting(
        "vhost", "NAME", "Use this vhost, in place of the URL's.", autocompletion=vhosts
    ),
    profile: str | None = _setting(
        "profile",
        "NAME",
        "Use this profile of the config file.",
        autocompletion=profiles,
    ),
    config: str | None = _setting(
        "config", "FILE", "Read this config file, which may be sacctl's or rabbitmqadmin v2's."
    ),
    password_file: str | None = _setting(
        "password-file", "FILE", "Read the password from this file."
    ),
    token_file: str | None = _setting(
        "token-file", "FILE", "Read an OAuth 2 token from this file."
    ),
    ca_file: str | None = _setting("ca-file", "FILE", "Trust this CA, and no other."),
    cert_file: str | None = _setting("cert-file", "FILE", "Present this client certificate."),
    key_file: str | None = _setting(
        "key-file", "FILE", "The private key of the client certificate."
    ),
    tls_server_name: str | None = _setting(
        "tls-server-name",
        "NAME",
        "Expect this name in the broker's certificate, in place of the host's.",
    ),
    external: bool = option(
        False, "Log in with the client certificate.", CONNECTING, envvar="SACCTL_EXTERNAL"
    ),
    api_timeout: float | None = option(
        None,
        "How long one request to the management API may take.",
        CONNECTING,
        seconds=True,
        positive=True,
        envvar="SACCTL_API_TIMEOUT",
    ),
) -> Broker:
    def urls(flags: tuple[str, ...], variable: str) -> tuple[str, ...] | None:
        # Not through typer, which would split the variable at a password's spaces.
        return flags or tuple(filter(None, [os.environ.get(variable)])) or None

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
    """Refuse only flags. A TLS variable may be set for another broker, and is ignored."""
    for name in TLS_SETTINGS:
        if getattr(given, name) not in (None, os.environ.get(f"SACCTL_{name.upper()}")):
            cause = f"--{name.replace('_', '-')} has no effect, as no address uses TLS"
            raise BadUsage(cause, "Begin --url with amqps://, or leave the option out.")


with_broker = with_group("broker", broker_from)
"""Replaces a verb's `broker` parameter by the options that describe one."""
