# shellcheck shell=bash disable=SC2034 # the scripts that source this use the variables
# What the scripts around the local cluster share. Source it.

# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib.sh"

# Each checkout has clusters of its own.
: "${CLUSTER_STATE:=$PULSE_CACHE/clusters/${CLUSTER_NAME:-e2e}-$(cksum <<<"$ROOT" | cut -d' ' -f1)}"
[[ $CLUSTER_STATE == /* ]] || CLUSTER_STATE=$PWD/$CLUSTER_STATE
export CLUSTER_STATE=${CLUSTER_STATE%/}
DATA=$CLUSTER_STATE/data
LOGS=$CLUSTER_STATE/logs
CGROUP=pulse-$(cksum <<<"$CLUSTER_STATE" | cut -d' ' -f1)
NODE_IP=10.244.0.1 # the bridge: pods reach servers started with `cluster exec` at this address

cluster() { "$ROOT/e2e/cluster.sh" "$@" 9>&-; }

# Makes this run the cluster's only user, starts the cluster, and sees to its end. With KEEP=1 a
# running cluster is reused, and stays.
own_cluster() {
    mkdir -p "$CLUSTER_STATE"
    exec 9>"$CLUSTER_STATE/lock"
    flock -n 9 || die "another run is using $CLUSTER_STATE; wait for it, or set CLUSTER_STATE to another folder"
    on_exit release_cluster
    [[ ${KEEP:-} == 1 ]] || cluster down
    cluster up
}

release_cluster() { # EXIT_STATUS
    if [[ ${KEEP:-} == 1 ]] && cluster exec true 2>/dev/null; then
        cat <<TEXT

The cluster is still up. Its logs are in $LOGS.
  export CLUSTER_STATE=$CLUSTER_STATE
  e2e/cluster.sh exec kubectl get psub,pods --all-namespaces
  e2e/cluster.sh exec bash    # a shell with kubectl and helm
  e2e/cluster.sh down
TEXT
        return
    fi
    cluster down
    case $1 in
    0 | 129 | 130 | 143) rm -rf "$LOGS" ;;
    *) echo "Logs are in $LOGS" >&2 ;;
    esac
}

# Starts a replica set that pods can reach and that ends with the cluster. Sets MONGODB_URI.
start_cluster_mongodb() {
    local uri_file=$DATA/mongodb-uri deadline=$((SECONDS + 180))
    "$ROOT/scripts/tools.sh" "mongodb-${MONGODB_VERSION:-8.0}" python >/dev/null # the cluster has no way out
    if [[ ! -s $uri_file ]]; then
        # shellcheck disable=SC2016 # the inner shell expands these
        MONGODB_ADDRESS=$NODE_IP MONGODB_LOG=$LOGS/mongod.log \
            cluster exec setsid --fork "$ROOT/scripts/with-mongod.sh" \
            sh -c 'echo "$PULSE_TEST_MONGODB_URI" >"$1" && exec sleep infinity' - "$uri_file" \
            </dev/null >"$LOGS/with-mongod.log" 2>&1
    fi
    until [[ -s $uri_file ]]; do
        ((SECONDS < deadline)) || die "MongoDB did not start: $(cat "$LOGS/with-mongod.log")"
        sleep 0.2
    done
    MONGODB_URI=$(<"$uri_file")
}
