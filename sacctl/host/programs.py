"""Checks in advance that a user's command can be started, and that this machine runs Linux."""

import os
import shutil
from sys import platform

from sacctl.base.errors import BadUsage


def find_program(name: str) -> str:
    def unusable(cause: str, advice: str) -> BadUsage:
        return BadUsage(f"cannot start '{name}': {cause}", advice)

    path = shutil.which(name)
    if path is None:
        if os.path.isfile(name) and "/" in name:
            raise unusable("it is not executable", "Run chmod +x on it.")
        if " " in name:
            raise unusable("no such program", "No shell is used. For one, write: -- sh -c '...'")
        raise unusable("no such program", "Check the name and PATH, or give a path like ./NAME.")
    if not os.access(path, os.R_OK):
        return path
    with open(path, "rb") as file:
        head = file.read(256)
    if not head.startswith(b"#!"):
        if b"\0" not in head:
            raise unusable(
                "it does not start with #!", "Make its first bytes a line like #!/bin/sh"
            )
        return path
    line = os.fsdecode(head[2:].partition(b"\n")[0])
    if line.endswith("\r"):
        raise unusable("its lines end in CRLF", "Save it with Unix line endings.")
    words = line.split() or [""]
    through_env = os.path.basename(words[0]) == "env" and len(words) == 2
    for interpreter in words[: 1 + through_env]:
        if not shutil.which(interpreter):
            raise unusable(f"its interpreter '{interpreter}' is missing", "Check its first line.")
    return path


def require_linux(what: str) -> None:
    if platform != "linux":
        raise BadUsage(
            f"{what} needs Linux",
            "Run it on Linux, or in a container. What only talks to the broker works here.",
        )
