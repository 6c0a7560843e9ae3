from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON, QUEUE, YES, at_most_one, queue_name
from sacctl.cli.terminal import asking_unless, run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.returns import LARGEST_PREFETCH

PREFETCH: int | None = option(
    None,
    "The prefetch of the queue's consumers. Give it if sacctl asks for it.",
    min=1,
    max=LARGEST_PREFETCH,
)
FORCE = option(False, "Close the connections of consumers that will not step aside.")
HELD: str | None = option(
    None, "Take this key's first held message, in place of the queue's first.", metavar="KEY"
)


@with_broker
def peek(
    broker: Broker,
    queue: str | None = QUEUE,
    count: int = option(1, "Show up to this many messages.", min=1, max=1000),
    held: str | None = HELD,
    prefetch: int | None = PREFETCH,
    force: bool = FORCE,
    yes: bool = YES,
    as_json: bool = JSON,
) -> None:
    """Show the first messages of a queue. The queue keeps them, in their order.

    \b
    Examples:
      sacctl peek orders
      sacctl peek orders --force --yes --json
      sacctl peek orders --held account-17
      sacctl peek orders.dead --count 20
    """
    from sacctl.cli.message_view import message_lines, next_steps, record_of
    from sacctl.messages.peek import peek_at_head
    from sacctl.messages.visit import VisitRequest

    at_most_one(held=held is not None, count=count > 1)
    request = VisitRequest(say, asking_unless(yes), broker, queue_name(queue), prefetch, force)
    # Print only after the visit, so that a slow reader of stdout cannot make us keep the role.
    if held is not None:
        from sacctl.messages.held_key import peek_at_key

        found, first = run(peek_at_key(request, held))
        if as_json:
            show_json({"messages": [record_of(found.observation, first.message, "peek")]})
        else:
            park = command("park", found.queue, f"--held={held}", f"--id={first.message.identity}")
            way = "", f"To skip {first.message.label}, and no other:", f"  {park}"
            show(*message_lines(first.message, first.count), *way)
        return
    visit, messages, hint = run(peek_at_head(request, count))
    if visit.is_plain and 0 < len(messages) == visit.prefetch < count:
        say(f"only {visit.prefetch} can be taken without a risk to this quorum queue's order")
    if as_json:
        show_json({"messages": [record_of(visit.observation, each, "peek") for each in messages]})
        say(*hint)
    elif messages:
        lines = [line for each in messages for line in (*message_lines(each), "")]
        show(*lines, *next_steps(visit, messages), *hint)
    else:
        show(f"'{visit.queue}' is empty.", *hint)
