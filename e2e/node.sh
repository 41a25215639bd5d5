#!/usr/bin/env bash
# The first process in the namespaces that cluster.sh makes: starts Kubernetes there, and stays.
set -euo pipefail

# shellcheck source=e2e/lib.sh
source "$(dirname "$0")/lib.sh"

PKI=$DATA/pki
TOOLS=$(dirname "$(command -v kubelet)")/..
POD_CIDR=10.244.0.0/24
SERVICE_CIDR=10.96.0.0/16
API_SERVICE_IP=10.96.0.1
PAUSE_IMAGE=localhost/pause:local

start() { "$@" >"$LOGS/$1.log" 2>&1 & }

wait_for() { # DESCRIPTION CMD...
    local what=$1 deadline=$((SECONDS + 180))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "timed out waiting for $what"
        sleep 0.25
    done
    echo "${SECONDS}s: $what"
}

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/$1.key"; }

new_cert() { # NAME SUBJECT [openssl options]
    new_key "$1"
    openssl req -x509 -days 30 -key "$PKI/$1.key" -subj "$2" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" \
        -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
        "${@:3}" -out "$PKI/$1.crt"
}

new_user() { # NAME SUBJECT [openssl options]
    new_cert "$@"
    cat >"$DATA/$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: local
contexts: [{name: local, context: {cluster: local, user: $1}}]
clusters: [{name: local, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}}]
YAML
}

make_pki() {
    mkdir -m 700 "$PKI"
    new_key ca
    openssl req -x509 -days 30 -key "$PKI/ca.key" -subj /CN=test-ca \
        -addext keyUsage=critical,keyCertSign -out "$PKI/ca.crt"
    new_key service-accounts
    new_cert apiserver /CN=kube-apiserver \
        -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:$API_SERVICE_IP,DNS:kubernetes.default.svc"
    new_user admin /O=system:masters/CN=admin
    new_user controller-manager /CN=system:kube-controller-manager
    new_user scheduler /CN=system:kube-scheduler
    new_user proxy /CN=system:kube-proxy
    new_user kubelet /O=system:nodes/CN=system:node:node -addext "subjectAltName=IP:$NODE_IP"
}

make_network() {
    busybox hostname node
    printf '127.0.0.1 localhost\n%s node\n' "$NODE_IP" >"$DATA/hosts"
    mount -n --bind "$DATA/hosts" /etc/hosts
    ip() { busybox ip "$@"; }
    ip link set lo up
    ip link add cni0 type bridge
    ip link set cni0 address 02:00:0a:f4:00:01 # otherwise it changes as pods come and go
    ip addr add "$NODE_IP/24" dev cni0
    ip link set cni0 up
    # With no default route, connect() to a ClusterIP would fail before iptables sees it.
    ip route add "$SERVICE_CIDR" dev cni0
}

start_control_plane() {
    start etcd --data-dir "$DATA/etcd" --unsafe-no-fsync --listen-peer-urls http://127.0.0.1:2380 \
        --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
    start kube-apiserver --etcd-servers http://127.0.0.1:2379 \
        --advertise-address "$NODE_IP" --service-cluster-ip-range "$SERVICE_CIDR" \
        --authorization-mode Node,RBAC --client-ca-file "$PKI/ca.crt" \
        --enable-admission-plugins NodeRestriction,OwnerReferencesPermissionEnforcement \
        --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
        --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file "$PKI/service-accounts.key" \
        --service-account-signing-key-file "$PKI/service-accounts.key" \
        --kubelet-client-certificate "$PKI/admin.crt" --kubelet-client-key "$PKI/admin.key" \
        --kubelet-certificate-authority "$PKI/ca.crt" --kubelet-preferred-address-types InternalIP
    wait_for "API server ready" kubectl get --raw /readyz
    start kube-controller-manager --kubeconfig "$DATA/controller-manager.kubeconfig" \
        --leader-elect=false --secure-port 0 --use-service-account-credentials \
        --kube-api-qps 200 --kube-api-burst 400 --node-monitor-grace-period 10m \
        --service-account-private-key-file "$PKI/service-accounts.key" --root-ca-file "$PKI/ca.crt" \
        --flex-volume-plugin-dir "$DATA/volume-plugins"
}

