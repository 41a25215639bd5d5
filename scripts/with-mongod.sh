#!/usr/bin/env bash
# Runs a command beside a throw-away one-member MongoDB replica set.
#
#   scripts/with-mongod.sh CMD...
#
# CMD gets the server's URI in PULSE_TEST_MONGODB_URI, and mongod and mongos on its PATH.
#
# MONGODB_VERSION  8.0 (default) or 7.0
# MONGODB_ADDRESS  the address to listen on; 127.0.0.1 by default
# MONGODB_LOG      a file to keep the server's log in
# MONGODB_CACHE_GB the size of the WiredTiger cache; 0.5 by default
set -euo pipefail

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

(($#)) || die "usage: with-mongod.sh CMD..."
use_tools "mongodb-${MONGODB_VERSION:-8.0}"
python=$("$ROOT/scripts/tools.sh" python)/python
address=${MONGODB_ADDRESS:-127.0.0.1}

server='' data=''
clean_up() {
    if [[ $server ]]; then
        # The data is thrown away, so there is nothing to wait for a clean shutdown for.
        { kill -KILL "$server" && wait "$server"; } 2>/dev/null || true
    fi
    rm -rf "$data"
}
on_exit clean_up
data=$(mktemp -d "${TMPDIR:-/tmp}/pulse-mongod.XXXXXX")
log=${MONGODB_LOG:-$data/mongod.log}

# Each collection and index is a file, and every test has a database of its own.
ulimit -n "$(ulimit -Hn)" 2>/dev/null || true

start_server() {
    port=$("$python" "$ROOT/scripts/replica_set.py" free-port "$address")
    : >"$log"
    mongod --dbpath "$data" --bind_ip "$address" --port "$port" --nounixsocket --replSet pulse \
        --wiredTigerCacheSizeGB "${MONGODB_CACHE_GB:-0.5}" --setParameter enableTestCommands=1 \
        --setParameter diagnosticDataCollectionEnabled=false >>"$log" 2>&1 &
    server=$!
    # Its own log, not an open port, shows that the server on this port is ours.
    until grep -q 'Waiting for connections' "$log"; do
        kill -0 "$server" 2>/dev/null || { server='' && return 1; }
        sleep 0.1
    done
}

until start_server; do
    # Another process can take the port between our choosing it and mongod binding it.
    grep -q 'Address already in use' "$log" || die "mongod did not start: $(tail -n 20 "$log")"
done
"$python" "$ROOT/scripts/replica_set.py" initiate "$address:$port"

export PULSE_TEST_MONGODB_URI="mongodb://$address:$port/?directConnection=true"
"$@"
