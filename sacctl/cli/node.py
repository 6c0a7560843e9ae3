from typing import Literal

from sacctl.base.errors import BadUsage
from sacctl.base.options import REQUIRED, argument
from sacctl.base.text import counted
from sacctl.cli.terminal import run
from sacctl.host.programs import require_linux


def node(
    action: Literal["stop", "kill", "start", "cut", "mend", "freeze", "thaw"] = argument(
        REQUIRED, "ACTION", "What to do to the nodes."
    ),
    numbers: tuple[int, ...] = argument(
        (), "NUMBER", "The nodes to act on, counted from 1.  [default: all]"
    ),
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
    if not all(1 <= number <= size for number in numbers):
        cause = f"this sandbox has {counted(size, 'node')}"
        raise BadUsage(cause, "They are numbered from 1, in the order of SACCTL_URL.")
    if action == "cut" and size == 1:
        raise BadUsage("a single node has no links to cut", "Use `sacctl sandbox --nodes 3`.")
    run(order_nodes(action, *numbers))