# Keeps the node's fixed paths and kernel settings off the host.
isolate_node() {
    mount -n -t tmpfs tmpfs /run
    mkdir "$DATA/var-lib" "$DATA/var-log" "$DATA/sysctl"
    mount -n --bind "$DATA/var-lib" /var/lib
    mount -n --bind "$DATA/var-log" /var/log
    # The kubelet insists on these host-wide values. Show it plain files that already hold them.
    local setting file
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$DATA/sysctl/$(basename "${setting%=*}")
        echo "${setting#*=}" >"$file"
        mount -n --bind "$file" "/proc/sys/${setting%=*}"
    done
    mount -n --make-rshared / # shared among our own mounts only: unshare has cut them off from the host
    echo 1 >/proc/sys/net/ipv4/ip_forward # both of these belong to the network namespace
    echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
}

make_cgroup() {
    local hierarchy file controller
    for hierarchy in $(findmnt -rn -t cgroup,cgroup2 -o TARGET); do mkdir -p "$hierarchy/$CGROUP"; done
    if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then # version 2: a group has what its parent hands down
        for controller in $(</sys/fs/cgroup/cgroup.controllers); do
            echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
        done
    else
        for file in cpuset.cpus cpuset.mems; do # a new version 1 cpuset is empty
            cat "/sys/fs/cgroup/cpuset/$file" >"/sys/fs/cgroup/cpuset/$CGROUP/$file"
        done
    fi
}

# The sandbox image: a static busybox that sleeps, packed by hand as a docker-archive.
import_pause_image() {
    local dir=$DATA/pause
    install -D -m 755 "$(command -v busybox)" "$dir/root/busybox"
    tar -C "$dir/root" -cf "$dir/layer.tar" busybox
    cat >"$dir/config.json" <<JSON
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"User": "65535:65535", "Entrypoint": ["/busybox", "sleep", "inf"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <"$dir/layer.tar" | cut -c1-64)"]}}
JSON
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$PAUSE_IMAGE\"], \"Layers\": [\"layer.tar\"]}]" \
        >"$dir/manifest.json"
    tar -C "$dir" -c manifest.json config.json layer.tar | ctr -n k8s.io images import - >/dev/null
}

start_containerd() {
    mkdir "$DATA/cni"
    cat >"$DATA/cni/10-bridge.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$POD_CIDR", "routes": [{"dst": "$SERVICE_CIDR"}]}}]}
JSON
    cat >"$DATA/containerd.toml" <<TOML
version = 2
root = "$DATA/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"] # would create /opt/containerd
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE_IMAGE"
restrict_oom_score_adj = true # a negative score needs CAP_SYS_RESOURCE
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$TOOLS/lib/cni"
conf_dir = "$DATA/cni"
TOML
    start containerd --config "$DATA/containerd.toml"
    wait_for "containerd ready" ctr --connect-timeout 1s version
    import_pause_image
}

start_node() {
    cat >"$DATA/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $NODE_IP
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
tlsCertFile: $PKI/kubelet.crt
tlsPrivateKeyFile: $PKI/kubelet.key
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: $DATA/volume-plugins
cgroupDriver: cgroupfs
cgroupRoot: /$CGROUP
failCgroupV1: false
failSwapOn: false
maxPods: 240
oomScoreAdj: 0
resolvConf: ""                          # pods must not inherit the host's name servers
imageGCHighThresholdPercent: 100        # a collected image could never be pulled again
evictionHard: {memory.available: 100Mi} # no disk thresholds: the disk is shared
syncFrequency: 5s                       # mounted Secrets and ConfigMaps refresh quickly
YAML
    start kube-scheduler --kubeconfig "$DATA/scheduler.kubeconfig" --leader-elect=false --secure-port 0
    start kubelet --config "$DATA/kubelet.yaml" --kubeconfig "$DATA/kubelet.kubeconfig" --node-ip "$NODE_IP"
    wait_for "node registered" kubectl get node node
    # --conntrack-max-per-core 0 leaves the host-wide conntrack table size alone.
    start kube-proxy --kubeconfig "$DATA/proxy.kubeconfig" --proxy-mode iptables --cluster-cidr "$POD_CIDR" \
        --conntrack-max-per-core 0 --oom-score-adj 0
    wait_for "node schedulable" node_is_schedulable
    wait_for "Services routed" services_are_routed
}

node_is_schedulable() {
    [[ $(kubectl get node node -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

services_are_routed() { kubectl --server "https://$API_SERVICE_IP" --request-timeout 1s get --raw /readyz; }

[[ $$ == 1 ]] || die "only cluster.sh starts this"
make_network
make_pki
isolate_node
make_cgroup
start_containerd
start_control_plane
start_node
wait_for "controllers running" kubectl get serviceaccount/default configmap/kube-root-ca.crt
touch "$DATA/ready"
sleep infinity &
wait $! # bash reaps orphans while it waits
