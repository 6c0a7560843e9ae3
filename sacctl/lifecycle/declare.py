"""Declare and bind a SAC queue or a partitioned group, or say how the existing one differs."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sacctl.base.errors import (
    BadUsage,
    BrokerError,
    CannotTell,
    Conflict,
    Missing,
    Refused,
    Unknown,
    WrongKind,
)
from sacctl.base.text import shell_line
from sacctl.broker.gateway import Gateway, declare_durable, declare_with, reaching
from sacctl.broker.locate import count_partitions
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import Finding
from sacctl.rabbit.hazards import hazards, meant_by
from sacctl.rabbit.queues import (
    DELIVERY_LIMIT,
    DISCONNECTED_TIMEOUT,
    HASH_EXCHANGE,
    NEVER_REACHED,
    PARTITIONS,
    QUORUM_ARGUMENTS,
    SAC,
    TYPE,
    Queue,
    Target,
    as_option,
    check_name,
    full_arguments,
    migration_advice,
    not_sac_error,
    refuse_stream,
    target_of,
)

Binding = tuple[str, str]
"""An exchange and a routing key."""
_SEPARATOR = re.compile(r"(?<!\\):")


@dataclass(frozen=True)
class Declaration:
    name: str
    type: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    bindings: list[str] = field(default_factory=list)
    """In the form that `--bind` takes."""
    partitions: int | None = None
    temporary: bool = False
    """Whether a group's exchange is deleted with its last queue."""
    dry_run: bool = False

    @property
    def options(self) -> list[str]:
        """This declaration as command-line options for `migrate`."""
        words = ["--type", self.type] if self.type else []
        for key, value in self.arguments.items():
            words += as_option(key, value)
        return words + (["--partitions", str(self.partitions)] if self.partitions else [])


@dataclass(frozen=True)
class Declared:
    target: Target
    type: str | None
    """None in a dry run that leaves the type to the vhost's default."""
    arguments: dict[str, Any]
    created: bool
    bindings: list[Binding]
    findings: list[Finding]


async def declare(broker: Broker, wanted: Declaration) -> Declared:
    if wanted.arguments.get(SAC, True) is not True:
        cause = f"--arg {SAC} can only be true, and not '{wanted.arguments[SAC]}'"
        raise BadUsage(cause, "Leave it out: sacctl sets it.")
    if wanted.type and wanted.arguments.get(TYPE, wanted.type) != wanted.type:
        raise BadUsage(f"--type and --arg {TYPE} disagree", "Give only --type.")
    asked_type = wanted.type or wanted.arguments.get(TYPE)
    if asked_type not in (None, "classic", "quorum"):
        raise BadUsage("a queue's type is classic or quorum", "Give one of those to --type.")
    async with reaching(broker, "sacctl declare") as gateway:
        limit = wanted.arguments.get(DELIVERY_LIMIT)
        if isinstance(limit, int) and limit < 0 and gateway.version < (4,):
            raise BadUsage(
                f"before RabbitMQ 4.0, {DELIVERY_LIMIT}={limit} drops a returned message",
                "Leave it out: sacctl sets a limit that is never reached.",
            )
        bindings = [await _binding(gateway, text) for text in wanted.bindings]
        target = await _target(gateway, wanted)
        extra = {SAC: True} | wanted.arguments
        if wanted.partitions:
            extra[PARTITIONS] = wanted.partitions
        existing = tuple([queue for queue in target.queues if await gateway.exists(queue)])
        # Existing queues go first, so that a difference is found before anything is made.
        read = await gateway.settings(existing) if existing else []
        # If the settings cannot be read, only the broker's check of a redeclare compares them.
        settings = [None if isinstance(each, Unknown) else each for each in read]
        for queue, actual in zip(existing, settings, strict=True):
            arguments = await _compare(gateway, wanted, queue, actual, asked_type, extra)
        if not existing:
            _refuse_misspellings(wanted.arguments)
            arguments = full_arguments(asked_type, extra)
        if not wanted.dry_run:
            if target.is_group:
                await _declare_hash_exchange(gateway, target.name, wanted.temporary)
            for queue in target.queues:
                if queue not in existing:
                    arguments = await _create(gateway, queue, asked_type, extra, target)
            await _bind(gateway, target, bindings)
    found = next(filter(None, settings), None)
    kind = (found and found.type) or arguments.get(TYPE)
    if not (kind or (wanted.dry_run and not existing)):
        kind = "quorum" if DELIVERY_LIMIT in arguments else "classic"
    found = found or Queue(target.name, broker.vhost, kind or "classic", arguments)
    findings = list(hazards(Behaviour(found, gateway.version)))
    return Declared(target, kind, arguments, len(existing) < len(target.queues), bindings, findings)


