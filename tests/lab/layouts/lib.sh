# shellcheck shell=bash
# For suites that check a spec against a vendor's header. Source it after ../lib.sh.

# lab_layout SPEC_FILE [CC_FLAG...]: fails unless every item of the spec is as layouts/NAME.h says.
lab_layout() {
    local spec=$1 generator
    shift
    generator=$(lab_example layout_probe)
    "$generator" "$spec" >"$LAB_TMP/probe.c" &&
        cc -Wall -Wextra -Werror "$@" -include "$LAB_ROOT/tests/lab/layouts/$(basename "$spec" .toml).h" \
            -o "$LAB_TMP/probe" "$LAB_TMP/probe.c" &&
        "$LAB_TMP/probe"
}

# lab_layout_notices SPEC_FILE SED_SCRIPT TEXT [CC_FLAG...]: the check fails, and prints the text,
# once the script has planted a mistake in a copy of the spec.
lab_layout_notices() {
    local copy=$LAB_TMP/${1##*/} output
    sed "$2" "$1" >"$copy"
    if output=$(lab_layout "$copy" "${@:4}" 2>&1); then
        lab_fail "the planted mistake went unnoticed"
    fi
    [[ $output == *"$3"* ]] || lab_fail "expected '$3' in: $output"
}
