from typing import Annotated, Literal

import typer

from sacctl.base.errors import BadUsage
from sacctl.base.text import counted
from sacctl.cli.terminal import run
from sacctl.host.programs import require_linux


def node(
    action: Annotated[
        Literal["stop", "kill", "start", "cut", "mend", "freeze", "thaw"],
        typer.Argument(help="What to do to the nodes."),
    ],
    numbers: Annotated[
        list[int] | None,
        typer.Argument(
            metavar="NUMBER", help="The nodes to act on, counted from 1.  [default: all]"
        ),
    ] = None,
) -> None:
    """Break or restore a sandbox's nodes. It waits until that is done.

    `cut` silences a node's links to the other nodes until `mend`, and its clients stay connected.
    `freeze` suspends it until `thaw`.

    \b
    Examples:
      sacctl node kill 2
      sacctl node start
      sacctl node cut 1
    """
    require_linux("a sandbox")
    from sacctl.drill.sandbox.run import order_nodes

    size = len(run(order_nodes("describe")).nodes)
    if not all(1 <= number <= size for number in numbers or []):
        cause = f"this sandbox has {counted(size, 'node')}"
        raise BadUsage(cause, "They are numbered from 1, in the order of SACCTL_URL.")
    if action == "cut" and size == 1:
        raise BadUsage("a single node has no links to cut", "Use `sacctl sandbox --nodes 3`.")
    run(order_nodes(action, *numbers or []))
