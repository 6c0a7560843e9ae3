"""`sacctl.handler`, as a copy of its file, in a Python that has no other package."""

import ast
import gzip
import json
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl import handler
from sacctl.base.text import json_line
from sacctl.handler import Message
from sacctl.rabbit.fields import document_in
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.records import Recorder
from sacctl.worker.destinations.stream import read_answer

STREAM = {"SACCTL_QUEUE": "q"}
BY_BODY = """
def one(message):
    print("saw", message.body.decode())
    if message.body == b"bad":
        raise Park("it is\\nbad \\ud800" + "!" * 100_000)
    if message.body == b"secret":
        raise KeyError(message.body)

def many(messages):
    for message in messages:
        one(message)
"""


def record(body, **properties):
    delivery = Delivery(1, True, "ex", "rk", {"h": [1]}, properties, b"", body, 0.0)
    made = Recorder("q", None, "a", "turn").record(delivery, 1.0, None, None)
    made.attempt = 3
    return made


def lines(*items):
    """A list is a batch."""
    return b"".join(
        json_line(list(map(record, item)) if isinstance(item, list) else record(item))
        for item in items
    )


@pytest.fixture
def serve(tmp_path):
    shutil.copy(handler.__file__, tmp_path / "copied.py")

    def serve(script, stdin, env=STREAM, before="", code=0):
        (tmp_path / "main.py").write_text(f"{before}\nfrom copied import *\n{script}")
        command = [sys.executable, "-S", tmp_path / "main.py"]
        done = subprocess.run(command, input=stdin, env=env, capture_output=True, timeout=120)
        assert done.returncode == code, done.stderr
        return done.stdout.decode().splitlines(), done.stderr.decode()

    return serve


def test_it_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(handler.__file__).read_text())))
    names = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == set()


@pytest.mark.parametrize("body", [b"", b"\xff\0", "é\u2028\n".encode()])
def test_a_message_has_what_the_worker_sent(serve, body):
    answers, said = serve("run(lambda m: print(ascii(m)))", json_line(record(body, type="t")))
    fields = {"routing_key": "rk", "exchange": "ex", "queue": "q", "attempt": 3}
    sent = Message(body, headers={"h": [1]}, properties={"type": "t"}, redelivered=True, **fields)
    assert (answers, said) == (["ok"], ascii(sent) + "\n")


def raw_deflate(body):
    return zlib.compress(body, wbits=-15)


@given(
    st.dictionaries(st.text(), st.integers() | st.text()),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(
        [
            *((pack, "Deflate") for pack in (zlib.compress, raw_deflate)),
            *((pack, name) for pack in (bytes, gzip.compress) for name in (None, "gzip", "UTF-8")),
        ]
    ),
)
def test_it_reads_the_json_in_which_the_worker_finds_keys(document, charset, packing):
    pack, name = packing
    body = pack(json.dumps(document, ensure_ascii=False).encode(charset))
    message = Message(body, properties={"content_encoding": name})
    assert message.json() == document == document_in(body, name, *document)


@pytest.mark.parametrize("body", [b"", b"\xff", b"[" * 1_000_000], ids=len)
def test_a_body_without_json_is_a_value_error(body):
    with pytest.raises(ValueError):
        Message(body).json()


