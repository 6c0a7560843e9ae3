"""Runs asyncio so that an error in any task ends the program. Also signals and ways to wait."""

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_background: set["asyncio.Task[Any]"] = set()


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run `main`. The first stop signal cancels it, unless it has set its own signal handlers.

    Those stay installed after the loop ends, and do nothing, so that no signal disturbs the exit.
    """
    raised: list[BaseException] = []
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    ours: dict[signal.Signals, object] = {}

    async def guarded() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def end_with(error: BaseException | None) -> None:
            if error is not None and not raised:
                raised.append(error)
                task.cancel()

        loop.set_exception_handler(lambda _, context: end_with(context.get("exception")))
        on_stop_signal(lambda number: end_with(Interrupted(number)))
        ours.update((number, signal.getsignal(number)) for number in STOP_SIGNALS)
        return await main

    try:
        result = asyncio.run(guarded())
    except asyncio.CancelledError:
        raise raised[0] from raised[0].__cause__
    finally:
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, before[number])
    if raised:
        raise raised[0]
    return result


def on_stop_signal(callback: Callable[[int], None]) -> None:
    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            on_signal(number, partial(callback, number))


def on_signal(number: int, callback: Callable[[], None]) -> None:
    """Call back on a signal. asyncio's own handler can miss one when many children end at once."""
    loop, (reader, writer) = asyncio.get_running_loop(), _wakeup_pipe()
    loop.add_reader(reader, os.read, reader, 4096)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(callback))


@cache
def _wakeup_pipe() -> tuple[int, int]:
    """Wakes the loop on a signal. asyncio's own is closed while signals can still write to it."""
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def start(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Start a task that nobody awaits. If it raises, the program ends with that error."""

    def finished(task: "asyncio.Task[T]") -> None:
        _background.discard(task)
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler({"message": "task failed", "exception": error})

    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(finished)
    return task


async def unless(event: asyncio.Event, work: Awaitable[T]) -> T | None:
    """The result of `work`, or None if `event` comes first and cancels it."""
    task, waiter = asyncio.ensure_future(work), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([task, waiter], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiter.cancel()
        if task.cancel():
            await asyncio.wait([task])
    return None if task.cancelled() else task.result()


async def within(seconds: float, work: Awaitable[object]) -> bool:
    """Wait for `work`, but cancel it after that many seconds. True if it has finished."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work
        return True
    return False


async def together(first: Awaitable[T], second: Awaitable[U]) -> tuple[T, U]:
    """Await both and return their results. Unlike in `gather`, a failure cancels the other."""
    tasks = asyncio.ensure_future(first), asyncio.ensure_future(second)
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Like asyncio.to_thread, but a call that is still blocked does not delay the exit."""
    outcome: Future[T] = Future()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function(*args))
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(outcome)
