#!/usr/bin/env bash
# A throw-away single-node Kubernetes cluster that runs real pods and needs no registry.
#
#   cluster.sh check              succeed if this machine can run it; otherwise print why not
#   cluster.sh up                 start it; does nothing if it is already running
#   cluster.sh down               stop it and delete its data; logs are kept
#   cluster.sh exec CMD...        run CMD inside it, with kubectl and helm set up
#   cluster.sh import IMAGE.tar   load a docker-archive or OCI archive into the node
#
# CLUSTER_STATE names the folder for data and logs. Clusters with different folders run side by side.
#
# Everything runs in private network, mount, PID, UTS and IPC namespaces. There is no route out,
# ports never clash, and ending the namespace's first process ends every process and mount in it.
# Only the pods' cgroups are visible from the host, and `down` removes them.
set -euo pipefail

# shellcheck source=e2e/lib.sh
source "$(dirname "$0")/lib.sh"

NAMESPACES=(--net --mount --uts --ipc --pid)

cannot() {
    echo "$*"
    exit 1
}

check() {
    [[ $(uname) == Linux ]] || cannot "pods need Linux"
    ((EUID == 0)) || cannot "pods need root"
    command -v apt-get >/dev/null || cannot "containerd and iptables are taken from Debian's or Ubuntu's packages"
    unshare "${NAMESPACES[@]}" --fork --mount-proc true 2>/dev/null ||
        cannot "namespaces cannot be made here; a container has to be privileged"
    [[ -w /sys/fs/cgroup/cgroup.procs || -w /sys/fs/cgroup/memory ]] || cannot "/sys/fs/cgroup is not writable"
    [[ -d /proc/sys/net/bridge ]] || cannot "Services need a kernel module: run 'modprobe br_netfilter'"
    local path
    for path in "$ROOT" "$PULSE_CACHE" "$CLUSTER_STATE"; do
        case $path in /run/* | /var/lib/* | /var/log/*)
            cannot "$path would be hidden by the node's own /run, /var/lib and /var/log" ;;
        esac
    done
}

use_cluster() {
    use_tools cluster helm
    export KUBECONFIG=$DATA/admin.kubeconfig KUBECACHEDIR=$DATA/kubectl-cache TMPDIR=$DATA/tmp
    unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY
}

# Prints the host PID of the cluster's first process: the child of our `unshare`. Fails if there is
# none. The command line is checked so that a stale PID file never names somebody else's process.
init_pid() {
    local parent status
    parent=$(cat "$DATA/unshare.pid" 2>/dev/null) || return 1
    grep -qszxF -- "$CLUSTER_STATE" "/proc/$parent/cmdline" || return 1
    status=$(grep -lsx "PPid:[[:space:]]*$parent" /proc/[0-9]*/status) || true # processes come and go
    [[ $status ]] && echo "${status//[^0-9]/}"
}

up() {
    if init_pid >/dev/null && [[ -e $DATA/ready ]]; then return; fi
    local reason
    reason=$(check) || die "$reason"
    use_cluster
    down
    [[ ! -e $DATA ]] || die "$DATA exists and was not made by this script"
    mkdir -p "$DATA/tmp" "$LOGS"
    : >"$DATA/unshare.pid"
    setsid unshare "${NAMESPACES[@]}" --mount-proc --kill-child "$ROOT/e2e/node.sh" "$CLUSTER_STATE" \
        </dev/null >"$LOGS/node.log" 2>&1 &
    echo $! >"$DATA/unshare.pid"
    until [[ -e $DATA/ready ]]; do
        if ! kill -0 $! 2>/dev/null; then
            cat "$LOGS/node.log" >&2
            down
            die "the cluster did not start; see $LOGS"
        fi
        sleep 0.2
    done
    echo "Kubernetes is up after $SECONDS s"
}

down() {
    local pid cgroup
    if pid=$(init_pid); then
        kill -KILL "$pid" # the kernel then ends everything else in the PID namespace
        while [[ -e /proc/$pid ]]; do sleep 0.1; done
    fi
    for cgroup in /sys/fs/cgroup/"$CGROUP" /sys/fs/cgroup/*/"$CGROUP"; do
        if [[ -d $cgroup ]]; then find "$cgroup" -depth -type d -delete; fi
    done
    if [[ -e $DATA/unshare.pid ]]; then
        if [[ -d $DATA/var-log/pods ]]; then rm -rf "$LOGS/pods" && mv "$DATA/var-log/pods" "$LOGS/"; fi
        rm -rf --one-file-system "$DATA"
    fi
}

enter() {
    local pid
    pid=$(init_pid) || die "no cluster is up in $CLUSTER_STATE"
    use_cluster
    exec nsenter --target "$pid" "${NAMESPACES[@]}" env --chdir="$PWD" -- "$@"
}

case ${1:-} in
check | up | down) "$1" ;;
exec) enter "${2:?usage: exec CMD...}" "${@:3}" ;;
import) enter ctr -n k8s.io images import - <"${2:?usage: import IMAGE.tar}" ;;
*) die "usage: cluster.sh check | up | down | exec CMD... | import IMAGE.tar" ;;
esac
