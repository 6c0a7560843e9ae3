"""What the installed command says before it needs a broker: help, and mistakes in its use."""

import json
import socket

import pytest

from sacctl.cli.main import VERBS
from tests.integration.harness import ROOT, SAC, run


def test_version():
    assert run("--version").stdout.startswith("sacctl 0.")


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_examples_and_no_password(offline, verb):
    shown = offline(verb, "--help", env={"SACCTL_URL": "amqp://u:s3cr3t@h"}).stdout
    assert f"    sacctl {verb}" in shown and "s3cr3t" not in shown


def test_the_scripts_are_not_stale(tmp_path):
    run(tmp_path, program=ROOT / "scripts/completions")
    folders = tmp_path, ROOT / "completions"
    fresh, kept = ({f.name: f.read_text() for f in where.iterdir()} for where in folders)
    assert fresh == kept, "run: make completions"


def test_gives_up_silently(offline):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        env = {
            "SACCTL_API": f"http://127.0.0.1:{mute.getsockname()[1]}",
            "_SACCTL_COMPLETE": "complete_bash",
            "COMP_WORDS": "sacctl status o",
            "COMP_CWORD": "2",
        }
        done = offline(env=env)
    assert (done.stdout.strip(), done.stderr) == ("", "")


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (None, 0, "no such program"),
        (b"#!/bin/sh\n", 0o644, "not executable"),
        (b"#!/bin/sh\r\ntrue\r\n", 0o755, "CRLF"),
        (b"#!/usr/bin/env no-such-language\n", 0o755, "interpreter"),
        (b"true\n", 0o755, "does not start with #!"),
    ],
)
def test_a_command_that_cannot_start_is_a_usage_error(offline, tmp_path, content, mode, cause):
    if content:
        (tmp_path / "handler").write_bytes(content)
        (tmp_path / "handler").chmod(mode)
    assert cause in offline("consume", "q", "--", "./handler", code=2).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--parallel", 2, "--", "cat"], "needs --key"),
        (["--key", "k", "--", "cat"], "needs --parallel"),
        (["--parallel", 2, "--key", "k"], "a handler is missing"),
        (["--park-on-status", 422, "--", "cat"], "needs --post"),
        (["--post-header", "A: b"], "needs --post"),
    ],
)
def test_half_of_it_is_refused(offline, options, cause):
    assert cause in offline("consume", "q", *options, code=2).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--", "cat"], "does not go with a COMMAND"),
        (["--stream"], "does not go with --stream"),
        (["--warm"], "does not go with --warm"),
        (["--park-on-exit", 65], "--park-on-status CODE"),
        (["--max-parked", 3], "--park-on-status CODE"),
        (["--park-on-status", 200], "300"),
        (["--post-header", "Bearer s3cr3t"], "a name, a colon and a value"),
    ],
)
def test_what_does_not_go_with_post_is_refused(offline, options, cause):
    env = {"SACCTL_POST": "http://me:s3cr3t@127.0.0.1:1/s3cr3t"}
    said = offline("consume", "q", *options, env=env, code=2).stderr
    assert cause in said and "s3cr3t" not in said


def test_a_header_without_quotes_is_not_echoed(offline):
    words = "--post", "http://127.0.0.1:1", "--post-header", "Authorization:", "Bearer", "word"
    said = offline("consume", "q", *words, code=2).stderr
    assert "in quotes" in said and "word" not in said


def test_an_empty_address_does_not_leave_messages_to_the_log(offline):
    done = offline("consume", "q", "--log", "log", env={"SACCTL_POST": ""}, code=2)
    assert "SACCTL_POST is empty" in done.stderr


def test_an_address_that_cannot_be_had_is_refused(offline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, cause in (taken.getsockname()[1], "in use"), ("localhost", "no port"):
            assert cause in offline("consume", "q", "--listen", address, code=2).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"queues": [],}', "byte"),
        ("[]", "object"),
        (
            json.dumps({"queues": [{"name": "q", "arguments": SAC | {"x-expires": "5"}}]}),
            "x-expires",
        ),
    ],
)
def test_a_bad_export_is_unknown(offline, tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    assert cause in offline("check", "--definitions", "bad.json", code=3).stdout


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        (["consume", "orders", "./handle"], "-- ./handle"),
        (["--url", "amqp://u:secret@h", "status"], "sacctl status --url ..."),
    ],
)
def test_a_slip_gets_a_hint(offline, args, hint):
    assert hint in offline(*args, code=2).stderr


@pytest.mark.parametrize("args", [["--no-such-flag"], ["--stuck-after", "inf"]])
def test_check_is_unknown_after_a_mistake_in_its_options(offline, args):
    line = offline("check", *args, code=3).stdout
    assert line.startswith("SAC UNKNOWN - ") and args[0] in line


@pytest.mark.parametrize(
    "verb", sorted({*VERBS} - {"sandbox", "node", "verify", "exporter", "docs"})
)
def test_each_command_loads_by_itself_and_says_that_the_broker_is_away(offline, monkeypatch, verb):
    # Most tests fork from a process that has imported everything, which hides an import circle.
    monkeypatch.setenv("COLD_START", "1")
    words = {"drill": [], "migrate": ["old", "new"]}.get(verb, ["q"])
    asks = verb in ("handover", "peek", "fix", "pause", "park", "replay", "migrate", "delete")
    done = offline(verb, *words, *["--yes"] * asks, code=3)
    assert "127.0.0.1:" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("verb", "advice"),
    [
        ("handover", "Give --yes, or --dry-run to see the plan."),
        ("replay", "Give --yes, or --dry-run to see the plan."),
        ("delete", "Give --yes."),
    ],
)
def test_with_no_terminal_the_advice_names_the_flags_that_the_verb_has(offline, verb, advice):
    assert advice in offline(verb, "q", code=2).stderr


def test_a_missing_choice_lists_the_choices_on_one_line(offline):
    assert "Choose from: stop, kill, start" in offline("node", code=2).stderr
