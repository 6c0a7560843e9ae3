"""How many round trips a consumer needs from its start to its first message."""

import asyncio
import json
import os
import time
from urllib.parse import urlsplit

from sacctl.drill.sandbox.relay import Relay

ROUND_TRIP = 0.05


def round_trips(*command):
    """By how much a slow network delays the first record. Two messages have to be waiting."""
    near, far = (asyncio.run(_time_to_first_record(command, delay)) for delay in (0, ROUND_TRIP))
    return (far - near) / ROUND_TRIP


async def _time_to_first_record(command, round_trip):
    """From the broker's first answer, which leaves out the time that Python takes to start."""
    answered, environment, relays = [], dict(os.environ), []

    def note(data):
        answered.append(time.time())
        return data

    for variable in "SACCTL_URL", "SACCTL_API":
        port = urlsplit(environment[variable]).port
        relays.append(relay := Relay("127.0.0.1", port, taps=lambda: (bytes, note)))
        relay.latency = round_trip / 2
        await relay.open()
        environment[variable] = environment[variable].replace(f":{port}", f":{relay.port}")
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *map(str, command), env=environment, stdout=pipe, stderr=pipe
    )
    records, said = await process.communicate()
    for relay in relays:
        relay.close()
    if process.returncode:
        raise RuntimeError(said.decode())
    # That first answer has taken one round trip itself.
    return json.loads(records.splitlines()[0])["started"] - answered[0] + round_trip
