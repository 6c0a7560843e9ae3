"""What the Python examples do with a message.

Every tenth message takes longer than the others. If all took equally long, handlers that run at
the same time would still finish in order, and the drill could not see them.
"""

import json
import os

URL, QUEUE = os.environ["SACCTL_URL"], os.environ["SACCTL_QUEUE"]
SAC = {"x-single-active-consumer": True}


def seconds_for(body):
    return 0.03 if json.loads(body)["seq"] % 10 == 0 else 0.001


def report(body):
    print(body.decode(), flush=True)
