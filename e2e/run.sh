#!/usr/bin/env bash
# Runs the cluster tests: real pods, from the real image and chart, on a real replica set.
#
#   e2e/run.sh [LIBTEST ARGUMENTS]
#
# KEEP=1 leaves the cluster up, with the namespaces of failed tests, and the next KEEP=1 run reuses it.
set -euo pipefail

# shellcheck source=e2e/lib.sh
source "$(dirname "$0")/lib.sh"
cd "$ROOT"

reason=$(cluster check) || die "this machine cannot run the cluster tests: $reason"
use_tools "mongodb-${MONGODB_VERSION:-8.0}" python lua prometheus
need_rust
cargo test --locked --test e2e --no-run # here, where crates can be downloaded

own_cluster
start_cluster_mongodb
e2e/image.sh 9>&-

cluster exec kubectl delete namespace --selector pulse-operator.dev/e2e --wait=false >/dev/null
# Each test installs an operator of its own. This one only shows early that the chart and the image
# work, and leaves the CRD behind.
release=(pulse --namespace pulse-system --wait --timeout 3m)
cluster exec helm upgrade --install "${release[@]}" charts/pulse-operator --create-namespace \
    --values e2e/values.yaml --force-conflicts >"$LOGS/helm.log" 2>&1 ||
    die "the chart did not install: $(cat "$LOGS/helm.log"
        cluster exec kubectl logs --namespace pulse-system deployment/pulse --tail 20 2>&1)"
cluster exec helm uninstall "${release[@]}" >/dev/null

# The tests mostly wait for pods, so more of them run at once than a small machine has cores.
PULSE_TEST_MONGODB_URI=$MONGODB_URI RUST_TEST_THREADS=${RUST_TEST_THREADS:-4} \
    cluster exec cargo test --locked --offline --test e2e -- "$@"
