"""Every expected failure with its exit code, and `Unknown` for an answer that did not come."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


class SacctlError(Exception):
    """A failure that is shown as one line of cause, then lines that say how to go on."""

    exit_code = 1

    def __init__(self, cause: str, *advice: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.advice = advice


class AnswerIsNo(SacctlError):
    exit_code = 1


class BadUsage(SacctlError):
    exit_code = 2


class BrokerError(SacctlError):
    exit_code = 3


class Unreachable(BrokerError):
    """A failure that may be temporary. No other kind is retried."""


class Silent(Unreachable):
    """The node stopped answering, so what was sent to it may still arrive at any time."""


class Cancelled(Unreachable):
    """The broker has ended a subscription, and left its channel open."""


class Refused(BrokerError):
    """The broker said no, and would say it again."""


class Forbidden(Refused):
    """The user lacks a permission."""


class OtherBroker(Refused):
    """AMQP and the management API are not known to lead to the same cluster."""


class Conflict(Refused):
    """The request contradicts what is on the broker (AMQP's 406)."""


class Missing(SacctlError):
    exit_code = 4


class NoSuchQueue(Missing):
    def __init__(self, name: str, vhost: str, *advice: str) -> None:
        super().__init__(f"there is no queue '{name}' in the vhost '{vhost}'", *advice)
        self.where = vhost, name


class WrongKind(SacctlError):
    exit_code = 4


class CannotTell(SacctlError):
    exit_code = 5


class SilentLeader(CannotTell):
    """A quorum queue's leader is slow or missing, and the broker has made up zeros for it."""


class Bug(SacctlError):
    exit_code = 70


@dataclass(frozen=True)
class Unknown:
    """What a read returns in place of an answer that did not come."""

    error: SacctlError

    @property
    def cause(self) -> str:
        return self.error.cause

    def __bool__(self) -> bool:
        raise TypeError(f"an unknown answer was taken for a yes or a no: {self.cause}")


def known(answer: T | Unknown) -> T:
    """Return the answer, or raise the error that kept it from coming."""
    if isinstance(answer, Unknown):
        raise answer.error
    return answer


@contextmanager
def advising(state: str) -> Iterator[None]:
    """If the block fails, tell the user first what state that leaves things in."""
    try:
        yield
    except SacctlError as error:
        error.advice = (state, *error.advice)
        raise
