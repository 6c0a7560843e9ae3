"""The catalogue of findings, and their fixes: a command to paste into a shell, or advice."""

from collections.abc import Collection
from typing import Literal, get_args

import msgspec

from sacctl.base.text import printable, shell_line
from sacctl.rabbit.queues import PARTITIONS, QUORUM_ARGUMENTS, SAC, TYPE, Queue, as_option

Code = Literal[
    "majority-lost", "node-down", "broker-alarm",  # The broker
    "no-consumer", "no-active", "no-standby", "one-host", "preemption-pending",  # The active role
    "auto-ack", "mixed-prefetch", "crash-loop", "flapping", "long-unacked",  # Consumers
    "worker-silent", "worker-unfit", "no-control-channel", "mixed-key",  # Workers
    "stuck", "retrying", "backlog-growing", "backlog-limit", "parked", "paused",  # Progress
    "not-sac", "message-priority", "delayed-retry", "mirrored", "misspelt-argument",  # Order
    "delivery-limit", "at-delivery-limit", "message-ttl", "length-limit",  # Dropped messages
    "not-durable", "auto-delete", "queue-expires",  # Deleted queues
    "stale-policy", "dead-letter-queue",  # Policies, and where they send messages
    "partitions-changed", "unstable-hash", "unbalanced", "worker-aside",  # Groups
    "split-key", "passes-held", "mixed-hold", "log-pinned",  # Keys
    "held", "held-queue", "held-obstacle", "held-unsafe", "held-lost",  # Held keys
    "migrating", "old-queue",  # Migrations
    "dangling-binding", "missing-vhost",  # Exported definitions
]  # fmt: skip
"""Scripts and alerts rely on these codes. mypy refuses a finding with any other."""
CODES: tuple[Code, ...] = get_args(Code)
Severity = Literal["note", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


class Finding(msgspec.Struct, frozen=True):
    code: Code
    severity: Severity
    message: str
    fix: str
    """A command that clears the finding or, where there is none, advice as a shell comment."""

    @property
    def gravity(self) -> int:
        return SEVERITIES.index(self.severity)


class PolicyFix(str):
    """A fix that `sacctl fix` applies."""

    setting: str | None
    """The setting to make safe. None if the user's policy has to be copied anew."""


class NewQueueFix(str):
    """A fix that declares a new queue, since a queue's arguments cannot be changed."""


def advice(text: str) -> str:
    return f"# {printable(text)}"


def command(verb: str, queue: Queue, *words: str, name: str | None = None) -> str:
    name = name or queue.name
    vhost = ["--vhost", queue.vhost] if queue.vhost != "/" else []
    names, flags = ([name, *words[:1]], words[1:]) if verb == "migrate" else ([name], words)
    if not any(each.startswith("-") for each in names):
        return shell_line("sacctl", verb, *names, *flags, *vhost)
    if verb in ("migrate", "delete"):
        return shell_line("sacctl", verb, *flags, *vhost, "--", *names)
    return f"SACCTL_QUEUE={shell_line(name)} {shell_line('sacctl', verb, *flags, *vhost)}"


def type_flag(queue: Queue) -> list[str]:
    return ["--type", queue.type] if queue.type in ("classic", "quorum") else []


def replacement(queue: Queue, without: Collection[str]) -> str:
    """The command that declares a new queue or group like this one, less some arguments."""
    words = type_flag(queue)
    if queue.group:
        words += "--partitions", str(queue.arguments[PARTITIONS])
    for key, value in sorted(queue.arguments.items()):
        if key not in (SAC, TYPE, PARTITIONS, *without) and value != QUORUM_ARGUMENTS.get(key):
            words += as_option(key, value)
    declare = command("declare", queue, *words, name=f"{queue.group or queue.name}-v2")
    policy = (
        f"see what of the policy {queue.policy.name!r} it should have, " if queue.policy else ""
    )
    then = f"then {policy}{'and ' * bool(policy)}run `sacctl migrate` to it"
    return NewQueueFix(f"{declare}  {advice(then)}")


def restart_queue(queue: Queue) -> str:
    """A quorum queue's leader looks for dead consumers only when it starts."""
    vhost, name = (",".join(map(str, text.encode())) for text in (queue.vhost, queue.name))
    erlang = (
        f"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<{vhost}>>, queue, <<{name}>>)), "
        "Leader = amqqueue:get_pid(Q), ra:stop_server(quorum_queues, Leader), "
        "ra:restart_server(quorum_queues, Leader)."
    )
    return shell_line("rabbitmqctl", "eval", erlang)


def set_policy(queue: Queue, code: Code, setting: str | None) -> str:
    if not queue.policy_is_known:
        return advice(f"change {setting} in the queue's policy, which could not be read")
    fix = PolicyFix(command("fix", queue, *["--only", code] * (code != "delivery-limit")))
    fix.setting = setting
    return fix
