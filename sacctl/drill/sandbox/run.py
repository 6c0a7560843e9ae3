"""Runs one command against a throwaway broker, and takes orders to stop or cut off its nodes."""

import asyncio
import ctypes
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from sacctl.base.errors import BadUsage, BrokerError, SacctlError, Unreachable
from sacctl.base.text import Say, counted
from sacctl.broker.gateway import reaching
from sacctl.broker.management import PATIENCE
from sacctl.drill.sandbox.nodes import Cluster, Ports, SandboxNode, find_rabbitmq
from sacctl.host.clock import monotonic
from sacctl.host.loop import on_stop_signal, start, unless
from sacctl.host.processes import Child, Processes
from sacctl.host.programs import find_program
from sacctl.rabbit.endpoints import Choices, resolve

FOLDER_VARIABLE = "SACCTL_SANDBOX"
BOOT_TIMEOUT = 300.0
"""As long as RabbitMQ lets a node wait for its peers. A crash is reported without this wait."""
JOIN_TIMEOUT = 20.0
FRESH_STARTS = 2
_PR_SET_CHILD_SUBREAPER = 36
_KEPT_VARIABLES = "SACCTL_QUEUE", "SACCTL_HOST_NAME"

NodeAction = Literal["describe", "stop", "kill", "start", "cut", "mend", "freeze", "thaw"]


class _Order(msgspec.Struct):
    action: NodeAction
    nodes: list[int]


class Description(msgspec.Struct):
    nodes: list[str]
    ports: list[int]
    failure: list[str] = []


async def sandbox(command: list[str], size: int, extra_config: str, say: Say) -> int:
    """Run `command` against a new cluster, and return its exit code."""
    find_program(command[0])
    find_rabbitmq()
    # What the command leaves running becomes our child, so that we can end it.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = Path(tempfile.mkdtemp(prefix="sacctl-sandbox-"))
    processes, ports = Processes(str(folder)), Ports()
    try:
        cluster = Cluster(processes, ports, folder, size, extra_config)
        say(f"starting RabbitMQ ({counted(size, 'node')})")
        await cluster.start_network()
        version = await _form(cluster, say)
        environment = _environment(cluster)
        with _order_socket(str(folder)) as path:
            await asyncio.start_unix_server(partial(_take_order, cluster), path)
        where = ", ".join(str(node.port) for node in cluster.nodes)
        say(
            f"RabbitMQ {version} is up on 127.0.0.1, port {where}; "
            "it is removed when the command or shell ends"
        )
        child = processes.spawn(command, environment, {})
        processes.guard(child)
        on_stop_signal(lambda number: _pass_on(child, number))
        status = await child.wait()
        return status if status >= 0 else 128 - status
    finally:
        on_stop_signal(lambda _: None)
        await _clear_away(processes)
        ports.close()
        shutil.rmtree(folder, ignore_errors=True)


def _pass_on(child: Child, number: int) -> None:
    with suppress(OSError), open("/dev/tty") as terminal:
        if number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return  # The terminal has sent its Ctrl-C to the command too.
    child.signal(number)
    if number != signal.SIGINT:
        # An interactive shell ignores SIGTERM.
        asyncio.get_running_loop().call_later(30, child.signal, signal.SIGKILL)


async def _clear_away(processes: Processes) -> None:
    processes.dismiss_guardian()
    deadline = monotonic() + 10
    while (left := psutil.Process().children(recursive=True)) and monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        await asyncio.sleep(0.02)


