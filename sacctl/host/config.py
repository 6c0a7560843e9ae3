"""The config file, and files that hold a password or a token."""

import os
import tomllib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sacctl.base.errors import BadUsage
from sacctl.rabbit.endpoints import Choices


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
    from sacctl.host.profiles import parse_profile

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
