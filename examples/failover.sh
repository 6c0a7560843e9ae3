#!/usr/bin/env bash
# A failover from end to end. Run it in a sandbox: sacctl sandbox -- examples/failover.sh [quorum]
set -euo pipefail

export SACCTL_QUEUE=orders
logs=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -r "$logs"' EXIT
step() { printf '\n== %s\n' "$*"; }

step "Declare the queue, and start a primary and a standby"
sacctl declare --type "${1:-classic}"
sacctl consume --name primary --log "$logs/primary.jsonl" -- sleep 0.005 &
primary=$!
sacctl consume --name standby --standby --log "$logs/standby.jsonl" -- sleep 0.005 &
sacctl wait --active primary --standbys 1

step "Publish 1,000 messages"
sacctl publish --count 1000 --yes
sacctl status

step "kill -9 the primary, mid-stream"
disown "$primary"
kill -9 "$primary"
sacctl status

step "Let the standby finish, and judge both logs"
sacctl wait --drained
sacctl verify "$logs"/*.jsonl
