"""The config file with its profiles, and files that hold a password or a token."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from sacctl.base.durations import parse_duration
from sacctl.base.errors import BadUsage
from sacctl.rabbit.endpoints import API_PORT_OFFSET, Choices, join_address


def usual_config() -> Path:
    import platformdirs

    return platformdirs.user_config_path("sacctl") / "config.toml"


def load_profile(config: str | None, profile: str | None, has_url: bool) -> Choices:
    """Load a profile. If no file or profile is named, `[default]` applies unless a URL is set."""
    named = bool(config or profile)
    if not named and has_url:
        return Choices()
    path = Path(config).expanduser() if config else usual_config()
    if not named and not path.exists():
        return Choices()
    tables, name = read_profiles(path), profile or "default"
    if name not in tables:
        if not named:
            return Choices()
        known = f"It has: {', '.join(tables)}." if tables else "It has none."
        raise BadUsage(f"there is no profile '{name}' in {path}", f"{known} Use --profile.")

    try:
        parsed = parse_profile(tables[name], may_be_alias=path != usual_config())
        choices = parsed.choices()
    except ValueError as error:
        cause = f"the profile '{name}' in {path} is wrong: {error}"
        raise BadUsage(cause, "For the keys of a profile, see: sacctl docs connection") from None

    def beside(file: str | None) -> str | None:
        return file and str(path.parent / os.path.expanduser(file))

    password_file, token_file = beside(parsed.password_file), beside(parsed.token_file)
    return replace(
        choices,
        password=SecretFile(password_file, "password") if password_file else choices.password,
        token=SecretFile(token_file, "token") if token_file else None,
        ca_file=beside(choices.ca_file),
        cert_file=beside(choices.cert_file),
        key_file=beside(choices.key_file),
    )


def read_profiles(path: Path) -> dict[str, dict[str, Any]]:
    import tomllib

    try:
        document = tomllib.loads(read_text(path, "config file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadUsage(
            f"{path} is not valid TOML: {error}",
            "Text values need quotes. An INI file from rabbitmqadmin v1 has to be converted.",
        ) from None
    for key, value in document.items():
        if not isinstance(value, dict):
            cause = f"the key '{key}' in {path} is outside any profile"
            raise BadUsage(cause, "Put it under a heading such as [default].")
    return document


class SecretFile:
    """Each call rereads the file, and falls back on the last secret while it is being replaced."""

    def __init__(self, path: str, what: str) -> None:
        self._path, self._what = Path(path).expanduser(), what
        self._secret = self._read()

    def __call__(self) -> str:
        with suppress(BadUsage):
            if os.path.isfile(self._path):  # A pipe can be read only once.
                self._secret = self._read()
        return self._secret

    def _read(self) -> str:
        what = self._what
        secret = read_text(self._path, f"{what} file").strip("\n" if what == "password" else None)
        if not secret:
            raise BadUsage(
                f"the {what} file {self._path} is empty", f"Put the {what} in it, alone."
            )
        return secret


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadUsage(
            f"cannot read the {what} {path}: {error.strerror}", "Check the path."
        ) from None
    except UnicodeDecodeError:
        raise BadUsage(f"the {what} {path} is not UTF-8", "Save it as UTF-8 text.") from None


class Profile(msgspec.Struct, forbid_unknown_fields=True):
    url: str | list[str] | None = None
    api: str | list[str] | None = None
    vhost: str | None = None
    username: str | None = None
    password: str | None = None
    password_file: str | None = None
    token_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    tls_server_name: str | None = None
    external: bool | None = None
    api_timeout: str | float | None = None
    ignore: tuple[str, ...] | None = None

    def choices(self) -> Choices:
        values = msgspec.structs.asdict(self)
        del values["password_file"], values["token_file"]
        if self.api_timeout is not None:
            values["api_timeout"] = parse_duration(str(self.api_timeout))
        for key in "url", "api":
            urls = values[key]
            values[key] = (urls,) if isinstance(urls, str) else urls and tuple(urls)
        return Choices(**values)


class _Alias(msgspec.Struct):
    """A rabbitmqadmin alias. It may have more keys than these, which sacctl ignores."""

    hostname: str = "localhost"
    port: int | None = None
    scheme: str = "http"
    base_uri: str | None = None
    path_prefix: str = "/api"
    username: str = "guest"
    password: str = "guest"
    virtual_host: str | None = None
    vhost: str | None = None
    tls: bool = False
    ca_certificate_bundle_path: str | None = None
    client_certificate_file_path: str | None = None
    client_private_key_file_path: str | None = None


_ALIAS_ONLY = {
    *_Alias.__struct_fields__,
    *("table_style", "non_interactive", "quiet", "verbose", "node", "timeout"),
} - set(Profile.__struct_fields__)


def parse_profile(table: dict[str, Any], may_be_alias: bool) -> Profile:
    """Raises ValueError, with a message that names the key and never a value."""
    try:
        if may_be_alias and _ALIAS_ONLY & table.keys() and not {"url", "api"} & table.keys():
            return _from_alias(msgspec.convert(table, _Alias))
        profile = msgspec.convert(table, Profile)
    except msgspec.ValidationError as error:
        raise ValueError(
            str(error).replace("Object contains unknown field", "unknown key")
        ) from None
    if profile.url in ("", []) or (profile.api and not profile.url):
        raise ValueError("it needs a `url`")
    return profile


def _from_alias(alias: _Alias) -> Profile:
    host, port, secure = alias.hostname, alias.port, alias.tls or alias.scheme == "https"
    prefix = alias.path_prefix
    if alias.base_uri:
        base = urlsplit(alias.base_uri)
        secure = base.scheme == "https"
        host, port = base.hostname or "", base.port
        prefix = base.path.rstrip("/") or prefix
    port = port or (15671 if secure else 15672)
    # The alias has no AMQP address. Take the usual offset, or else the standard port.
    amqp_port = port - API_PORT_OFFSET if port > API_PORT_OFFSET else 5671 if secure else 5672
    suffix = "s" if secure else ""
    return Profile(
        url=f"amqp{suffix}://{join_address(host, amqp_port)}",
        api=f"http{suffix}://{join_address(host, port)}/{prefix.strip('/')}",
        vhost=alias.virtual_host or alias.vhost,
        username=alias.username,
        password=alias.password,
        ca_file=alias.ca_certificate_bundle_path,
        cert_file=alias.client_certificate_file_path,
        key_file=alias.client_private_key_file_path,
    )
