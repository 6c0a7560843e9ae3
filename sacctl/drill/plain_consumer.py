"""For `--mode`: a competing or exclusive consumer of a plain queue, to compare SAC with.

plain_consumer.py QUEUE MODE PREFETCH SCRIPT_AS_JSON
"""

import json
import os
import sys
from typing import Any

from sacctl.base.errors import SacctlError
from sacctl.base.text import json_line
from sacctl.broker.gateway import reaching
from sacctl.broker.taking import Intake
from sacctl.drill import handler
from sacctl.drill.member import Testbed
from sacctl.drill.sacctl_worker import SacctlWorker
from sacctl.host.loop import Interrupted, in_thread, run
from sacctl.rabbit.endpoints import TLS_SETTINGS, Choices, resolve
from sacctl.rabbit.messages import new_run
from sacctl.rabbit.records import Recorder


class PlainConsumer(SacctlWorker):
    """Runs this module as a program, with the same handler and trace as a sacctl worker."""

    @classmethod
    async def count_in_line(cls, testbed: Testbed, tries: int) -> int:
        async with reaching(testbed.broker, "sacctl drill") as gateway:
            return (await gateway.sure_counts(testbed.target.name)).consumers

    def start(self) -> None:
        testbed, setup = self._testbed, self._testbed.setup
        words = testbed.target.name, setup.mode, str(setup.window), json.dumps(self._script)
        self.may_end, variables = False, {"SACCTL_URL": ",".join(self._urls())}
        self._spawn([sys.executable, "-Pm", __name__, *words], variables, testbed.processes.null)


async def _consume(queue: str, mode: str, prefetch: str, script_as_json: str) -> None:
    tls: dict[str, Any] = {name: os.environ.get(f"SACCTL_{name.upper()}") for name in TLS_SETTINGS}
    choices = Choices((os.environ["SACCTL_URL"],), external="SACCTL_EXTERNAL" in os.environ, **tls)
    script = handler.Script(*json.loads(script_as_json))
    recorder = Recorder(queue, None, "", new_run())
    trace = os.open(script.trace_file, os.O_WRONLY | os.O_APPEND)
    async with reaching(resolve(choices, Choices()), "sacctl drill") as gateway:
        intake = Intake(channel := await gateway.link.channel())
        await channel.consume(queue, intake.add, int(prefetch), exclusive=mode == "exclusive")
        while True:
            if delivery := await intake.next(patience=1):
                line = json_line(recorder.record(delivery, 0, None, None))
                await in_thread(handler.answer, script, trace, line)
                channel.ack(delivery.tag)


if __name__ == "__main__":
    try:
        run(_consume(*sys.argv[1:]))
    except SacctlError as error:
        sys.exit(f"sacctl: {error.cause}")
    except Interrupted as signal:
        sys.exit(signal.exit_code)
