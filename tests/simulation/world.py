"""Runs sacctl's real commands and workers against a simulated broker, in one process.

Nothing above the socket is replaced: commands speak AMQP through pika, and ask the API for JSON.
"""

import asyncio
import contextvars
import io
import json
import os
import pkgutil
import random
import secrets
import shlex
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from importlib import import_module
from itertools import count
from unittest import mock
from urllib.parse import unquote, urlsplit

import requests
import typer

import sacctl
from sacctl.base.errors import SacctlError
from sacctl.broker import http
from sacctl.cli.main import build_app
from sacctl.host import clock, loop
from sacctl.rabbit.endpoints import Choices, resolve
from tests.simulation.loop import LATENCY, Transport, VirtualLoop
from tests.simulation.rabbit.amqp import Connection
from tests.simulation.rabbit.api import Api
from tests.simulation.rabbit.line import V43
from tests.simulation.rabbit.node import Node

LONGEST_RUN = 900
"""A command that takes more virtual seconds than this hangs."""
API_LATENCY = 0.06
KILLED = -9
EPOCH = 1_800_000_000
_process = contextvars.ContextVar("process", default=None)


class Interference:
    """Stands between one process and the broker. This one lets everything through."""

    def on_method(self, process, channel, method, carry_out):
        carry_out()

    async def on_http(self, process, method, path, carry_out):
        return carry_out()

    def on_question(self):
        """Called when the command asks whether to go on. The answer is always yes."""


@dataclass(eq=False)
class Process:
    world: "World"
    interference: Interference = field(default_factory=Interference)
    transports: list = field(default_factory=list)
    tasks: set = field(default_factory=set)
    is_dead: bool = False

    def start(self, coroutine):
        context = contextvars.Context()
        context.run(_process.set, self)
        return context.run(self.world.loop.create_task, coroutine)

    def kill(self):
        """What it has sent still arrives. Its clean-up runs, but reaches nothing."""
        self.is_dead = True
        for transport in self.transports:
            transport.abort()
        for task in list(self.tasks):
            task.cancel()


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def json(self):
        return json.loads(self.stdout)


class _Killed(BaseException):
    pass


