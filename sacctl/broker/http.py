"""Requests to the management API, on whichever node answers."""

import ssl
from typing import Any
from urllib.parse import quote

import requests
from requests.auth import HTTPBasicAuth

from sacctl.broker.tls import tls_context, tls_failure
from sacctl.core.endpoints import Broker, Node
from sacctl.core.errors import BrokerError, Forbidden, Refused, Unreachable

ALL_NODES_TIMEOUT = 8.0
_CHECK_API = (
    "Check --api or SACCTL_API, and that the plugin is on: "
    "rabbitmq-plugins enable rabbitmq_management"
)


class Http:
    def __init__(self, broker: Broker, timeout: float) -> None:
        self._nodes = list(broker.apis)
        self._timeout = max(min(timeout, 1.5), min(timeout, ALL_NODES_TIMEOUT / len(self._nodes)))
        self._session = requests.Session()
        # Proxy variables, .netrc and REQUESTS_CA_BUNDLE would each redirect or replace something.
        self._session.trust_env = False
        if any(node.tls for node in self._nodes):
            tls_context(broker)  # Reports an unusable file as such.
            system = ssl.get_default_verify_paths()
            self._session.verify = broker.ca_file or system.cafile or system.capath or True
            if broker.cert_file:
                self._session.cert = broker.cert_file, broker.key_file or broker.cert_file

    @property
    def node(self) -> Node:
        return self._nodes[0]

    def request(self, method: str, *path: str, **query: object) -> tuple[int, Any]:
        """The status and the JSON body. Raises for a refusal, or if no node answers."""
        failures = []
        for node in self._nodes:
            try:
                result = self._ask(node, method, path, query)
            except Unreachable as failure:
                failures.append(failure)
            else:
                self._nodes = sorted(self._nodes, key=lambda other: other is not node)
                return result
        raise Unreachable("; ".join(failure.cause for failure in failures), *failures[0].advice)

    def _ask(
        self, node: Node, method: str, path: tuple[str, ...], query: dict[str, Any]
    ) -> tuple[int, Any]:
        where = f"the management API at {node.api_url}"
        if node.login is None:
            raise Refused(f"{where} needs a password", "Set SACCTL_USERNAME and SACCTL_PASSWORD.")
        try:
            response = self._session.request(
                method,
                "/".join([node.api_url, *(quote(part, safe="") for part in path)]),
                params=query,
                auth=HTTPBasicAuth(node.login.username.encode(), node.login.password.encode()),
                timeout=self._timeout,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise _transport_failure(where, error, node.tls) from None
        try:
            body = response.json() if response.content else None
        except ValueError:
            body = None
        status = response.status_code
        if status == 401:
            raise _refusal(where, node.login.username, body)
        if status in (204, 404) or (status in (200, 400, 503) and body is not None):
            return status, body
        raise Unreachable(
            f"{where} gave an answer that is not RabbitMQ's (HTTP {status})", _CHECK_API
        )


def _transport_failure(where: str, error: BaseException, is_tls: bool) -> BrokerError:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLError):
            return tls_failure(where, cause)
        if isinstance(cause, TimeoutError):
            return Unreachable(f"{where} does not answer", _CHECK_API)
        if isinstance(cause, ConnectionResetError | BrokenPipeError) and is_tls:
            return tls_failure(where, ssl.SSLError())
        wrapped = next((arg for arg in cause.args if isinstance(arg, BaseException)), None)
        cause = cause.__cause__ or cause.__context__ or wrapped
    return Unreachable(f"cannot reach {where}", _CHECK_API)


def _refusal(where: str, username: str, body: Any) -> Refused:
    reason = str(body.get("reason", "")) if isinstance(body, dict) else ""
    if any(word in reason.lower() for word in ("management", "administrator", "monitor", "access")):
        return Forbidden(
            f"{where} refuses user '{username}': {reason}",
            "The tags and permissions that each command needs: docs/permissions.md",
        )
    return Refused(
        f"{where} refused the login of user '{username}'",
        "Check the user name and password. 'guest' may log in from localhost only.",
    )
