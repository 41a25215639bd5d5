#!/usr/bin/env bash
# Installs the tools that the tests and the demo need into a cache, and prints their PATH entries.
#
#   PATH=$(scripts/tools.sh GROUP...):$PATH
#
# mongodb-8.0, mongodb-7.0   mongod and mongos
# python                     Python with pymongo, and the libraries that check our requests and our OpenAPI file
# linters                    shellcheck, ruff, mypy, selene and actionlint
# faketime                   libfaketime, to give a worker a wrong clock
# lua                        the Lua version that Argo CD embeds
# node                       Node.js, with Biome and TypeScript
# prometheus                 a Prometheus server and promtool (Debian or Ubuntu only)
# rivals                     NATS, PostgreSQL, Redis and their Node clients, for the benchmark (Debian or Ubuntu only)
# helm                       helm and kubectl
# cluster                    a Kubernetes node and buildah (Debian or Ubuntu only)
set -euo pipefail

# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

conda_packages() {
    need micromamba "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    local output # --quiet would hide the errors too
    output=$(micromamba create --yes --root-prefix "$PULSE_CACHE/mamba" --prefix "$prefix" \
        --override-channels --channel conda-forge "$@" 2>&1) || die "could not install $*: $output"
}

# Unpacks packages under $prefix/debian. The lists are private, so this needs no root and installs
# nothing on the machine. A distribution keeps only its current versions, so these have no pin.
debian_packages() {
    need apt-get "Debian or Ubuntu is needed for $*"
    local apt=$prefix/apt package
    local options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache"
        -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$apt/lists/partial" "$apt/cache"
    # One unreachable source must not stop us: the download fails if it was one that we need.
    apt-get "${options[@]}" update || true
    (cd "$apt" && apt-get "${options[@]}" download "$@")
    for package in "$apt"/*.deb; do dpkg -x "$package" "$prefix/debian"; done
    rm -rf "$apt"
}

# Puts an unpacked program in bin/, with the libraries that were unpacked beside it.
expose() { # NAME [PROGRAM [ARGUMENT]]
    local program libraries
    program=$(find "$prefix/debian" -name "${2:-$1}" -type f -perm -u+x -path '*bin/*' -print -quit)
    [[ $program ]] || die "no package holds ${2:-$1}"
    libraries=$prefix/debian/usr/lib/$(uname -m)-linux-gnu
    rm -f "$prefix/bin/$1" # a file of that name would be a hard link into conda's cache
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" XTABLES_LIBDIR="%s/xtables" exec "%s" %s "$@"\n' \
        "$libraries" "$libraries" "$program" "${3:-}" >"$prefix/bin/$1"
    chmod +x "$prefix/bin/$1"
}

group_mongodb-8.0() { conda_packages mongodb=8.0.23; }
group_mongodb-7.0() { conda_packages mongodb=7.0.34; }
group_linters() { conda_packages shellcheck=0.11.0 ruff=0.16.9 mypy=2.3.0 actionlint=1.7.12 selene=0.29.0; }
group_faketime() { conda_packages libfaketime=0.9.8; }
group_lua() { conda_packages lua=5.1.5; }
group_helm() { conda_packages kubernetes-helm=4.2.0 kubernetes-client=1.34.3; }

group_python() {
    conda_packages python=3.15.1 pip
    "$prefix/bin/python" -m pip install --quiet --root-user-action ignore \
        pymongo==4.20.3 cloudevents==2.2.0 standardwebhooks==1.4.2 openapi-spec-validator==0.9.0
}

group_node() {
    conda_packages nodejs=26
    PATH=$prefix/bin:$PATH npm install --global --prefix "$prefix" --silent \
        @biomejs/biome@2.6.12 typescript@7.1.2 @types/node@26.6.13
}

group_prometheus() {
    # Newer releases have promtool in a package of its own; a pattern may match nothing.
    debian_packages prometheus '?exact-name(promtool)'
    mkdir "$prefix/bin"
    expose prometheus
    expose promtool
}

group_rivals() {
    conda_packages postgresql=18.6 redis-server=8.8.0
    debian_packages nats-server
    expose nats-server
    use_tools node
    npm install --prefix "$prefix/clients" --silent --ignore-scripts undici@8.14.1 \
        @nats-io/jetstream@3.4.0 @nats-io/transport-node@3.5.0 graphile-worker@0.18.0 bullmq@6.9.10 ioredis@6.2.0
}

group_cluster() {
    conda_packages kubernetes-server=1.34.3 kubernetes-node=1.34.3 etcd=3.4.16 cni-plugins=1.3.0 \
        buildah=1.43.0 runc=1 openssl=3
    debian_packages containerd busybox-static netavark iptables libxtables12 libip4tc2 libip6tc2 \
        libnftnl11 libmnl0 libnetfilter-conntrack3 libnfnetlink0
    local name
    for name in containerd containerd-shim-runc-v2 ctr; do expose "$name"; done
    for name in iptables iptables-save iptables-restore; do expose "$name" xtables-legacy-multi "$name"; done
    # Copied, not wrapped: images are made from this file.
    find "$prefix/debian" -name busybox -type f -path '*bin/*' -exec cp {} "$prefix/bin/" \;
}

# Conda environments cannot be moved, so each is built in a folder of its own and then published
# by one atomic symlink. Nobody sees half of one, and the loser of a race drops its copy.
install_group() { # GROUP LINK
    echo "Installing $1 into $PULSE_CACHE" >&2
    mkdir -p "$PULSE_CACHE/tools"
    attempt=$(mktemp -d "$2.XXXXXX")
    prefix=$attempt/env
    chmod 755 "$attempt"
    "group_$1" >&2
    if ln -sn "$prefix" "$2" 2>/dev/null; then attempt=; fi
    [[ -d $2/bin ]] || die "$2 is damaged; delete it and try again"
    drop_attempt
}

attempt=
drop_attempt() { if [[ $attempt ]]; then rm -rf "$attempt"; fi; }
on_exit drop_attempt

(($#)) || die "usage: tools.sh GROUP..."
entries=
for group; do
    # The recipe's checksum is in the name, so a new pin makes a new installation.
    recipe=$(declare -f "group_$group") || die "unknown group '$group'; the top of $0 lists them"
    link=$PULSE_CACHE/tools/$group-$(tr -d ' \n;' <<<"$recipe" | cksum | cut -d' ' -f1)
    [[ -d $link/bin ]] || install_group "$group" "$link"
    entries+=${entries:+:}$link/bin
done
echo "$entries"
