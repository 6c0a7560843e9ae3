"""A stream handler that appends each event to `ledger`. Until `fixed` exists, bad events fail."""

import json
import os
import sys

ledger = os.open("ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
for line in sys.stdin:
    records, done = json.loads(line), 0
    is_batch = isinstance(records, list)
    for record in records if is_batch else [records]:
        event = json.loads(record["body"])
        if event.get("bad") and not os.path.exists("fixed"):
            break
        os.write(ledger, f"{event['account']} {event['version']}\n".encode())
        done += 1
    print((f"ok {done}" if is_batch else "ok") if done else "retry a bad event", flush=True)
