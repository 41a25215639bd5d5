# shellcheck shell=bash
# What the project's scripts share. Source it.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PULSE_CACHE=${PULSE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pulse-operator}
[[ $PULSE_CACHE == /* ]] || PULSE_CACHE=$PWD/$PULSE_CACHE

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

need() { # PROGRAM HOW_TO_GET_IT
    command -v "$1" >/dev/null || die "$1 is missing: $2"
}

need_rust() {
    need cargo "install Rust from https://rustup.rs"
    need cc "install a C compiler (Debian and Ubuntu: build-essential; macOS: xcode-select --install)"
}

# Installs the groups of tools.sh if need be, and puts them first on PATH.
use_tools() { # GROUP...
    local entries
    entries=$("$ROOT/scripts/tools.sh" "$@") || exit
    export PATH=$entries:$PATH
}

# Runs FUNCTION however the script ends, with the exit status as its argument. A second Ctrl-C
# does not cut it short.
on_exit() { # FUNCTION
    # shellcheck disable=SC2064,SC2154 # the name expands now, the status later
    trap "status=\$?; trap '' INT TERM HUP; $1 \$status" EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
}

# Builds the binary, and exports the absolute CARGO_TARGET_DIR that holds it.
build_pulse() { # [OPTIONS OF CARGO]
    need_rust
    cargo build --locked --manifest-path "$ROOT/Cargo.toml" --bin pulse "$@"
    CARGO_TARGET_DIR=$(cargo metadata --manifest-path "$ROOT/Cargo.toml" --no-deps --format-version 1 |
        sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    export CARGO_TARGET_DIR
}
