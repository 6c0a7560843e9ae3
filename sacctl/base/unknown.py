"""Not knowing, as a value that has to be dealt with."""

from dataclasses import dataclass
from typing import TypeVar

from sacctl.base.errors import SacctlError

T = TypeVar("T")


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
    """For a caller that cannot go on without the answer."""
    if isinstance(answer, Unknown):
        raise answer.error
    return answer
