"""A stream's single-active-consumer groups, each of which has a status of its own."""

from dataclasses import replace

from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.line import ROW_LAG, Candidate
from sacctl.status.logic.role import NEW_CONSUMER, TAG_LAG, Role

REMEMBERED_FOR = 3600.0
"""RabbitMQ forgets a group with its last consumer. A long watch reports it for this long."""


class StreamGroups:
    """Remembers the groups seen so far, so that one whose consumers have all gone is reported."""

    def __init__(self) -> None:
        self._last_seen: dict[tuple[str, str], dict[str, float]] = {}

    def split(self, looks: list[Evidence]) -> list[Evidence]:
        """Gives each group its own evidence, with only its own consumers."""
        latest = max((each.time or 0 for each in looks), default=0)
        self._last_seen = {
            stream: recent
            for stream, groups in self._last_seen.items()
            if (recent := {name: at for name, at in groups.items() if latest - at < REMEMBERED_FOR})
        }
        split: list[Evidence] = []
        for evidence in looks:
            queue, rows, now = evidence.queue, evidence.statistics.rows or [], evidence.time or 0
            if not queue.is_stream:
                split.append(evidence)
                continue
            groups = self._last_seen.setdefault((queue.vhost, queue.name), {})
            groups |= {row.consumer_group: now for row in rows if row.consumer_group is not None}
            split += [_of_group(evidence, name) for name in sorted(groups)]
            if not groups and evidence.is_named:
                split.append(evidence)
        return split


def _of_group(evidence: Evidence, name: str) -> Evidence:
    rows = evidence.statistics.rows
    own = rows and [row for row in rows if row.consumer_group == name]
    return replace(evidence, statistics=replace(evidence.statistics, rows=own), consumer_group=name)


def stream_role(evidence: Evidence, line: list[Candidate]) -> Role:
    """Only the API's rows show a stream's consumers: no count or tag can confirm them."""
    rows = evidence.statistics.rows
    if rows is None:
        why = "the API does not help" if evidence.no_api else "the broker's statistics are off"
        return Role(waiting_for=f"a list of the stream's consumers, as {why}", is_final=True)
    if not line:
        return Role("no-consumers", "statistics", waiting_for=NEW_CONSUMER, hold_for=ROW_LAG)
    if evidence.consumer_group is None:
        return Role("not-sac", "statistics", waiting_for=NEW_CONSUMER, hold_for=ROW_LAG)
    flagged = [each for each in line if each.flagged]
    # A successor's flag is as late as its statistics, so a missing flag proves nothing.
    if len(flagged) != 1 or not flagged[0].has_connection:
        return Role(waiting_for="the API to show one active consumer")
    if any(row.is_of_super_stream for row in rows):
        why = "the roles to settle, as a super stream moves partitions to new consumers"
        return Role("active", "statistics", flagged[0], why, hold_for=TAG_LAG)
    return Role("active", "statistics", flagged[0])
