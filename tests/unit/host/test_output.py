import asyncio
import json
import os
import threading

import pytest

from sacctl.host import loop
from sacctl.host.output import File, Output


def output_to(path, write):
    sink = File("log", os.open(path, os.O_WRONLY | os.O_CREAT))
    sink.write = write
    output = Output([sink])
    output.open(on_failure=pytest.fail)
    return output


def test_a_disk_that_stalls_holds_up_the_record_and_not_the_loop(tmp_path):
    async def main():
        disk, written = threading.Event(), asyncio.get_running_loop().create_future()
        output = output_to(tmp_path / "log", lambda *_: disk.wait(5))
        assert not output.write(["record"], False, written.set_result)
        assert not written.done()
        disk.set()
        assert await written is None

    loop.run(main())


def test_a_bug_in_the_writing_thread_ends_the_program(tmp_path):
    async def main():
        output_to(tmp_path / "log", lambda *_: 1 / 0).write(["record"], True, pytest.fail)
        await asyncio.sleep(5)

    with pytest.raises(ZeroDivisionError):
        loop.run(main())


def test_a_truncation_just_before_a_write_leaves_no_hole_and_loses_nothing(tmp_path):
    path = tmp_path / "log"
    sink = File("log", os.open(path, os.O_WRONLY | os.O_CREAT))  # As a shell's > opens it.
    sink.write([{"n": 1}], only_copy=True)
    sink.look_after = lambda: os.truncate(path, 0)
    sink.write([{"n": 2}], only_copy=True)
    assert {json.loads(line)["n"] for line in path.read_bytes().splitlines()} == {1, 2}
