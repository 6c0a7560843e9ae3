import os
from pathlib import Path

import typer

from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.cli.terminal import run, say
from sacctl.host.config import read_text
from sacctl.host.programs import require_linux


def sandbox(
    ctx: typer.Context,
    nodes: int = option(1, "Start one node, or a cluster of three.", metavar="1|3"),
    broker_config: str | None = option(
        None, "Add this file's lines to each node's rabbitmq.conf.", metavar="FILE"
    ),
) -> int:
    """Start a private, throwaway RabbitMQ. It lasts as long as `-- COMMAND`, or your shell.

    \b
    Examples:
      sacctl sandbox
      sacctl sandbox --nodes 3 -- sacctl drill --type quorum
    """
    require_linux("a sandbox")
    from sacctl.drill.sandbox import run as operation

    if nodes not in (1, 3):
        raise BadUsage(f"a sandbox cannot have {nodes} nodes", "Give --nodes 1 or --nodes 3.")
    command = ctx.meta.get("command") or [os.environ.get("SHELL") or "/bin/sh"]
    extra = read_text(Path(broker_config), "broker config") if broker_config else ""
    return run(operation.sandbox(command, nodes, extra, lambda line: say(f"sandbox: {line}")))