def _environment(cluster: Cluster) -> dict[str, str]:
    """The command's environment, without the user's settings that would point at another broker."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SACCTL_") or name in _KEPT_VARIABLES
    }
    return kept | {
        "SACCTL_URL": ",".join(node.url for node in cluster.nodes),
        "SACCTL_API": ",".join(node.api for node in cluster.nodes),
        FOLDER_VARIABLE: str(cluster.folder),
        "PATH": f"{cluster.write_tools()}{os.pathsep}{kept.get('PATH', os.defpath)}",
    }


async def _form(cluster: Cluster, say: Say) -> str:
    """Boot the cluster, with retries: on a busy machine, nodes can crash or miss each other."""
    for _ in range(FRESH_STARTS if len(cluster.nodes) > 1 else 0):
        with suppress(Unreachable):  # The last try reports a failure that persists.
            if version := await _try_to_form(cluster):
                return version
        say("the nodes have not formed a cluster, so they start afresh")
        for node in cluster.nodes:
            await node.wipe()
    return await _start(cluster, cluster.nodes)


async def _try_to_form(cluster: Cluster) -> str | None:
    async def until_overdue() -> None:
        while not all(node.has_booted for node in cluster.nodes):
            await asyncio.sleep(0.5)
        await asyncio.sleep(JOIN_TIMEOUT)
        overdue.set()

    overdue = asyncio.Event()
    timer = start(until_overdue())
    try:
        return await unless(overdue, _start(cluster, cluster.nodes))
    finally:
        timer.cancel()


async def _start(cluster: Cluster, nodes: list[SandboxNode]) -> str:
    for node in nodes:
        node.signal(signal.SIGCONT)
        if not node.running:
            node.start()
    deadline = monotonic() + BOOT_TIMEOUT
    waiting, version = list(nodes), ""
    # 3.10 nodes that boot together can crash on each other's feature flags.
    second_tries = 2 * (len(cluster.nodes) - 1)
    while waiting:
        for node in nodes:
            if not node.running and second_tries:
                second_tries -= 1
                node.start()
                waiting.append(node)
            if not node.running or (node in waiting and monotonic() > deadline):
                raise Unreachable("the sandbox's RabbitMQ did not start", *node.last_words())
        if found := await _version_if_ready(cluster, waiting[0]):
            waiting, version = waiting[1:], found
        else:
            await asyncio.sleep(0.1)
    return version


async def _version_if_ready(cluster: Cluster, node: SandboxNode) -> str | None:
    # Until the node says that it listens, its ports could be someone else's.
    if not node.has_booted:
        return None
    broker = resolve(Choices(url=(node.url,), api=(node.api,)), Choices())
    try:
        async with reaching(broker, "sacctl sandbox") as gateway:
            management = gateway.management(PATIENCE)
        overview = await management.overview()
        joined = await management.node_count() == len(cluster.nodes)
    except BrokerError:
        return None
    return ".".join(map(str, overview.version)) if joined else None


@contextmanager
def _order_socket(folder: str) -> Iterator[str]:
    """Yield a short path to the socket in `folder`, as a socket's path is at most 107 bytes."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/orders"
    finally:
        os.close(descriptor)


async def _take_order(
    cluster: Cluster, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    reply = Description([n.name for n in cluster.nodes], [n.port for n in cluster.nodes])
    try:
        order = msgspec.json.decode(await reader.readline(), type=_Order)
        nodes = [cluster.nodes[number - 1] for number in order.nodes] or cluster.nodes
        await _act(cluster, order.action, nodes)
    except SacctlError as error:
        reply.failure = [error.cause, *error.advice]
    except (ValueError, IndexError, OSError) as error:
        reply.failure = [str(error)]
    writer.write(msgspec.json.encode(reply))
    writer.close()


async def _act(cluster: Cluster, action: NodeAction, nodes: list[SandboxNode]) -> None:
    match action:
        case "start":
            await _start(cluster, nodes)
        case "stop":
            await asyncio.gather(*(node.stop() for node in nodes))
        case "kill":
            await asyncio.gather(*(node.kill() for node in nodes))
        case "cut":
            cluster.network.cut(node.distribution_port for node in nodes)
        case "mend":
            cluster.network.mend(node.distribution_port for node in nodes)
        case "freeze" | "thaw":
            for node in nodes:
                node.signal(signal.SIGSTOP if action == "freeze" else signal.SIGCONT)


async def order_nodes(action: NodeAction, *numbers: int) -> Description:
    """From inside a sandbox: act on the numbered nodes, or on all, and wait until it is done."""
    try:
        with _order_socket(os.environ[FOLDER_VARIABLE]) as path:
            reader, writer = await asyncio.open_unix_connection(path)
    except (KeyError, OSError):
        raise BadUsage("this works only inside a sandbox", "Start one: sacctl sandbox") from None
    writer.write(msgspec.json.encode(_Order(action, list(numbers))) + b"\n")
    answer = await reader.read()
    writer.close()
    if not answer:
        raise Unreachable("the sandbox has ended")
    reply = msgspec.json.decode(answer, type=Description)
    if reply.failure:
        raise Unreachable(*reply.failure)
    return reply
