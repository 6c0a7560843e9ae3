from typing import Annotated, Literal

import typer

from sacctl.cli.terminal import run
from sacctl.core.errors import BadUsage
from sacctl.core.text import counted


def node(
    action: Annotated[Literal["stop", "kill", "start"], typer.Argument(help="What to do.")],
    numbers: Annotated[
        list[int] | None, typer.Argument(metavar="NUMBER", help="From 1.  [default: all]")
    ] = None,
) -> None:
    """Stop, kill or start a sandbox's nodes. It waits until that is done.

    \b
    Examples:
      sacctl node kill 2
      sacctl node start
    """
    from sacctl.ops.sandbox import order_nodes

    size = run(order_nodes("describe")).size
    if not all(1 <= number <= size for number in numbers or []):
        cause = f"this sandbox has {counted(size, 'node')}"
        raise BadUsage(cause, "They are numbered from 1, in the order of SACCTL_URL.")
    run(order_nodes(action, *numbers or []))
