#!/usr/bin/env bash
# Measures the operator on a throw-away cluster, in the scenarios of scale.py.
#
#   e2e/scale.sh [SCENARIO...]    all of them by default
set -euo pipefail

# shellcheck source=e2e/lib.sh
source "$(dirname "$0")/lib.sh"
cd "$ROOT"

reason=$(cluster check) || die "this machine cannot run a cluster: $reason"
use_tools python
build_pulse --release
build_pulse # for the workers' image
KEEP=''     # it needs an empty cluster
own_cluster
start_cluster_mongodb
e2e/image.sh 9>&-
cluster exec python e2e/scale.py "$CARGO_TARGET_DIR/release/pulse" "$MONGODB_URI" "$LOGS/scale.log" "$@"
