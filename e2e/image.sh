#!/usr/bin/env bash
# Builds the project's Dockerfile and loads the result into the running cluster, as
#
#   localhost/pulse:e2e       the image
#   localhost/pulse:e2e-next  the same under another name, for upgrades
#   localhost/service:e2e     examples/service.rs, a handler built on the library
#   localhost/busybox:e2e     a shell, httpd and nc, for sidecars
#
# No registry is needed: the two base images are stand-ins, made of this machine's toolchain and
# C library. The build shares the caller's target folder and cargo home, so nothing compiles twice.
set -euo pipefail

# shellcheck source=e2e/lib.sh
source "$(dirname "$0")/lib.sh"

IMAGE=localhost/pulse:e2e
WORK=$DATA/image
LIMITS=(--isolation chroot --network host --ulimit nofile=4096:4096 --ulimit nproc=4096:4096)

buildah() {
    CONTAINERS_CONF=$WORK/containers.conf command buildah --root "$WORK/storage" --runroot /run/buildah \
        --storage-driver overlay "$@"
}

image_from_folder() { # NAME FOLDER [options of buildah config]
    local container
    container=$(buildah from --signature-policy "$POLICY" scratch)
    buildah add --quiet "$container" "$2" /
    buildah config "${@:3}" "$container"
    buildah commit --quiet --rm --signature-policy "$POLICY" "$container" "$1" >/dev/null
}

load() { # NAME
    buildah push --quiet --signature-policy "$POLICY" "$1" "docker-archive:$WORK/image.tar:$1"
    ctr -n k8s.io images import "$WORK/image.tar" >/dev/null
    rm "$WORK/image.tar"
}

# Empty but for its links: the toolchain is mounted into it.
make_builder_base() {
    local root=$WORK/builder name settings=()
    mkdir -p "$root/tmp"
    for name in bin lib lib64; do ln -s "usr/$name" "$root/$name"; done
    # Whatever changes how cargo compiles has to match the caller's, or it would start again.
    for name in $(compgen -e | grep -E '^(CARGO_(HOME|TARGET_DIR|INCREMENTAL|PROFILE_.*)|RUSTFLAGS|CC|CFLAGS)$'); do
        settings+=(--env "$name=${!name}")
    done
    image_from_folder localhost/builder-base "$root" "${settings[@]}" \
        --env "PATH=$RUST_SYSROOT/bin:/usr/local/bin:/usr/bin" --env CARGO_NET_OFFLINE=true
}

# What the real base offers the binary: shared libraries and CA certificates.
make_runtime_base() {
    local root=$WORK/runtime file
    for file in $(ldd "$CARGO_TARGET_DIR/debug/pulse" | grep -o '/[^ ]*'); do install -D "$file" "$root$file"; done
    install -D -m 644 "$TOOLS/ssl/cacert.pem" "$root/etc/ssl/certs/ca-certificates.crt"
    install -d -m 1777 "$root/tmp"
    image_from_folder localhost/runtime-base "$root" --env PATH=/usr/local/bin
}

make_busybox() {
    local root=$WORK/busybox applet
    install -D "$TOOLS/bin/busybox" "$root/bin/busybox"
    install -d -m 1777 "$root/tmp"
    for applet in $(busybox --list | grep -vx busybox); do ln -s busybox "$root/bin/$applet"; done
    image_from_folder localhost/busybox:e2e "$root" --env PATH=/bin --user 65532:65532 --cmd sh
}

make_service() {
    cp -r "$WORK/runtime" "$WORK/service"
    install "$CARGO_TARGET_DIR/debug/examples/service" "$WORK/service/"
    image_from_folder localhost/service:e2e "$WORK/service" --entrypoint '["/service"]'
}

# Runs inside the cluster, so that buildah's mounts and files end with it.
build() {
    TOOLS=$(dirname "$(command -v kubelet)")/..
    POLICY=$TOOLS/etc/containers/policy.json
    umask 022
    mkdir -p "$WORK"
    printf '[engine]\nhelper_binaries_dir = ["%s"]\n' "$TOOLS/debian/usr/lib/podman" >"$WORK/containers.conf"
    rm -rf "$WORK"/{builder,runtime,busybox,service,image.tar}
    make_builder_base
    make_runtime_base
    make_busybox
    make_service
    buildah build --pull=never --signature-policy "$POLICY" "${LIMITS[@]}" --tag "$IMAGE" \
        --build-arg BUILDER_IMAGE=localhost/builder-base --build-arg RUNTIME_IMAGE=localhost/runtime-base \
        --build-arg CARGO_PROFILE=dev \
        -v /usr:/usr:ro -v /etc/alternatives:/etc/alternatives:ro -v "$RUST_SYSROOT:$RUST_SYSROOT:ro" \
        -v "$CARGO_HOME:$CARGO_HOME" -v "$CARGO_TARGET_DIR:$CARGO_TARGET_DIR" "$ROOT"
    load "$IMAGE"
    load localhost/busybox:e2e
    load localhost/service:e2e
    ctr -n k8s.io images tag --force "$IMAGE" "$IMAGE-next"
    buildah rmi --all --force
}

if [[ ${1:-} == --inside ]]; then
    build
    exit
fi

cd "$ROOT"
build_pulse --example service # here, where crates can be downloaded
inputs=$(cat "$CARGO_TARGET_DIR"/debug/{pulse,examples/service} Dockerfile .dockerignore e2e/image.sh | cksum)
if [[ $inputs != "$(cat "$WORK/inputs" 2>/dev/null)" ]]; then
    CARGO_HOME=${CARGO_HOME:-$HOME/.cargo} RUST_SYSROOT=$(rustc --print sysroot) \
        cluster exec e2e/image.sh --inside >"$LOGS/image.log" 2>&1 ||
        die "the image did not build: $(tail -n 30 "$LOGS/image.log")"
    echo "$inputs" >"$WORK/inputs"
fi
echo "$IMAGE is on the node after $SECONDS s"
