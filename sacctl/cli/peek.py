from typing import TYPE_CHECKING, Annotated

import typer

from sacctl.base.text import counted
from sacctl.cli.connection import with_broker
from sacctl.cli.message_view import message_lines
from sacctl.cli.options import Json, QueueArgument, Yes, at_most_one, queue_name
from sacctl.cli.terminal import confirm, require_terminal, run, say, show, show_json
from sacctl.cli.visiting import Force, Held, Prefetch, planned, record_of, visiting
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.messages import Delivery

if TYPE_CHECKING:
    from sacctl.messages.visit import Visit
    from sacctl.status.survey import Survey


@with_broker
def peek(
    broker: Broker,
    queue: QueueArgument = None,
    count: Annotated[int, typer.Option(min=1, max=1000, help="Show up to this many messages.")] = 1,
    held: Held = None,
    prefetch: Prefetch = None,
    force: Force = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Show the first messages of a queue. The queue keeps them, in their order.

    \b
    Examples:
      sacctl peek orders
      sacctl peek orders --force --yes --json
      sacctl peek orders --held account-17
      sacctl peek orders.dead --count 20
    """
    from sacctl.cli.next_steps import next_steps

    at_most_one(held=held is not None, count=count > 1)
    require_terminal(yes)

    async def look_at_key(key: str) -> None:
        from sacctl.cli.held_keys import HeldKeyRequest, first_lines, way_to_park

        request = HeldKeyRequest(broker, queue_name(queue), key, prefetch, force, yes)
        visit, first = await request.peek()
        if as_json:
            show_json({"messages": [record_of(visit.observation, first.message, "peek")]})
        else:
            for line in *first_lines(first), "", *way_to_park(visit, first):
                show(line)

    async def go() -> None:
        name = queue_name(queue)
        async with planned(broker, name, count, prefetch, force, to_park=False) as plan:
            survey, visit, pointer = plan
            messages = await _look(survey, visit, yes)
        # Print only after the visit, so that a slow reader of stdout cannot make us keep the role.
        if 0 < len(messages) == visit.prefetch < count:
            say(f"only {visit.prefetch} can be taken without a risk to this quorum queue's order")
        if as_json:
            show_json(
                {"messages": [record_of(visit.observation, each, "peek") for each in messages]}
            )
        elif messages:
            lines = [line for each in messages for line in (*message_lines(each), "")]
            for line in *lines, *next_steps(visit, messages):
                show(line)
        else:
            show(f"'{visit.queue}' is empty.")
        for line in pointer:
            (say if as_json else show)(line)

    run(go() if held is None else look_at_key(held))


async def _look(survey: "Survey", visit: "Visit", yes: bool) -> list[Delivery]:
    from sacctl.messages.plain_queue import read_head

    if not visit.is_plain:
        async with visiting(survey, visit, True, yes) as head:
            return head.messages if head else []
    if visit.is_empty and visit.observation.evidence.live:
        return []
    most = counted(visit.prefetch, "message") if visit.prefetch else "all messages"
    say(f"Plan: take up to {most} from '{visit.queue}', and give them back in their order.")
    if not yes:
        await confirm("Go on?")
    return await read_head(survey.broker, visit)