class World:
    def __init__(self, version=V43, seed=0, **settings):
        """`seed` chooses the phases of the statistics, and all random names."""
        self.chance, self.loop = random.Random(seed), VirtualLoop(self._connect)
        self.node = Node(self.loop, self.chance, version, **settings)
        self.api = Api(self.node, lambda moment: EPOCH + moment)
        self.ports, self.processes, self._bugs = count(40000), [], []
        self.loop.set_task_factory(self._new_task)
        self.loop.set_exception_handler(self._on_bug)
        self._patches = ExitStack()
        names = random.Random(seed)
        for original, stand_in in [
            (http.fetch, self._fetch),
            (loop.run, self._run_operation),
            (loop.in_thread, self._in_thread),
            (loop.on_stop_signal, lambda callback: None),
            (clock.clock, self.loop.time),
            (clock.unix_time, lambda: EPOCH + self.loop.time()),
        ]:
            for module, name in _places_of(original):
                self.patch(module, name, stand_in)
        self.patch(secrets, "token_hex", lambda size: names.randbytes(size).hex())
        self.patch(random, "uniform", names.uniform)

    def patch(self, owner, name, stand_in):
        self._patches.enter_context(mock.patch.object(owner, name, stand_in))

    def close(self):
        try:
            for process in self.processes:
                process.kill()
            while any(process.tasks for process in self.processes):
                self.wait(0.01)
                for process in self.processes:
                    process.kill()
        finally:
            self._patches.close()
            self.loop.close()

    def broker(self, user="guest"):
        return resolve(Choices(url=(f"amqp://{user}:guest@127.0.0.1:5672/%2F",)), Choices())

    def new_process(self, interference=None):
        self.processes.append(Process(self, interference or Interference()))
        return self.processes[-1]

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        self._raise_bugs()

    def until(self, condition, patience=120):
        deadline = self.loop.time() + patience
        while not condition():
            assert self.loop.time() < deadline, f"not true within {patience} s"
            self.wait(0.1)

    def run(self, command, code=0, interference=None, user="guest", on_question=None):
        """Type a command, without its first word. A `code` of None accepts any exit code."""
        words, began = shlex.split(command), self.loop.time()
        self._foreground = self.new_process(interference)
        if on_question:
            self._foreground.interference.on_question = on_question
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
        terminal = mock.Mock(isatty=lambda: True)
        environment = {"SACCTL_URL": self.broker(user).nodes[0].amqp_url("/")}
        with (
            redirect_stdout(out),
            redirect_stderr(err),
            mock.patch.object(sys, "stdin", terminal),
            mock.patch.dict(os.environ, environment, clear=True),
        ):
            try:
                ended = _command(words[0]).main(words, "sacctl", standalone_mode=False) or 0
            except SacctlError as error:
                print(error.cause, *error.advice, sep="\n", file=sys.stderr)
                ended = error.exit_code
            except _Killed:
                ended = KILLED
        self._foreground.kill()
        self.wait(10 * LATENCY)
        said = (each.buffer.getvalue().decode() for each in (out, err))
        result = Result(ended, *said, self.loop.time() - began)
        assert code in (None, ended), f"exit {ended}\n{result.stdout}{result.stderr}"
        return result

    def call(self, coroutine):
        """Run a coroutine as a process of its own."""
        self._foreground = self.new_process()
        return self._run_operation(coroutine)

    def _run_operation(self, coroutine):
        process = self._foreground
        task = process.start(coroutine)
        self.loop.run_until_complete(asyncio.wait([task], timeout=LONGEST_RUN))
        self._raise_bugs()
        if process.is_dead:
            with suppress(asyncio.CancelledError):
                task.done() and task.exception()
            raise _Killed
        if not task.done():
            task.print_stack(file=sys.__stderr__)
            raise AssertionError("the command hangs")
        return task.result()

    def _new_task(self, event_loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=event_loop, **options)
        if process := _process.get():
            process.tasks.add(task)
            task.add_done_callback(process.tasks.discard)
        return task

    def _on_bug(self, _, context):
        error, process = context.get("exception"), _process.get()
        is_unread = "never retrieved" in context["message"] and isinstance(error, SacctlError)
        if error and not is_unread and not (process and process.is_dead):
            self._bugs.append(error)

    def _raise_bugs(self):
        if self._bugs:
            raise AssertionError("an exception escaped into the event loop") from self._bugs.pop()

    def _connect(self, protocol):
        process, port = _process.get(), next(self.ports)
        if process.is_dead:
            raise asyncio.CancelledError
        connection = Connection(
            self.node,
            port,
            lambda data: transport.down.write(data),
            lambda: transport.down.write(None),
            lambda *request: process.interference.on_method(process, *request),
        )
        transport = Transport(self.loop, protocol, port, connection.receive, connection.close)
        process.transports.append(transport)
        return transport

    async def _fetch(self, session, method, url, **options):
        process, user = _process.get(), self.node.users[options["auth"].username.decode()]
        path = [unquote(part) for part in urlsplit(url).path.split("/")[2:]]
        if process.is_dead:
            raise asyncio.CancelledError

        def carry_out():
            return self.api.answer(user, method, path, options["params"], options["json"])

        try:
            async with asyncio.timeout(options["timeout"]):
                await asyncio.sleep(API_LATENCY)
                status, body = await process.interference.on_http(process, method, path, carry_out)
        except TimeoutError as silence:
            raise requests.ReadTimeout from silence
        response = requests.Response()
        response.status_code, response.elapsed = status, timedelta(seconds=API_LATENCY)
        response.encoding = "utf-8"
        response._content = b"" if body is None else json.dumps(body).encode()
        return response

    async def _in_thread(self, function, *args):
        if function is not os.read:
            return function(*args)
        _process.get().interference.on_question()
        return b"y\n"


@cache
def _command(verb):
    return typer.main.get_command(build_app((verb,)))


@cache
def _places_of(original):
    """Each module of sacctl that has this object, and under which name."""
    found = pkgutil.walk_packages(sacctl.__path__, "sacctl.")
    modules = [import_module(each.name) for each in found if each.name != "sacctl.__main__"]
    return [(m, name) for m in modules for name, value in vars(m).items() if value is original]
