# shellcheck shell=bash
# Holding a provider to budgets of the calls that a device model counts as costly.

# lab_cost FILE COUNTER...: the sum of the totals that a model printed.
lab_cost() {
    awk -v names=" ${*:2} " '$1 == "model:" && index(names, " " $2 " ") {sum += $3} END {print sum + 0}' "$1"
}

# lab_budgets PROVIDER FILE RUNNER...: 1,000 long messages cost no more registrations than 10, and
# one more window for 100 peers costs at most one. The runner leaves the model's
# totals in the file.
lab_budgets() {
    local provider=$1 totals=$2 runner=("${@:3}") trial tautline few many flag peers=${BUDGET_PEERS:-100}
    trial=$(lab_example nic_trial)
    tautline=$(lab_tautline)
    cost() {
        "${runner[@]}" "$trial" "$provider" "$@" >&2
        lab_cost "$totals" registrations invalidations
    }
    few=$(cost messages 10)
    many=$(cost messages 1000)
    ((few > 0 && many == few)) || lab_fail "10 long messages cost $few calls, and 1,000 cost $many"
    few=$(cost windows "$peers" 1)
    many=$(cost windows "$peers" 2)
    ((few > 0 && many <= few + 1)) || lab_fail "one window cost $few calls, and two cost $many"
    for flag in --alloc --verify; do
        "${runner[@]}" "$tautline" bench -p "$provider" --size 256K --seconds 0.2 --timeout 60 --json $flag |
            jq -se '., (length > 0 and all(.registrations == 0))'
    done
}
