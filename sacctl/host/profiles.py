"""A profile's table, in sacctl's own form or as a rabbitmqadmin v2 alias."""

from typing import Any
from urllib.parse import urlsplit

import msgspec

from sacctl.base.durations import parse_duration
from sacctl.rabbit.endpoints import API_PORT_OFFSET, Choices, join_address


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
