"""`handover --from-host`: find the selected roles that one host has."""

from dataclasses import dataclass, field

from sacctl.base.errors import AnswerIsNo, CannotTell
from sacctl.roles.checks import refuse_held_role
from sacctl.roles.handover_plan import UNCHANGED
from sacctl.status.logic.observation import Observation


@dataclass
class HostRoles:
    queues: list[Observation] = field(default_factory=list)
    groups: list[tuple[str, str]] = field(default_factory=list)
    """The vhost and name of each group that workers balance, and would give back to the host."""
    other_hosts: list[str] = field(default_factory=list)


def roles_on(host: str, seen: list[Observation]) -> HostRoles:
    roles, hosts = HostRoles(), set[str]()
    for each in seen:
        status, active = each.status, each.status.active
        if any(consumer.is_on(host) for consumer in status.regulars):
            refuse_held_role(each)  # The host may get the role back when the pause ends.
        if status.state == "unconfirmed" or (active and not (active.host or active.peer)):
            why = status.waiting_for or "the API to show the active consumer's address"
            cause = (
                f"cannot tell whether {host} has the role of '{status.title}': waiting for {why}"
            )
            raise CannotTell(
                cause, f"{UNCHANGED} See `sacctl status`, or leave it out with --match."
            )
        if not (active and active.is_on(host)):
            hosts.update([active.host] if active and active.host else [])
        elif status.type == "stream":
            cause = f"{host} is active on the stream '{status.title}', which sacctl cannot move"
            raise AnswerIsNo(
                cause, f"{UNCHANGED} Stop that consumer, or leave it out with --match."
            )
        elif (
            status.group
            and all(report.group for report in each.evidence.reports)
            and active.answers
        ):
            roles.groups += {(status.vhost, status.group)}.difference(roles.groups)
        else:
            roles.queues.append(each)
    roles.other_hosts = sorted(hosts)
    return roles
