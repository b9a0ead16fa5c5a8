# shellcheck shell=bash
# What the suites with a device model share. Source it after ../lib.sh.

MODEL=$LAB_ROOT/tests/lab/model
# shellcheck source=tests/lab/model/budgets.sh
source "$MODEL/budgets.sh"
# The folder that `model_run` shows as /sys/class.
CLASSES=$LAB_TMP/class

((EUID == 0)) || lab_fail "a device model needs root, for its namespaces"
lab_apt build-essential iproute2 jq

# model_cc OUTPUT ARGUMENT...: compiles C into $LAB_TMP.
model_cc() {
    cc -O2 -g -Wall -Wextra -Werror -D_GNU_SOURCE -o "$LAB_TMP/$1" "${@:2}"
}

# model_files FOLDER NAME VALUE...: writes sysfs files.
model_files() {
    local folder=$1
    shift
    while (($#)); do
        mkdir -p "$(dirname "$folder/$1")"
        echo "$2" >"$folder/$1"
        shift 2
    done
}

# model_run [SETTING=NUMBER...] -- COMMAND...: runs the command on $LAB_TMP/model, with the variables
# in the array `model_environment`. What it and the model wrote to standard error stays in
# $LAB_TMP/stderr.
model_run() {
    local settings=() status=0
    while [[ $1 != -- ]]; do
        settings+=("$1")
        shift
    done
    # shellcheck disable=SC2154 # Each model's own lib.sh sets it.
    "$MODEL/host" "$CLASSES" "$LAB_TMP/model" "${settings[@]}" -- \
        timeout "${MODEL_TIMEOUT:-600}" env "${model_environment[@]}" "${@:2}" 2>"$LAB_TMP/stderr" || status=$?
    cat "$LAB_TMP/stderr" >&2
    return "$status"
}

# model_saw COUNTER...: each of these happened in the last run.
model_saw() {
    local counter
    for counter; do
        grep -q "^model: $counter " "$LAB_TMP/stderr" || lab_fail "the model saw no $counter"
    done
}

# The rest needs `tautline`, the path of the binary.

# model_check PROVIDER "COUNTER..." SETTING...: the provider conforms, while the model sees those.
model_check() {
    local cut=()
    if lab_quick && (($# > 2)); then cut=(--quick); fi
    # shellcheck disable=SC2154
    model_run "${@:3}" -- "$tautline" check -p "$1" --timeout 60 --json "${cut[@]}" | tee "$LAB_TMP/result"
    jq -e --arg name "$1" '.provider == $name and .passed > 0 and .failed == 0' "$LAB_TMP/result"
    # shellcheck disable=SC2086 # A list.
    model_saw $2
}

# model_refusal TEXT [SETTING...] -- COMMAND...: the command fails by itself, and says the text.
model_refusal() {
    local status=0
    model_run "${@:2}" >"$LAB_TMP/result" || status=$?
    cat "$LAB_TMP/result"
    ((status == 1 || status == 61)) || lab_fail "the exit status is $status"
    ! grep VIOLATION "$LAB_TMP/stderr" || lab_fail "the device was misused"
    grep -qF "$1" "$LAB_TMP/stderr" "$LAB_TMP/result" || lab_fail "nothing says '$1'"
}

# model_with FILE VALUE COMMAND...: runs the command while a file of sysfs holds another value.
model_with() {
    local before
    before=$(<"$1")
    echo "$2" >"$1"
    "${@:3}"
    echo "$before" >"$1"
}

# model_across PROVIDER DEVICE DEVICE ARGUMENT...: runs the binary between the model's two NICs.
model_across() {
    model_run -- "$MODEL/across" "$tautline" "$@"
}

# model_faults PROVIDER SILENCE_MS: the fault tests that suit any provider pass on this one.
model_faults() {
    local faults kills=90 cases=(kills::every silence::a_stopped_peer exits::everything)
    faults=$(lab_faults)
    if lab_quick; then kills=6; else cases+=(exits:: floods::unexpected floods::two_peers servers:: waiting::); fi
    model_run -- "TAUTLINE_TEST_PROVIDERS=$1" "TAUTLINE_TEST_KILLS=$kills" "TAUTLINE_TEST_SILENCE_MS=$2" \
        "$faults" --test-threads=1 "${cases[@]}"
    grep "^$1: $kills kills" "$LAB_TMP/stderr"
}
