"""Draw the README's picture from a real `sacctl status`. Run it in a sandbox: make picture"""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

WIDTH = 108
FAILS_ON_412 = "--", "sh", "-c", '[ "$SACCTL_SEQ" != 412 ]'


def sacctl(*args):
    return subprocess.run(["sacctl", *args], check=True, capture_output=True, text=True).stdout


def status_on_a_terminal():
    screen, terminal = pty.openpty()
    env = os.environ | {"COLUMNS": str(WIDTH), "TERM": "xterm-256color"}
    subprocess.run(["sacctl", "status", "orders"], stdout=terminal, env=env, check=True)
    return os.read(screen, 1 << 16).decode().replace("\r\n", "\n")


def main(target):
    sacctl("declare", "orders", "--type", "quorum")
    workers = []
    try:
        for number, letter in enumerate("abc"):
            names = "--name", f"worker-{letter}", "--host-name", f"app-{number + 1}"
            workers.append(subprocess.Popen(["sacctl", "consume", "orders", *names, *FAILS_ON_412]))
            sacctl("wait", "orders", "--any-active", "--standbys", str(number))
        sacctl("publish", "orders", "--count", "1000", "--yes")
        while "attempt 7" not in sacctl("status", "orders"):
            pass
        shown = status_on_a_terminal()
    finally:
        for worker in workers:
            worker.terminate()
    with open(os.devnull, "w") as nowhere:
        console = Console(record=True, width=WIDTH, file=nowhere, force_terminal=True)
        console.print(Text.from_ansi(f"$ sacctl status orders\n{shown.rstrip()}"))
    picture = console.export_svg(title="", theme=MONOKAI)
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1).replace("&#160;", " ")
    # The picture should load nothing from anywhere.
    Path(target).write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    main(sys.argv[1])
