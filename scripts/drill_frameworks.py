"""Drill the consumers in examples/frameworks, and write their verdicts into the manual.

    python scripts/drill_frameworks.py [--only WORD] [FOLDER]...

Each folder holds a rabbitmq-server. The default is the one on PATH. With --only, it drills the
examples that have that word in their names, and leaves the page alone.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES, PAGE = ROOT / "examples/frameworks", ROOT / "docs/reference/client-libraries.md"
INSTALLED = Path(sys.prefix) / "frameworks"
SACCTL = sys.executable, "-m", "sacctl"
LIBRARIES = {
    "pika": ("pika_defaults.py", "pika_mended.py"),
    "aio-pika": ("aio_pika_defaults.py", "aio_pika_mended.py"),
    "FastStream": ("faststream_defaults.py", "faststream_mended.py"),
    "kombu": ("kombu_defaults.py", "kombu_mended.py"),
    "amqplib": ("amqplib_defaults.js", "amqplib_mended.js"),
    "Java client": ("JavaDefaults.java", "JavaMended.java"),
}
TYPES_AND_SEEDS = ("classic", 1), ("quorum", 2)
FAULTS = "kill", "term", "disconnect", "freeze", "cut"
AT_A_TIME = 4
TABLE = re.compile(r"^\| Library \| Example \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)


def command_for(example):
    path = EXAMPLES / example
    return {
        ".py": [INSTALLED / "bin/python", path],
        ".js": ["node", path],
        ".java": ["java", "-cp", f"{INSTALLED}/java:{INSTALLED}/java/*", path.stem],
    }[path.suffix]


def version_of(library):
    if library == "amqplib":
        return json.loads((INSTALLED / "node_modules/amqplib/package.json").read_text())["version"]
    if library == "Java client":
        query = "dpkg-query", "-Wf", "${source:Upstream-Version}", "librabbitmq-client-java"
        return subprocess.check_output(query, text=True)
    pins = (INSTALLED / "requirements.txt").read_text()
    return re.search(rf"^{library.lower()}(\[.*\])?==(.*)", pins, re.MULTILINE)[2]


def drill(example, kind, seed):
    worker = shlex.join(map(str, command_for(example)))
    options = [f"--type={kind}", f"--seed={seed}", f"--rounds={2 * len(FAULTS)}", "--json"]
    options += [f"--fault={fault}" for fault in FAULTS]
    variables = {"QUEUE_TYPE": kind, "NODE_PATH": str(INSTALLED / "node_modules")}
    done = subprocess.run(
        [*SACCTL, "drill", "--worker", worker, *options],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if not done.stdout:
        sys.exit(f"{example} could not be drilled:\n{done.stderr}")
    report = json.loads(done.stdout)
    details = [cause["evidence"] for cause in report["causes"]] or [report["reason"] or ""]
    print(example, kind, report["verdict"], *details, file=sys.stderr, flush=True)
    if report["verdict"] == "broken":
        shutil.rmtree(report["logs"])
    codes = sorted(cause["code"] for cause in report["causes"])
    return report["verdict"] + f": {', '.join(codes)}" * bool(codes)


def in_sandbox(only, results):
    version = subprocess.check_output(["rabbitmqctl", "version"], text=True).strip()
    examples = [example for pair in LIBRARIES.values() for example in pair if only in example]
    with ThreadPoolExecutor(AT_A_TIME) as pool:
        columns = {
            f"{version} {kind}": {each: pool.submit(drill, each, kind, seed) for each in examples}
            for kind, seed in TYPES_AND_SEEDS
        }
    verdicts = {
        heading: {example: cell.result() for example, cell in column.items()}
        for heading, column in columns.items()
    }
    results.write_text(json.dumps(verdicts))


def on_broker(folder, only):
    with tempfile.TemporaryDirectory() as scratch:
        config, results = Path(scratch, "rabbitmq.conf"), Path(scratch, "results.json")
        # For a library that ignores the URL's heartbeat, and would take minutes to be replaced.
        config.write_text("heartbeat = 2\n")
        inside = sys.executable, __file__, "--only", only, "--results", results
        subprocess.run(
            [*SACCTL, "sandbox", "--broker-config", config, "--", *inside],
            env=os.environ | {"PATH": os.pathsep.join(filter(None, (folder, os.environ["PATH"])))},
            check=True,
        )
        return json.loads(results.read_text())


def table(columns):
    rows = [["Library", "Example", *columns], ["---"] * (2 + len(columns))]
    for library, examples in LIBRARIES.items():
        for label, example in zip(("defaults", "mended"), examples, strict=True):
            if cells := [column[example] for column in columns.values() if example in column]:
                link = f"[{label}](../../examples/frameworks/{example})"
                rows.append([f"{library} {version_of(library)}", link, *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", default=[""])
    parser.add_argument("--only", default="")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.results:
        return in_sandbox(options.only, options.results)
    subprocess.run([ROOT / "scripts/install-frameworks", INSTALLED], check=True)
    columns = {}
    for folder in options.folders:
        columns |= on_broker(folder, options.only)
    print(table(columns))
    if not options.only:
        PAGE.write_text(TABLE.sub(lambda _: table(columns), PAGE.read_text(), count=1))
    return None


if __name__ == "__main__":
    main()
