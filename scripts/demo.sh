#!/usr/bin/env bash
# Declares a subscription, publishes events and shows them arrive. Succeeds only if every one did.
#
# It runs on a throw-away cluster, which KEEP=1 leaves up. Where pods cannot run, or with
# NO_CLUSTER=1, the same manifest goes through `pulse worker -f`.
set -euo pipefail

CLUSTER_NAME=demo
# shellcheck source=e2e/lib.sh
source "$(dirname "$0")/../e2e/lib.sh"
cd "$ROOT"

PSUB=psub/billing-orders
published=0

say() { printf '\n# %s\n' "$*"; }

show() { # COMMAND_LINE
    printf '$ %s\n' "$1"
    eval "$1"
}

wait_until() { # DESCRIPTION CMD...
    local deadline=$((SECONDS + 120))
    until "${@:2}"; do
        ((SECONDS < deadline)) || die "timed out waiting for $1"
        sleep 0.2
    done
}

# Starts the billing service, and writes the example manifest with its address: there is no DNS here.
start_billing() { # ADDRESS
    : >billing.log
    "$PYTHON" "$ROOT/scripts/demo_sink.py" "$1" >>billing.log 2>billing.errors </dev/null &
    background+=($!)
    wait_until "the billing service" test -s billing.log
    sed "s|http://billing/events|$(head -n 1 billing.log)|" "$ROOT/examples/subscription.yaml" >subscription.yaml
    export PULSE_MONGODB_URI=${PULSE_TEST_MONGODB_URI/\/\?//shop?}
}

publish() { # COUNT
    local last=$((published + $1))
    while ((published < last)); do
        published=$((published + 1))
        show "pulse publish order.created --data '{\"order\":$published}'"
    done
}

all_arrived() {
    local order
    for ((order = 1; order <= published; order++)); do
        grep -qF "{\"order\":$order}" billing.log || return 1
    done
}

show_arrivals() { # COUNT
    wait_until "all $published events to arrive" all_arrived
    show "tail -n $1 billing.log"
}

await_status() { # FIELD VALUE
    kubectl wait "$PSUB" --for "jsonpath={.status.$1}=$2" --timeout 2m >/dev/null
}

worker_identity() {
    kubectl get pods -o 'jsonpath={.items[*].metadata.uid} {.items[*].status.containerStatuses[*].restartCount}'
}

cluster_story() {
    # On a kept cluster, start over with a new resource and a new database.
    kubectl delete "$PSUB" --ignore-not-found --cascade=foreground >/dev/null 2>&1 || true
    start_billing "$NODE_IP"
    PULSE_MONGODB_URI=${PULSE_MONGODB_URI/shop/shop$RANDOM}
    ln -s "$ROOT/charts" charts

    say "Install the operator"
    show "helm upgrade --install pulse charts/pulse-operator -n pulse-system --create-namespace --wait \\
    --set image.repository=localhost/pulse,image.tag=e2e,image.pullPolicy=Never"

    say "Declare a subscription"
    kubectl delete secret mongodb --ignore-not-found >/dev/null
    show "kubectl create secret generic mongodb --from-literal=uri='$PULSE_MONGODB_URI'"
    show "cat subscription.yaml"
    show "kubectl apply -f subscription.yaml"
    show "kubectl wait $PSUB --for condition=Ready --timeout 2m"
    show "kubectl get psub,pods"

    say "Publish: the worker pod posts each event to the billing service"
    publish 3
    show_arrivals 3

    say "With no worker, the backlog rises"
    show "kubectl scale $PSUB --replicas 0"
    kubectl wait pods --all --for delete --timeout 2m >/dev/null
    publish 5
    await_status backlog.total 5
    show "kubectl get psub"

    say "With a worker again, it drains"
    show "kubectl scale $PSUB --replicas 1"
    show_arrivals 5
    await_status backlog.total 0
    kubectl wait "$PSUB" --for condition=Ready --timeout 2m >/dev/null
    show "kubectl get psub,pods"

    say "A higher configVersion is stored, and the running pod picks it up"
    local before
    before=$(worker_identity)
    show "kubectl patch $PSUB --type merge -p '{\"spec\":{\"configVersion\":1,\"maxRetries\":10}}'"
    await_status configVersion 1
    publish 1
    show_arrivals 1
    await_status backlog.total 0
    show "kubectl get psub,pods"
    [[ $(worker_identity) == "$before" ]] || die "the worker pod was restarted"
}

is_subscribed() {
    kill -0 "$1" 2>/dev/null || die "the worker ended: $(cat worker.log)"
    "$PYTHON" -c 'import sys, pymongo
database = pymongo.MongoClient(sys.argv[1]).get_database()
sys.exit(database["orionjs.pulse.subscriptions"].find_one() is None)' "$PULSE_MONGODB_URI"
}

local_story() {
    start_billing 127.0.0.1
    printf 'apiVersion: v1\nkind: Secret\nmetadata:\n  name: mongodb\nstringData:\n  uri: %s\n' \
        "$PULSE_MONGODB_URI" >secret.yaml

    say "Run a worker on the manifest"
    show "cat subscription.yaml"
    show "cat secret.yaml"
    show "pulse worker -f subscription.yaml -f secret.yaml >worker.log 2>&1 &"
    background+=($!)
    wait_until "the subscription" is_subscribed $!

    say "Publish: the worker posts each event to the billing service"
    publish 5
    show_arrivals 5
    show "cat worker.log"
}

background=()
end_story() {
    if [[ $story == cluster_story && ${KEEP:-} == 1 ]]; then
        printf '\nTo publish more:\n  CLUSTER_STATE=%s e2e/cluster.sh exec %s\n  tail %s\n' "$CLUSTER_STATE" \
            "$CARGO_TARGET_DIR/debug/pulse publish order.created --data '{}' --mongodb-uri '${PULSE_MONGODB_URI:-}'" \
            "$folder/billing.log"
        return
    fi
    if ((${#background[@]})); then kill "${background[@]}" 2>/dev/null || true; fi
    wait
    rm -rf "$folder"
}

# The script runs itself again beside MongoDB, with the story's name as its argument.
if story=${1:-} && [[ $story ]]; then
    PYTHON=$(scripts/tools.sh python)/python
    PATH=$CARGO_TARGET_DIR/debug:$PATH
    folder=$(mktemp -d "${TMPDIR:-/tmp}/pulse-demo.XXXXXX")
    on_exit end_story
    cd "$folder"
    "$story"
    say "All $published events arrived."
    exit
fi

say "Build pulse; the first time takes a few minutes"
build_pulse --profile dev
reason="NO_CLUSTER is set"
if [[ ${NO_CLUSTER:-} != 1 ]] && reason=$(cluster check); then
    say "Start Kubernetes and MongoDB, and build the image"
    own_cluster
    start_cluster_mongodb
    e2e/image.sh 9>&-
    PULSE_TEST_MONGODB_URI=$MONGODB_URI cluster exec scripts/demo.sh cluster_story
else
    say "No cluster, because $reason. The same manifest runs on a local MongoDB instead."
    scripts/with-mongod.sh scripts/demo.sh local_story
fi
