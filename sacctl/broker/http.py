"""Requests to the management API, on whichever node answers."""

import asyncio
import ssl
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth

from sacctl.base.errors import BrokerError, Forbidden, Refused, Silent, Unreachable
from sacctl.broker.tls import tls_context, tls_failure
from sacctl.host.loop import in_thread
from sacctl.rabbit.endpoints import Broker, Node

_GREETING_TIMEOUT, _ALL_NODES_TIMEOUT = 5.0, 8.0
_CHECK_API = (
    "Check --api or SACCTL_API, and that the plugin is on: "
    "rabbitmq-plugins enable rabbitmq_management"
)
_KEEP_PATHS = "Let it pass paths on as they are. In nginx, end proxy_pass at the port, with no /."


class Http:
    def __init__(self, broker: Broker, patience: float) -> None:
        self._nodes = list(broker.apis)
        share = min(_GREETING_TIMEOUT, max(1.5, _ALL_NODES_TIMEOUT / len(self._nodes)))
        self._greeting_timeout = broker.api_timeout or min(patience, share)
        self._patience = broker.api_timeout or patience
        self._round_trip = 0.0
        self._greeting = asyncio.Lock()
        self._user: dict[str, Any] | None = None
        self._paths_are_intact = False
        self._session = requests.Session()
        # Proxy variables, .netrc and REQUESTS_CA_BUNDLE would each redirect or replace something.
        self._session.trust_env = False
        if any(node.tls for node in self._nodes):
            self._session.mount("https://", _OurTls(broker))

    @property
    def node(self) -> Node:
        return self._nodes[0]

    async def user(self) -> dict[str, Any]:
        """Our user, from /whoami. Any live node answers that alone, so it also picks our node."""
        async with self._greeting:
            self._user = self._user or await self._greet()
            return self._user

    async def request(
        self, method: str, *path: str, tolerate: int = 200, body: object = None, **query: object
    ) -> tuple[int, Any]:
        """The status and the JSON body, for a success, a 404, or the status to `tolerate`."""
        may_try_another = len(self._nodes) > 1
        while True:
            await self.user()
            node, timeout = self.node, self._patience + 4 * self._round_trip
            try:
                if not self._paths_are_intact and "/" in "".join(path):
                    await self._require_intact_paths(timeout)
                response = await self._send(node, method, path, query, timeout, body)
                return _require_real_404(*_read(node, response, tolerate))
            except Silent:
                self._user = None
                raise Silent(
                    f"{_api_name(node)} is up, but took over {timeout:.0f} s for /{path[0]}, as "
                    "it does when overloaded, or when a node of the cluster is frozen or cut off",
                    "See `rabbitmq-diagnostics cluster_status`, or raise --api-timeout.",
                ) from None
            except Unreachable:
                self._user = None
                if not may_try_another:
                    raise
                may_try_another = False

    async def _greet(self) -> dict[str, Any]:
        failures = []
        for node in self._nodes:
            try:
                response = await self._send(node, "GET", ("whoami",), {}, self._greeting_timeout)
                user = None if response.status_code == 404 else _read(node, response, 200)[1]
            except Unreachable as failure:
                failures.append(failure)
                continue
            if not isinstance(user, dict) or "tags" not in user:
                raise _no_api(node)
            self._nodes = sorted(self._nodes, key=lambda other: other is not node)
            self._round_trip = response.elapsed.total_seconds()
            return user
        raise Unreachable("; ".join(failure.cause for failure in failures), *failures[0].advice)

    async def _require_intact_paths(self, timeout: float) -> None:
        """Detect a proxy that decodes %2F: RabbitMQ itself does not take whoami%2F for whoami/."""
        response = await self._send(self.node, "GET", ("whoami/",), {}, timeout)
        if response.status_code == 200:
            cause = f"a proxy in front of {_api_name(self.node)} decodes %2F, and so changes names"
            raise Refused(cause, _KEEP_PATHS)
        self._paths_are_intact = response.status_code in (400, 404, 405)

    async def _send(
        self,
        node: Node,
        method: str,
        path: tuple[str, ...],
        query: dict[str, Any],
        timeout: float,
        body: object = None,
    ) -> requests.Response:
        if (login := node.login) is None:
            cause = f"{_api_name(node)} needs a password"
            raise Refused(cause, "Set SACCTL_USERNAME and SACCTL_PASSWORD.")
        secret = login.password().encode()
        try:
            return await fetch(
                self._session,
                method,
                "/".join([node.api_url, *(quote(part, safe="") for part in path)]),
                params=query,
                json=body,
                auth=None if login.is_token else HTTPBasicAuth(login.username.encode(), secret),
                headers={"Authorization": b"Bearer " + secret} if login.is_token else None,
                timeout=timeout,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise _transport_failure(node, error) from None


async def fetch(
    session: requests.Session, method: str, url: str, **options: Any
) -> requests.Response:
    """The one call that blocks on the network."""
    return await in_thread(partial(session.request, method, url, **options))


class _OurTls(HTTPAdapter):
    """Makes requests use the same TLS context and server name as AMQP does."""

    def __init__(self, broker: Broker) -> None:
        super().__init__()
        self._tls = {"ssl_context": tls_context(broker), "server_hostname": broker.tls_server_name}

    def build_connection_pool_key_attributes(self, *args: Any, **options: Any) -> Any:
        return super().build_connection_pool_key_attributes(*args, **options)[0], self._tls

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """Do nothing, or requests would add its own bundle to the CAs that the context trusts."""


def _api_name(node: Node) -> str:
    return f"the management API at {node.api_url}"


def _no_api(node: Node) -> Refused:
    cause = f"there is no management API at {node.api_url}"
    return Refused(cause, "Check --api, and its path prefix if the broker has one.")


def _read(node: Node, response: requests.Response, tolerate: int) -> tuple[int, Any]:
    status, where, body = response.status_code, _api_name(node), None
    with suppress(ValueError):
        body = response.json()
    is_rabbits = isinstance(body, dict | list) or (status != 200 and not response.content)
    if is_rabbits and status in (200, 204, 404, tolerate):
        return status, body
    reason = str(body.get("reason", "")) if isinstance(body, dict) else ""
    if status == 401:
        raise _refusal(node, reason)
    if response.is_redirect:
        goal = urlsplit(response.headers["location"])._replace(query="", fragment="").geturl()
        raise Refused(
            f"{where} redirects to {goal} (HTTP {status})",
            "No login is sent after a redirect. If you trust that address, give it as --api.",
        )
    if status == 403:
        cause = f"a proxy or firewall forbids {where} (HTTP 403), as RabbitMQ itself would say 401"
        raise Refused(cause, "Have it let this host through, or give another --api.")
    if status == 404:
        cause = f"a proxy in front of {where} does not pass the path on (HTTP 404)"
        raise Refused(cause, _KEEP_PATHS, "In Apache, set AllowEncodedSlashes NoDecode.")
    if status == 429:
        cause = f"a proxy limits the rate of requests to {where} (HTTP 429)"
        raise Unreachable(cause, "Try again later, or have that limit raised.")
    if reason or status == 500:
        cause = f"{where} failed (HTTP {status}){reason and f': {reason[:200]}'}"
        raise Unreachable(cause, "See the broker's log.")
    if status > 500:
        cause = f"a proxy has no working node behind {where} (HTTP {status})"
        raise Unreachable(cause, "Check the nodes, and the proxy's view of them.")
    raise Unreachable(f"{where} gave an answer that is not RabbitMQ's (HTTP {status})", _CHECK_API)


def _require_real_404(status: int, body: Any) -> tuple[int, Any]:
    """Raise for a 404 that does not mean that the object is absent. Its body tells them apart."""
    if status == 404 and not isinstance(body, dict):
        raise Unreachable("the management API is stopping or starting", "Try again.")
    if status == 404 and body.get("error") == "not_found":
        raise Forbidden(
            "there is no such vhost, or this user has no access to it",
            "Check --vhost or the URL's path. For permissions, see: sacctl docs permissions",
        )
    return status, body


def _transport_failure(node: Node, error: BaseException) -> BrokerError:
    cause: BaseException | None = error
    where = _api_name(node)
    while cause is not None:
        if isinstance(cause, ssl.SSLError):
            return tls_failure(where, cause)
        if isinstance(cause, TimeoutError):
            return Silent(f"{where} does not answer", "Check --api, or raise --api-timeout.")
        if isinstance(cause, ConnectionResetError | BrokenPipeError) and node.tls:
            return tls_failure(where, ssl.SSLError())
        wrapped = next((arg for arg in cause.args if isinstance(arg, BaseException)), None)
        cause = cause.__cause__ or cause.__context__ or wrapped
    return Unreachable(f"cannot reach {where}", _CHECK_API)


def _refusal(node: Node, reason: str) -> Refused:
    assert node.login is not None
    if any(word in reason.lower() for word in ("management", "administrator", "monitor", "access")):
        return Forbidden(
            f"{_api_name(node)} refuses {node.login}: {reason}",
            "For the tags and permissions that each command needs, see: sacctl docs permissions",
        )
    return Refused(f"{_api_name(node)} refused the login of {node.login}", node.login.advice)
