#!/usr/bin/env bash
# Measures the operator with many subscriptions on one database. They have no workers, since one node
# cannot run so many pods; their Deployments and budgets are real.
#
#   e2e/scale.sh [COUNT]    500 by default
set -euo pipefail

# shellcheck source=e2e/lib.sh
source "$(dirname "$0")/lib.sh"
cd "$ROOT"

now_ms() { echo $((${EPOCHREALTIME/./} / 1000)); }
metric_sum() { awk -v pattern="$1" '$0 ~ pattern {sum += $NF} END {print sum + 0}' < <(scrape); }
scrape() { { printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3 && cat <&3; } 3<>/dev/tcp/127.0.0.1/18080; }
cpu_ticks() { awk '{print $14 + $15}' "/proc/$operator/stat"; }

manifests() {
    for ((n = 0; n < COUNT; n++)); do
        cat <<YAML
---
apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata: {name: topic-$n}
spec: {mongodb: {secretRef: {name: mongodb}}, consumerGroup: scale, topic: topic-$n, sink: {url: "http://sink/"}, workers: {replicas: 0}}
YAML
    done
}

start_operator() { # WHAT PATTERN: reports the time until the samples that match add up to COUNT
    local began
    began=$(now_ms)
    "$CARGO_TARGET_DIR/release/pulse" operator --worker-image unused --identity scale \
        --listen 127.0.0.1:18080 2>>"$LOGS/scale.log" &
    operator=$!
    until (($(metric_sum "$2" 2>/dev/null) >= COUNT)); do
        kill -0 "$operator" || die "the operator ended: see $LOGS/scale.log"
        sleep 1
    done
    echo "$1: $(($(now_ms) - began)) ms"
}

measure() {
    kubectl apply --filename crds >/dev/null
    kubectl wait --for condition=Established --filename crds >/dev/null
    kubectl create secret generic mongodb --from-literal "uri=${MONGODB_URI/\/\?//scale?}" >/dev/null
    manifests | kubectl create --filename - >/dev/null

    start_operator "$COUNT new subscriptions Ready" '^pulse_subscription_condition.*type="Ready"'
    local before began n
    sleep 15
    before=$(cpu_ticks)
    sleep 30
    echo "idle CPU: $((($(cpu_ticks) - before) * 100 / 30 / $(getconf CLK_TCK)))% of a core"
    for n in 0 1 2 3 4; do
        began=$(now_ms)
        kubectl patch psub "topic-$n" --type merge --patch '{"spec":{"configVersion":1}}' >/dev/null
        kubectl wait psub "topic-$n" --for 'jsonpath={.status.configVersion}=1' >/dev/null
        echo "a new version stored, with two runs of kubectl: $(($(now_ms) - began)) ms"
    done
    echo "connections to MongoDB: $(ss --no-header --tcp --processes dst "$NODE_IP" | grep -c "pid=$operator,")"
    awk '/VmHWM|RssAnon|RssFile/ {print $1, int($2 / 1024), "MB"}' "/proc/$operator/status"

    kill "$operator"
    wait "$operator"
    start_operator "all reconciled after a restart" '^pulse_operator_reconciles_total'
    kill "$operator"
}

export COUNT=${COUNT:-${1:-500}}
if [[ ${1:-} == --inside ]]; then
    measure
    exit
fi
reason=$(cluster check) || die "this machine cannot run a cluster: $reason"
build_pulse --release
KEEP='' # it needs an empty cluster
own_cluster
start_cluster_mongodb
MONGODB_URI=$MONGODB_URI cluster exec e2e/scale.sh --inside
