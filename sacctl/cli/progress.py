"""A progress bar on stderr, where that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sacctl.cli.terminal import console


@contextmanager
def progress(title: str) -> Iterator[Callable[[int | None], None]]:
    """Yield a function that takes how many are left. The highest count so far is the total."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task, most = bar.add_task("", total=None, visible=False), 0

        def update(left: int | None) -> None:
            nonlocal most
            if left is not None:
                most = max(most, left)
                bar.update(task, total=most, completed=most - left, visible=True)

        yield update
