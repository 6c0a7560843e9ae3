"""Follows a page of the manual as its reader would, in one shell.

A block whose first line is `# NAME.py`, or the like, is saved as that file. In a `console` block,
each `$` line is typed, and the lines below it have to appear. `...` stands for any others.
"""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import psutil

from tests.integration.harness.network import free_port
from tests.integration.harness.waiting import eventually

PORTS = "8080", "9419", "9420"
QUESTION = "[y/N] "
ONLY_READS = re.compile(r"(sacctl (status|check)|curl|cat|jq)\b")
SHOWS_FAILURE = re.compile(r"sacctl: |BROKEN|SAC (WARNING|CRITICAL)")
VARIES = re.compile(
    "|".join(
        [
            r"\d{4}-\d\d-\d\d[ T][\d:.]+|\d\d:\d\d:[\d.]+",
            r"[\d.,]+ m?s\b|[\d.,]+/s|RabbitMQ [\d.]+",
            r"(?<=attempt )\d+|(?<=port )\d+|(?<=127\.0\.0\.1:)\d+",
            r"[0-9a-f]{8}(?=-\d+')|\d+(?= +127\.)|\b\d-\d$",  # Ids, pids and partitions.
        ]
    )
)


@dataclass
class Command:
    line: str
    output: list[str]


def steps_of(text):
    """Each is a `Command`, or a file's name and content."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        if named := re.match(r"# ([\w-]+\.\w+)\n", block):
            yield named[1], block
        elif language == "console":
            for line, output in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                yield Command(line, [each for each in output.splitlines() if each.strip()])


def pattern_of(line, is_of_drill):
    """It allows for other times, rates and addresses, and for other widths of columns."""
    if is_of_drill:  # Any count but 0 may differ, and a crash may or may not bring a repeat.
        line = re.sub(r"\b[1-9][\d,]*\b|0(?= repeated)|(?<=failover)s?$", "...", line)
    parts = re.split(r"\s*\.\.\.\s*", VARIES.sub("...", line.strip()))
    literal = (" +".join(map(re.escape, part.split())) for part in parts)
    return re.compile("^ *" + ".*".join(literal) + " *$", re.MULTILINE)


class Reader:
    def __init__(self, env, folder, vhost="/"):
        self._folder, self._vhost, self._numbers = folder, vhost, count()
        self._ports = {port: str(free_port()) for port in PORTS}
        # Commands come through a pipe, so that stdin can be a terminal on which to answer.
        typed, self._screen = folder / ".typed", folder / ".screen"
        os.mkfifo(typed)
        self._typed = os.open(typed, os.O_RDWR)
        self._keyboard, terminal = os.openpty()
        shell = folder / ".shell"  # It is also the one that `sacctl sandbox` opens.
        shell.write_text(f"#!/bin/sh\nexec bash {typed}\n")
        shell.chmod(0o700)
        with self._screen.open("ab") as screen:
            self._shell = subprocess.Popen(
                [shell],
                env=env | {"SHELL": str(shell), "SACCTL_HOST_NAME": "app-1"},
                cwd=folder,
                stdin=terminal,
                stdout=screen,
                stderr=screen,
                start_new_session=True,
            )
        os.close(terminal)

    def follow(self, text):
        for step in steps_of(text):
            if isinstance(step, Command):
                self._expect(step)
            else:
                (self._folder / step[0]).write_text(self._for_this_machine(step[1]))

    def type(self, line):
        """Returns the exit code, and where on the screen the output begins."""
        start, mark, answered = self._screen.stat().st_size, f"[{next(self._numbers)} ended: ", 0
        os.write(self._typed, f'{self._for_this_machine(line)}\necho "{mark}$?]"\n'.encode())

        def exit_code():
            nonlocal answered
            shown = self.shown_since(start)
            if shown.count(QUESTION) > answered:
                answered += 1
                os.write(self._keyboard, b"y\n")
            assert self._shell.poll() is None, shown
            return re.search(re.escape(mark) + r"(\d+)", shown)

        return int(eventually(exit_code, 200)[1]), start

    def shown_since(self, start):
        shown = self._screen.read_bytes()[start:].decode(errors="replace")
        for port, ours in self._ports.items():
            shown = re.sub(rf"\b{ours}\b", port, shown)
        shown = re.sub(rf" --vhost {self._vhost}| \([\d.,]+/s in.*?\)", "", shown)
        return shown.replace(self._vhost, "/").replace(QUESTION, QUESTION + "y\n")

    def _expect(self, command):
        patterns = {line: pattern_of(line, "drill" in command.line) for line in command.output}
        should_fail = any(map(SHOWS_FAILURE.match, command.output))
        code, start = self.type(command.line)

        def missing():
            shown = self.shown_since(start)
            return [line for line, pattern in patterns.items() if not pattern.search(shown)]

        def is_as_shown():
            nonlocal code, start
            if ONLY_READS.match(command.line) and (missing() or bool(code) != should_fail):
                code, start = self.type(command.line)
            return not missing() and bool(code) == should_fail

        with suppress(AssertionError):  # The next line says more.
            eventually(is_as_shown)
        shown = f"$ {command.line}\n{self.shown_since(start)}"
        assert (missing(), bool(code)) == ([], should_fail), shown

    def _for_this_machine(self, text):
        text = re.sub("|".join(PORTS), lambda port: self._ports[port[0]], text)
        return text.replace("-p / ", f"-p {self._vhost} ")

    def kill(self):
        started = psutil.Process(self._shell.pid).children(recursive=True)
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.terminate()  # A sandbox then removes its broker.
        self._shell.kill()
        self._shell.wait()
        for process in psutil.wait_procs(started, 30)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        os.close(self._typed)
        os.close(self._keyboard)
