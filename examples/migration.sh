#!/usr/bin/env bash
# A live migration. Run it in a sandbox: sacctl sandbox -- examples/migration.sh
set -euo pipefail

logs=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -r "$logs"' EXIT
step() { printf '\n== %s\n' "$*"; }

step "A classic queue with a worker, and a publisher that never pauses"
sacctl declare orders --type classic --bind 'amq.topic:order.*'
sacctl consume orders --name old --log "$logs/old.jsonl" >/dev/null &
old=$!
python3 - "$logs/stop" <<'PYTHON' &
import itertools, json, os, sys, warnings
import pika

warnings.simplefilter("ignore", DeprecationWarning)
parameters = pika.URLParameters(os.environ["SACCTL_URL"].split(",")[0])
parameters.virtual_host = os.environ.get("SACCTL_VHOST", parameters.virtual_host)
with pika.BlockingConnection(parameters) as connection:
    channel = connection.channel()
    channel.confirm_delivery()
    for version in itertools.takewhile(lambda _: not os.path.exists(sys.argv[1]), itertools.count(1)):
        channel.basic_publish("amq.topic", "order.17", json.dumps({"version": version}), mandatory=True)
        connection.sleep(0.01)
PYTHON
publisher=$!

step "Move it to a quorum queue. The new worker starts early, and waits by itself"
sacctl migrate orders orders-v2 --type quorum --yes &
migration=$!
until sacctl status orders-v2 --no-wait >/dev/null 2>&1; do sleep 0.2; done
sacctl consume orders-v2 --name new --log "$logs/new.jsonl" >/dev/null &
wait "$migration"

step "Stop the publisher, remove the old queue, and judge both logs as one sequence"
touch "$logs/stop"
wait "$publisher"
kill "$old"
wait "$old"
sacctl delete orders --yes
sacctl wait orders-v2 --drained
cat "$logs"/*.jsonl | python3 -c '
import json, sys
for record in sorted(map(json.loads, sys.stdin), key=lambda record: record["started"]):
    print(json.dumps(record | json.loads(record["body"])))' >"$logs/all"
sacctl verify "$logs/all" --seq version --time started --consumer consumer --strict