def test_the_pages_handler_passes_the_pages_test(tmp_path):
    page = (Path(__file__).parents[3] / "docs/how-to/write-a-python-handler.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    subprocess.run([sys.executable, "-m", "pytest", "test_orders.py"], cwd=tmp_path, check=True)
    command = [sys.executable, tmp_path / "orders.py"]
    assert subprocess.check_output(command, input=lines(b'{"id": 7}')) == b"ok\n"


def test_gzip_is_read_whole_or_not_at_all(monkeypatch):
    assert Message(gzip.compress(b"12") + gzip.compress(b"34")).json() == 1234
    monkeypatch.setattr(handler, "_LARGEST_UNPACKED", 3)
    for body, cause in (gzip.compress(b"1")[:-1], "cannot be"), (gzip.compress(b"12") * 2, "more"):
        with pytest.raises(ValueError, match=cause):
            Message(body).json()


def test_gzip_of_many_members_is_read_in_one_pass(monkeypatch):
    class Unpacker:
        def __init__(self, window):
            self._real = real(window)

        def decompress(self, data, most):
            given.append(len(data))
            return self._real.decompress(data, most)

        def __getattr__(self, name):
            return getattr(self._real, name)

    real, given, count = zlib.decompressobj, [], 5000
    monkeypatch.setattr(zlib, "decompressobj", Unpacker)
    numbers = list(range(20_000))
    body = (gzip.compress(b" ") + b"\0") * count + gzip.compress(json.dumps(numbers).encode())
    assert Message(body + b"\0" * 9000).json() == numbers
    assert sum(given) < len(body) + count * 5000


@pytest.mark.parametrize("start", ["run(one)", "run_batches(many)"])
def test_exceptions_become_answers_that_the_worker_takes(serve, start):
    answers, said = serve(BY_BODY + start, lines(b"a", b"bad", *[b"secret"] * 2, b"b", b"secret"))
    assert [each.split()[0] for each in answers] == ["ok", "park", "retry", "retry", "ok", "retry"]
    assert not any(read_answer(f"{each}\n".encode(), None, False).is_garbled for each in answers)
    assert answers[1].startswith("park it is bad")
    assert answers[2] == "retry the function raised KeyError"
    assert said.count("Traceback") == 2


def test_a_function_for_one_message_stops_a_batch_at_its_first_failure(serve):
    batches = [b"a", b"b", b"bad", b"c"], [b"secret", b"c"], [b"c", b"d"]
    answers, said = serve(BY_BODY + "run(one)", lines(*batches))
    assert answers == ["ok 2", "retry the function raised KeyError", "ok"]
    assert re.findall(r"^saw (\w+)", said, re.M) == ["a", "b", "bad", "secret", "c", "d"]


def test_a_batch_function_is_acked_whole_or_not_at_all(serve):
    answers, _ = serve(BY_BODY + "run_batches(many)", lines([b"a", b"secret"], [b"a", b"b"]))
    assert answers == ["retry the function raised KeyError", "ok"]


@pytest.mark.parametrize("start", ["run", "run_batches"])
@pytest.mark.parametrize("value", ["0", "1", "False", "[]", "(x for x in 'a')", "later(later(0))"])
def test_a_returned_value_acks_nothing(serve, start, value):
    script = f"async def later(value): return value\n{start}(lambda _: {value})"
    (answer,), _ = serve(script, lines([b"a", b"b"]))
    assert answer.startswith("retry the function returned")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_generator_is_refused_before_it_is_ready(serve, kind):
    answers, said = serve(f"{kind} f(m): yield\nrun(f)", lines(b"a"), {"SACCTL_WARM": "1"}, code=1)
    assert not answers and "`yield`" in said


def test_async_functions_are_awaited_on_one_loop(serve):
    script = """
import asyncio
loops = set()
async def slow(message):
    await asyncio.sleep(0)
    loops.add(asyncio.get_running_loop())
    one(message)
run(lambda message: slow(message))
print(len(loops), "loop")
"""
    answers, said = serve(BY_BODY + script, lines(b"a", [b"b", b"bad"]))
    assert answers == ["ok", "ok 1"]
    assert said == "saw a\nsaw b\nsaw bad\n1 loop\n"


def test_stray_output_goes_to_stderr_and_children_get_no_messages(serve):
    script = """
import os, subprocess, sys
print("imported", flush=True)
def handle(message):
    os.write(1, b"native\\n")
    os.system("echo child; /bin/cat")
    assert not sys.stdin.read()
    own = [sys.executable, "-c", "import copied; print('own')"]
    assert subprocess.check_output(own, cwd=sys.path[0]) == b"own\\n"
run(handle)
"""
    env = STREAM | {"SACCTL_WARM": "1"}
    answers, said = serve(script, lines(b"a", b"b" * 100_000), env, before="print('early')")
    assert answers == ["ready", "ok", "ok"]
    assert said.split() == ["early", "imported", "native", "child", "native", "child"]


@pytest.mark.parametrize("env", [{}, STREAM | {"SACCTL_ATTEMPT": "1"}])
def test_an_import_changes_nothing_outside_a_stream_handler(serve, env):
    assert serve("print(input())", b"mine\n", env) == (["mine"], "")


@pytest.mark.parametrize("stdin", [b"", lines([b"secret"])])
def test_without_stream_it_fails_as_exit_0_would_ack(serve, stdin):
    answers, said = serve(BY_BODY + "run(one)", stdin, STREAM | {"SACCTL_ATTEMPT": "1"}, code=1)
    assert not answers and "--stream" in said


@pytest.mark.parametrize("stdin", [b"text\n", b"7\n", b'{"v": 1}\n', lines([b"a", b"b"])[:-9]])
def test_what_is_no_record_reaches_no_function(serve, stdin):
    answers, said = serve(BY_BODY + "run(one)", stdin, code=1)
    assert not answers and said.startswith("sacctl.handler: a line of stdin is not")
