# shellcheck shell=bash
# What every suite starts with:
#
#     # shellcheck source=tests/lab/lib.sh
#     source "$(dirname "$0")/../lib.sh"
#
# It turns on strict mode, reads `--quick`, and cleans up on exit. Assign a function's output to a
# variable before using it (`bin=$(lab_tautline)`), so that its failure ends the suite.
set -euo pipefail
shopt -s inherit_errexit

LAB_ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
LAB_TARGET=$(realpath -m "${CARGO_TARGET_DIR:-$LAB_ROOT/target}")
# shellcheck source=tests/lab/packages.sh
source "$LAB_ROOT/tests/lab/packages.sh"

case $* in
"") lab_cut=full ;;
--quick) lab_cut=quick ;;
*) lab_fail "usage: $0 [--quick]" ;;
esac

# A folder for this run alone.
LAB_TMP=$(mktemp -d -t tautline-lab.XXXXXX)
lab_deferred=()
trap lab_clean_up EXIT

# Succeeds in the short cut for CI.
lab_quick() { [[ $lab_cut == quick ]]; }

# lab_defer COMMAND...: runs the command on exit, latest first.
lab_defer() { lab_deferred=("${*@Q}" "${lab_deferred[@]}"); }

lab_clean_up() {
    local command namespace
    set +e
    for command in "${lab_deferred[@]}"; do eval "$command"; done
    disown -a # Or bash reports each job that is killed below.
    if [[ -e $LAB_TMP/namespaces ]]; then
        while read -r namespace; do
            ip netns pids "$namespace" | xargs -r kill -KILL 2>/dev/null
            ip netns delete "$namespace"
        done <"$LAB_TMP/namespaces"
    fi
    rm -rf "$LAB_TMP"
}

# lab_step DESCRIPTION COMMAND...: one named check. Its output is shown only if it fails.
lab_step() {
    local description=$1 started=$SECONDS status
    shift
    # Under `if` or `||`, bash would ignore failures in the middle of a function.
    set +e
    (
        set -e
        "$@"
    ) >"$LAB_TMP/step.log" 2>&1
    status=$?
    set -e
    if ((status)); then
        cat "$LAB_TMP/step.log" >&2
        lab_fail "$description: exit status $status"
    fi
    echo "ok  $description ($((SECONDS - started)) s)"
}

# bin=$(lab_tautline): the release binary, or the one that LAB_TAUTLINE names.
lab_tautline() {
    if [[ -n ${LAB_TAUTLINE:-} ]]; then
        [[ -x $LAB_TAUTLINE ]] || lab_fail "LAB_TAUTLINE: $LAB_TAUTLINE is not a program"
        realpath "$LAB_TAUTLINE"
    else
        lab_cargo_build --release --bin tautline
        echo "$LAB_TARGET/release/tautline"
    fi
}

# program=$(lab_example NAME): a debug build of an example.
lab_example() {
    lab_cargo_build --example "$1"
    echo "$LAB_TARGET/debug/examples/$1"
}

# lab_abi LIBRARY [CC_FLAG...]: our mirror agrees with the library's headers, signatures included.
lab_abi() {
    local printer
    lab_apt g++
    printer=$(lab_example c_abi)
    "$printer" "$1" | c++ -std=c++17 "${@:2}" -fsyntax-only -x c++ -
}

# tests=$(lab_faults): a release build of the fault tests, or the one that LAB_FAULTS names.
lab_faults() {
    [[ -z ${LAB_FAULTS:-} ]] || { realpath -e "$LAB_FAULTS" && return; }
    lab_apt jq
    cargo test --manifest-path "$LAB_ROOT/Cargo.toml" --workspace --release --test faults \
        --no-run --quiet --message-format json-render-diagnostics |
        jq -ern 'inputs | select(.target.name == "faults") | .executable'
}

# Selecting the whole workspace keeps the features the same, so every suite shares one build.
lab_cargo_build() {
    lab_quietly cargo build --manifest-path "$LAB_ROOT/Cargo.toml" --workspace \
        --config "$LAB_ROOT/.cargo/config.toml" "$@"
}

# host=$(lab_netns NAME): a network namespace with loopback up, for `ip netns exec "$host"`.
# It and its processes end with the suite.
lab_netns() {
    local namespace=${LAB_TMP##*/}-$1
    ((EUID == 0)) || lab_fail "making a network namespace needs root"
    lab_apt iproute2
    ip netns add "$namespace"
    echo "$namespace" >>"$LAB_TMP/namespaces"
    ip -n "$namespace" link set lo up
    echo "$namespace"
}

# lab_veth NAMESPACE DEVICE ADDRESS/BITS NAMESPACE DEVICE ADDRESS/BITS: a cable between two hosts.
lab_veth() {
    ip -n "$1" link add "$2" type veth peer name "$5" netns "$4"
    while (($#)); do
        ip -n "$1" address add "$3" dev "$2"
        ip -n "$1" link set "$2" up
        shift 3
    done
}
