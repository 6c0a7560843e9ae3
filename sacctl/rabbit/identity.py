"""A worker's identity, as it is written into consumer tags and connection names."""

import re

import msgspec

_LABEL = re.compile(r"sacctl:(.+)@([^@:]*):([0-9]{1,10}):([0-9a-f]{8})(?:\.[0-9]+)?", re.DOTALL)
VISITOR_TAG = "sacctl-look"
"""The consumer tag of the brief subscriptions of `peek`, `park`, `replay` and `handover`."""
LONGEST_NAME = 120
LONGEST_HOST = 64


class Identity(msgspec.Struct, frozen=True):
    name: str
    host: str
    pid: int
    id: str
    """Eight random hex digits. Names may repeat, and so may pids in containers."""

    @property
    def label(self) -> str:
        return f"sacctl:{self.name}@{self.host}:{self.pid}:{self.id}"

    def tag(self, turn: int) -> str:
        """A new tag for each subscription, so that a stale row cannot pass for a live one."""
        return f"{self.label}.{turn}"

    @property
    def proof_tag(self) -> str:
        """The tag of the brief subscriptions that renew a lease. Real ones count from 1."""
        return self.tag(0)


def is_proof_tag(tag: str) -> bool:
    return tag.endswith(".0") and parse_identity(tag) is not None


def parse_identity(label_or_tag: str) -> Identity | None:
    found = _LABEL.fullmatch(label_or_tag)
    return Identity(found[1], found[2], int(found[3]), found[4]) if found else None
