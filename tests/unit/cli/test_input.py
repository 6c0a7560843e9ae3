"""Nothing that a user gives a command is dropped in silence."""

import os
import socket
from contextlib import ExitStack

import pytest
import typer

from sacctl.base.errors import BadUsage
from sacctl.host.textfiles import read_lines
from scripts.command_pages import commands
from tests.integration.harness import run

COMMANDS = commands()
WITH_VALUE = [
    (verb, option)
    for verb, command in COMMANDS.items()
    for option in command.params
    if option.param_type_name == "option" and not option.is_flag
]
REQUIRED = {"migrate": ["old", "new"], "delete": ["q"], "verify": ["log"]}
CHOICES = {
    "--type": ("classic", "quorum"),
    "--mode": ("sac", "competing"),
    "--on-failure": ("stop", "park"),
}


def parse(verb, *words):
    if verb == "exporter" and not any(word.startswith("--listen") for word in words):
        words += "--listen", "1"
    return COMMANDS[verb].make_context(verb, [*REQUIRED.get(verb, []), *words]).params


def two_values(verb, option):
    if verb in ("declare", "migrate") and option.name == "key":
        return "routing-key", "other"
    least = int(option.min or 0) + 1
    return CHOICES.get(option.opts[0]) or (str(least), str(least + 1))


def test_every_option_keeps_both_of_two_values_or_refuses_them():
    """C11."""
    for verb, option in WITH_VALUE:
        name, (first, second) = option.opts[0], two_values(verb, option)
        if option.multiple:
            assert len(parse(verb, name, first, f"{name}={second}")[option.name]) == 2
            continue
        with pytest.raises(BadUsage, match=f"^{name} is given twice, with different values$"):
            parse(verb, name, second, f"{name}={first}")
        assert parse(verb, name, first, name, first) == parse(verb, name, first)


def test_an_empty_value_is_not_taken_for_no_value():
    """C11."""
    for verb, option in WITH_VALUE:
        if option.opts[0] in ("--held", "--reason"):
            assert parse(verb, option.opts[0], "")[option.name] == ""
            continue
        with pytest.raises((BadUsage, typer.BadParameter)):
            parse(verb, option.opts[0], "")


def test_no_option_takes_the_next_option_for_its_value():
    """That is what a shell makes of a variable that is neither set nor quoted."""
    for verb, option in WITH_VALUE:
        with pytest.raises(BadUsage, match=f"^{option.opts[0]} has no value$"):
            parse(verb, option.opts[0], option.opts[0], "1")
    with pytest.raises(BadUsage, match=r"^--died-on has no value$"):
        parse("replay", "--died-on", "--dry-run")
    assert parse("replay", "--died-on=--dry-run")["died_on"] == ["--dry-run"]


def test_a_refusal_of_two_values_shows_neither(offline):
    """C11."""
    words = "--post", "http://127.0.0.1:1/s3cr3t", "--post", "http://127.0.0.1:1/s3cr3t2"
    said = offline("consume", "q", *words, code=2).stderr
    assert "--post is given twice" in said and "s3cr3t" not in said


def test_a_flag_a_handlers_options_and_an_option_over_its_variable_are_no_repeats(monkeypatch):
    monkeypatch.setenv("SACCTL_VHOST", "other")
    words = "--standby", "--standby", "--vhost", "v", "--", "handle", "--vhost", "w", ""
    assert parse("consume", *words)["vhost"] == "v"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("declare q --arg x-a=1 --arg x-a=2", "--arg x-a is given twice"),
        ("declare q --arg x-a=1 --arg x-a=true", "--arg x-a is given twice"),
        ("status q --ca-file ca.pem", "--ca-file has no effect"),
        ("migrate a b --yes --arg x-a=1 --arg x-a=2", "--arg x-a is given twice"),
    ],
)
def test_what_would_be_lost_is_refused(offline, line, cause):
    """C11."""
    assert cause in offline(*line.split(), code=2).stderr


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("consume q --drain -- cat", "--drain"),
        ("consume q --no-body -- cat", "--no-body"),
        ("consume q --retry-max 1s", "--retry-max"),
        ("check --definitions f --max-backlog 0", "--max-backlog"),
        ("check --definitions f --vhost v", "--vhost"),
        ("status q --active --ignore stuck", "--ignore"),
        ("migrate a b --yes --abort --type quorum", "--type"),
        ("migrate a b --yes --force --watch-for 1m", "--watch-for"),
        ("drill --worker true --prefetch 5", "--prefetch"),
        ("drill --compare --mode exclusive", "--mode"),
    ],
)
def test_an_option_without_effect_is_named_and_the_command_goes_on(offline, line, option):
    """C11."""
    assert f"warning: {option} has no effect" in offline(*line.split(), code=3).stderr