async def _binding(gateway: Gateway, text: str) -> Binding:
    """Parse a --bind value. Names may contain colons, so the existing exchanges decide."""
    possible = [each for each in _readings(text) if await gateway.has_exchange(each[0])]
    if not possible:
        names = " or ".join(f"'{exchange}'" for exchange, _ in _readings(text))
        cause = f"there is no exchange {names} to bind to"
        raise Missing(cause, "Declare the exchange first, or check --bind.")
    if len(possible) > 1:
        raise BadUsage(
            f"--bind '{text}' fits {len(possible)} exchanges, and nothing was changed",
            *(f"For '{each[0]}', write: --bind {shell_line(_spelt(*each))}" for each in possible),
        )
    return possible[0]


def _readings(text: str) -> list[Binding]:
    """The ways to read `text`: split at any unescaped colon, or all of it as the exchange."""
    found = []
    for end in [*(colon.start() for colon in _SEPARATOR.finditer(text)), len(text)]:
        exchange, key = text[:end].replace("\\:", ":"), text[end + 1 :]
        if exchange and max(len(exchange.encode()), len(key.encode())) <= 255:
            found.append((exchange, key.removeprefix("\\")))
        if key.startswith("\\") or "\\:" in text[:end]:
            break  # The user has said where the name ends.
    if not found:
        raise BadUsage(f"--bind '{text}' is not EXCHANGE[:KEY]", "Write it like shop:order.*")
    return found


def _spelt(exchange: str, key: str) -> str:
    """Write a binding for --bind so that it can be read in only one way."""
    escaped = exchange.replace(":", "\\:")
    if ":" in exchange:
        return f"{escaped}:{key}" if key else escaped
    return f"{exchange}:\\{key}"


def _refuse_misspellings(arguments: dict[str, Any]) -> None:
    for argument in arguments:
        if meant := meant_by(argument):
            raise BadUsage(
                f"RabbitMQ would ignore '{argument}', and a queue's arguments cannot be changed",
                f"Nothing was made. Did you mean '{meant}'?",
            )


async def _create(
    gateway: Gateway, queue: str, kind: str | None, extra: dict[str, Any], target: Target
) -> dict[str, Any]:
    try:
        return await declare_durable(gateway, queue, kind, extra)
    except Conflict as conflict:
        if target.is_group:
            with suppress(Conflict):  # A group that existed before keeps its exchange.
                async with gateway.channel() as channel:
                    await channel.delete_exchange(target.name, if_unused=True)
        raise BadUsage(f"RabbitMQ refuses: {conflict.cause}", "Check --arg and --type.") from None


async def _compare(
    gateway: Gateway,
    wanted: Declaration,
    queue: str,
    actual: Queue | None,
    kind: str | None,
    extra: dict[str, Any],
) -> dict[str, Any]:
    """Have the broker compare the queue by a redeclare, then check the arguments that it skips."""
    if actual and not actual.is_sac:
        refuse_stream(actual)
        raise not_sac_error(queue, (await gateway.sure_counts(queue)).consumers)
    if actual:
        # For an argument that the user did not give, use the queue's value and not our default.
        is_ours = actual.type != "quorum" or DISCONNECTED_TIMEOUT in actual.arguments
        is_ours = is_ours or actual.arguments.get(DELIVERY_LIMIT) == NEVER_REACHED
        own = {k: v for k, v in actual.arguments.items() if k in QUORUM_ARGUMENTS or not is_ours}
        if kind or actual.type == "quorum":
            own[TYPE] = kind or actual.type
        extra = {key: value for key, value in own.items() if key != TYPE} | extra
        arguments = own | extra
    else:
        arguments = full_arguments(kind, extra)
    try:
        await declare_with(gateway, queue, arguments)
    except Conflict as conflict:
        differences = (actual and _differences(actual, kind, extra)) or [conflict.cause]
    else:
        if not actual:
            return arguments
        unseen = extra if actual.is_read_over_amqp else {}
        has = unseen | actual.arguments | {TYPE: actual.type}
        # With relaxed checks, a quorum queue accepts a classic declare without comparing it.
        asked = extra | ({TYPE: kind} if kind else {})
        if all(has.get(key) == value for key, value in asked.items()):
            return {key: value for key, value in arguments.items() if has.get(key) == value}
        differences = _differences(actual, kind, extra)
    raise WrongKind(
        f"queue '{queue}' exists, and differs from what was asked for",
        *differences,
        "Nothing was changed.",
        migration_advice(wanted.name, *wanted.options),
    )


