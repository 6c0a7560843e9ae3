import asyncio
import getpass
import socket
from typing import TYPE_CHECKING, Annotated

import typer

from sacctl.base.errors import AnswerIsNo
from sacctl.cli.connection import with_broker
from sacctl.cli.message_view import message_lines
from sacctl.cli.options import Json, QueueArgument, Yes, queue_name
from sacctl.cli.terminal import confirm, require_terminal, run, say, show, show_json
from sacctl.cli.visiting import Force, Held, Prefetch, planned, record_of, visiting
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import parked_name

if TYPE_CHECKING:
    from sacctl.status.logic.observation import Observation

ANSWER_PATIENCE = 120.0
"""Nobody else gets a message while the question is open."""


@with_broker
def park(
    broker: Broker,
    queue: QueueArgument = None,
    identity: Annotated[
        str | None,
        typer.Option(
            "--id", metavar="ID", help="Park the message only if it has this id, as peek shows it."
        ),
    ] = None,
    held: Held = None,
    reason: Annotated[
        str, typer.Option(help="Why it is parked. This is kept with the message.")
    ] = "parked by hand",
    prefetch: Prefetch = None,
    force: Force = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Move a queue's first message to QUEUE.parked. The others can then go on.

    \b
    Examples:
      sacctl park orders
      sacctl park orders --id 4711 --reason 'bad currency' --yes
      sacctl park orders --held account-17
    """
    from sacctl.messages.park import (
        doubt_about,
        is_held_up,
        park_head,
        require_expected,
        require_known,
    )

    name = queue_name(queue)
    parked_name(name)
    require_terminal(yes)

    def report(seen: "Observation", message: Delivery) -> None:
        lot = parked_name(seen.status.name)
        if as_json:
            show_json({"queue": lot, "parked": record_of(seen, message, "park")})
        else:
            show(f"Parked {message.label} in '{lot}'. `sacctl replay` sends it back.")

    async def park_held(key: str) -> None:
        from sacctl.cli.held_keys import HeldKeyRequest

        request = HeldKeyRequest(broker, name, key, prefetch, force, yes)
        visit, first = await request.park(identity, _ask, _operator(), reason)
        report(visit.observation, first.message)

    async def go() -> None:
        async with planned(broker, name, 1, prefetch, force, to_park=True) as plan:
            survey, visit, pointer = plan
            if pointer and identity is None and not is_held_up(visit):
                way = "Nothing was parked. To park the head all the same, give its --id."
                raise AnswerIsNo(
                    f"nothing shows that the head of '{visit.queue}' fails", way, *pointer
                )
            if yes and identity is None and not visit.is_empty:
                require_known(visit)
            async with visiting(survey, visit, False, yes) as head:
                if head is None:
                    raise AnswerIsNo(f"'{visit.queue}' is empty", "Nothing was parked.", *pointer)
                (message,), lot = head.messages, parked_name(visit.queue)
                for line in message_lines(message):
                    say(line)
                require_expected(visit, head, identity)
                if not yes:
                    await _ask(lot, doubt_about(visit) if identity is None else None)
                await park_head(survey, visit, head, _operator(), reason, say)
        report(visit.observation, message)

    run(go() if held is None else park_held(held))


async def _ask(lot: str, doubt: str | None) -> None:
    if doubt:
        say(f"warning: {doubt}")
    try:
        async with asyncio.timeout(ANSWER_PATIENCE):
            await confirm(f"Move it to '{lot}'?")
    except TimeoutError:
        raise AnswerIsNo("there was no answer", "Nothing was parked.") from None


def _operator() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()
