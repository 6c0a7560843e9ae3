from typing import Annotated, Literal

import typer

from sacctl.cli.terminal import run


def node(
    action: Annotated[Literal["stop", "kill", "start"], typer.Argument(help="What to do.")],
    numbers: Annotated[
        list[int] | None, typer.Argument(metavar="[NUMBER]...", help="From 1.  [default: all]")
    ] = None,
) -> None:
    """Inside a sandbox: stop, kill or start its nodes, and wait until that is done.

    \b
    Examples:
      sacctl node kill 2
      sacctl node start
    """
    from sacctl.ops.sandbox import order_nodes

    run(order_nodes(action, *numbers or []))