def _differences(actual: Queue, kind: str | None, asked: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)

    lines = [
        f"{key} is {shown(actual.arguments.get(key))}; asked for: {shown(asked.get(key))}"
        for key in sorted((asked.keys() | actual.arguments.keys()) - {TYPE, PARTITIONS})
        if actual.arguments.get(key) != asked.get(key)
    ]
    if actual.type != kind and (kind or not lines):
        lines.insert(0, f"{TYPE} is {actual.type}; asked for: {kind or 'the default of the vhost'}")
    if not actual.durable or actual.auto_delete:
        lines.insert(0, "it is not durable, or is auto-delete")
    return lines


async def _target(gateway: Gateway, wanted: Declaration) -> Target:
    name, asked = wanted.name, wanted.partitions
    target = target_of(name, asked)
    for queue in target.queues:
        check_name(queue)
    if await gateway.exists(name):
        if asked:
            cause = f"'{name}' is a single queue, and a group cannot share its name"
            raise WrongKind(cause, "Nothing was changed.", migration_advice(name, *wanted.options))
        return target
    found = await count_partitions(gateway, name)
    if found and found != asked:
        raise WrongKind(
            f"'{name}' is a group of {found} partitions, and nothing was changed",
            "Another number would move keys to other queues, past their messages that still wait.",
            f"To keep it as it is, give --partitions {found}.",
            migration_advice(name, *wanted.options),
        )
    if asked:
        await _require_stable_hash(gateway)
    return target


async def _require_stable_hash(gateway: Gateway) -> None:
    if not Behaviour(Queue("", gateway.vhost), gateway.version).khepri_moves_keys:
        return
    try:
        unstable = await (await gateway.api()).uses_khepri()
    except BrokerError as error:
        raise CannotTell(
            "cannot tell whether this broker keeps a key on its partition across restarts",
            f"That needs its feature flags, but {error.cause}.",
        ) from None
    if unstable:
        raise Refused(
            "with the Khepri store, RabbitMQ before 4.3 can move keys to other partitions",
            "Nothing was changed. A new 4.2 broker has that store unless it is told otherwise.",
            "Upgrade to 4.3, or use a single queue with `sacctl consume --parallel`.",
            "To start a new 4.2 broker without Khepri, see: sacctl docs partitions",
        )


async def _declare_hash_exchange(gateway: Gateway, name: str, temporary: bool) -> None:
    try:
        async with gateway.channel() as channel:
            await channel.declare_exchange(name, HASH_EXCHANGE, durable=True, auto_delete=temporary)
    except Refused as refusal:
        if "exchange type" in refusal.cause:
            raise Refused(
                f"this broker has no {HASH_EXCHANGE} exchange, which partitions need",
                "Run on every node: rabbitmq-plugins enable rabbitmq_sharding",
            ) from None
        if isinstance(refusal, Conflict):
            cause = f"an exchange '{name}' exists, and is not a durable {HASH_EXCHANGE} one"
            raise WrongKind(cause, "Nothing was changed. Choose another name.") from None
        raise


async def _bind(gateway: Gateway, target: Target, bindings: list[Binding]) -> None:
    async with gateway.channel() as channel:
        if target.is_group:
            for queue in target.queues:
                await channel.bind(queue, target.name, "")
        for exchange, key in bindings:
            bind = channel.bind_exchange if target.is_group else channel.bind
            await bind(target.name, exchange, key)