def test_variables_that_have_no_effect_are_left_alone(offline):
    assert "127.0.0.1:" in offline("status", env={"SACCTL_CA_FILE": "ca.pem"}, code=3).stderr


@pytest.fixture
def stdin(request, tmp_path):
    with ExitStack() as stack:
        if request.param == "socket":
            ends = [stack.enter_context(end).fileno() for end in socket.socketpair()]
        elif request.param in ("file", "null"):
            (tmp_path / "file").write_text("order\n")
            path = tmp_path / "file" if request.param == "file" else os.devnull
            ends = [stack.enter_context(open(path)).fileno()]
        else:
            ends = os.openpty()[::-1] if request.param == "terminal" else os.pipe()
            for end in ends:
                stack.callback(os.close, end)
        if request.param == "pipe":
            os.write(ends[1], b"order\n")
        yield ends[0]


@pytest.mark.parametrize("stdin", ["pipe", "silent pipe", "socket", "file"], indirect=True)
def test_publish_does_not_send_test_messages_in_place_of_its_input(offline, stdin):
    """C12."""
    said = offline("publish", "q", stdin=stdin, code=2).stderr
    assert "--lines -" in said and "--count 100" in said


@pytest.mark.parametrize(
    ("stdin", "options"),
    [("null", []), ("terminal", []), ("silent pipe", ["--count", 1])],
    indirect=["stdin"],
)
def test_publish_goes_on_to_the_broker_where_no_input_is_meant(offline, stdin, options):
    assert "127.0.0.1:" in offline("publish", "q", *options, stdin=stdin, code=3).stderr


@pytest.mark.parametrize(
    ("content", "split"),
    [
        ('[\n  {\n    "a": 1\n  },\n  2\n]\n', '{"a":1}\n2\n'),
        ("\ufeff\r\n[\r\n\r\n\t1\r\n]", "1\n"),
        ('[{"a": 1},\n {"a": 2}]\n', '{"a":1}\n{"a":2}\n'),
        ('[ {\n  "a" : 1\n} ]\n', '{"a":1}\n'),
        ("[1\n,2]", "1\n2\n"),
        ('{\n  "a": 1\n}\n{\n  "a": 2\n}\n', '{"a":1}\n{"a":2}\n'),
    ],
)
def test_json_over_several_lines_is_refused_with_the_command_that_splits_it(
    tmp_path, content, split
):
    """C12."""
    path = tmp_path / "it's a.json"
    path.write_bytes(content.encode())
    with pytest.raises(BadUsage, match="JSON") as refusal:
        next(read_lines(str(path)))
    command = refusal.value.advice[0].partition(": ")[2]
    assert run("-c", command, program="bash").stdout == split
    assert next(read_lines(str(path), after_hole=True)), "a log is judged by its own reader"


@pytest.mark.parametrize(
    "content",
    [
        "[INFO] up\n[WARN] down",
        "[2027-01-02 10:00] up\n[1]",
        "[1, 2]\n[3]",
        '{"a": 1}\n{"a": 2}',
        "[\nplain",
        "[",
        "[t\nrue]",
        '["open\n"]',
        "{name}\n{",
        pytest.param("[" * 10**5 + "\n]", id="deep"),
    ],
)
def test_lines_that_only_begin_like_json_are_kept(tmp_path, content):
    (tmp_path / "in").write_text(content)
    lines = [line.decode() for _, line in read_lines(str(tmp_path / "in"))]
    assert lines == content.split("\n")
