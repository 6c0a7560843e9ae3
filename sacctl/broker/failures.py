"""Translate pika's and the socket's errors into ours, and detect brokers other than RabbitMQ."""

import logging
import os
import re
import socket
import ssl
from functools import cache
from typing import Any

from pika import exceptions

from sacctl.base.errors import (
    Conflict,
    Forbidden,
    Missing,
    Refused,
    SacctlError,
    Silent,
    Unreachable,
)
from sacctl.base.text import printable, shorten
from sacctl.broker.tls import tls_failure
from sacctl.rabbit.behaviour import passive_declare_needs_configure
from sacctl.rabbit.endpoints import Node
from sacctl.rabbit.queues import Version

_WHICH_PORT = "--url wants the AMQP port: usually 5672 for amqp, 5671 for amqps."
_CHECK_URL = "Check --url or SACCTL_URL, and that RabbitMQ is running."
_LIMIT = re.compile(r"(limit .*is reached|maximum allowed (user )?limit of \(?\d+\)?)$")
"""Matches a limit on channels, queues or exchanges, which clears when others make room."""
_STRICT_RELEASES = (
    "RabbitMQ 4.2.6 and 4.3.0 want that permission even to look at a queue or an exchange. "
    "On those, grant it, or upgrade to 4.2.7 or 4.3.1."
)


def connect_failure(node: Node, vhost: str, error: BaseException) -> SacctlError:
    user = node.login or "the client certificate"
    detail = str(error)
    match error:
        case ssl.SSLError():
            return tls_failure(str(node), error)
        case TimeoutError():
            return Unreachable(f"{node} does not answer in AMQP", _CHECK_URL, _WHICH_PORT)
        case socket.gaierror():
            return Unreachable(f"cannot find the host '{node.host}'", _CHECK_URL)
        case ConnectionResetError() if node.tls:
            return tls_failure(str(node), ssl.SSLError())
        case OSError():
            reason = os.strerror(error.errno).lower() if error.errno else "connection refused"
            return Unreachable(f"cannot connect to {node}: {reason}", _CHECK_URL)
        case exceptions.AuthenticationError():
            return Refused(
                f"{node} does not offer the {'PLAIN' if node.login else 'EXTERNAL'} login",
                "Check --external against the broker's auth_mechanisms.",
            )
        case exceptions.ProbableAuthenticationError() if "ACCESS_REFUSED" in detail:
            advice = (
                node.login.advice
                if node.login
                else "Check that the broker has a user with the name in that certificate."
            )
            return Refused(f"{node} refused the login of {user}", advice)
        case exceptions.ProbableAccessDeniedError() if "not found" in detail:
            return Refused(
                f"there is no vhost '{vhost}' on {node}",
                "Check --vhost or the URL's path. The default vhost is written %2F there.",
            )
        case exceptions.ProbableAccessDeniedError() if "NOT_ALLOWED" in detail and (
            "limit" not in detail
        ):
            return Forbidden(
                f"{user} has no access to the vhost '{vhost}'",
                "Grant it with rabbitmqctl set_permissions. See: sacctl docs permissions",
            )
        case exceptions.IncompatibleProtocolError() if not error.__cause__:
            return Unreachable(
                f"{node} does not speak {'AMQP over TLS' if node.tls else 'plain AMQP'}",
                _WHICH_PORT,
            )
    limited = " (a connection limit is reached)" if "limit" in detail else ""
    return Unreachable(f"{node} closed the connection during the login{limited}", _CHECK_URL)


def link_failure(node: Node, error: BaseException) -> SacctlError:
    if isinstance(error, exceptions.ConnectionClosedByBroker):
        # 320 (a shutdown or an operator) and 541 (a fault in the broker) are worth a retry. Other
        # codes blame the client, but a new login can fix an expired token, and a limit can clear.
        has_token = node.login and node.login.is_token
        passes = error.reply_code in (320, 541) or has_token or _LIMIT.search(str(error.reply_text))
        kind = Unreachable if passes else Refused
        return kind(f"{node} closed the connection: {_reply(error.reply_text)}")
    if isinstance(error, exceptions.AMQPHeartbeatTimeout | TimeoutError):
        return Silent(f"{node} has gone silent")
    return Unreachable(f"the connection to {node} was lost")


def channel_failure(code: int, reply: str | bytes, version: Version) -> SacctlError:
    text = _reply(reply)
    if code == 403 and "exclusive use" not in text:
        is_strict = passive_declare_needs_configure(version)
        why = [_STRICT_RELEASES] if is_strict and text.startswith("configure access") else []
        return Forbidden(
            text, *why, "For the permissions that each command needs, see: sacctl docs permissions"
        )
    if code == 404:
        # A queue whose node is down also gives a 404, but that is temporary.
        return Missing(text) if text.startswith(("no queue", "no exchange")) else Unreachable(text)
    if _LIMIT.search(text):
        return Unreachable(text, "Raise that limit, or wait until others have made room.")
    return Conflict(text) if code == 406 else Refused(text)


def _reply(reply: object) -> str:
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else str(reply)
    return text.partition(" - ")[2] or text


def other_product(about: dict[str, Any]) -> str | None:
    """The product's name, unless it is RabbitMQ. One on Erlang counts as a rebranded RabbitMQ."""
    product, platform = str(about.get("product")), str(about.get("platform"))
    if "RabbitMQ" in product or "Erlang" in platform:
        return None
    _warn_once(name := shorten(f"{product} {about.get('version')}"))
    return name


@cache
def _warn_once(name: str) -> None:
    logging.getLogger("sacctl").warning(
        "warning: this broker is %s, not RabbitMQ. sacctl does not know how its queues behave, "
        "and refuses what depends on that.",
        printable(name),
    )
