# shellcheck shell=bash
# For suites that run the vendors' libraries on a device model. Source it after ../lib.sh.

# shellcheck source=tests/lab/model/budgets.sh
source "$LAB_ROOT/tests/lab/model/budgets.sh"

nic_sources=$LAB_ROOT/tests/lab/nic
nic_flags=(-O2 -Wall -Wextra -Werror)
# The prefix of the rdma-core to run; empty for Debian's.
nic_prefix=

# nic_build mlx5|efa VENDOR:DEVICE [CC_FLAG...]: the model, the shim, and a sysfs that lists NIC_0.
nic_build() {
    local nic=$1 id=${2^^} class=$LAB_TMP/sys/class
    ((EUID == 0)) || lab_fail "showing a device in /sys needs root"
    lab_apt libibverbs-dev ibverbs-providers iproute2 jq valgrind
    cc "${nic_flags[@]}" "${@:3}" -o "$LAB_TMP/model" "$nic_sources"/{model,uverbs,"$nic"}.c
    cc "${nic_flags[@]}" -shared -fPIC -o "$LAB_TMP/shim.so" "$nic_sources/shim.c"
    cc "${nic_flags[@]}" -o "$LAB_TMP/vendor" "$nic_sources/vendor.c" -libverbs -lefa
    while read -r file text; do
        mkdir -p "$(dirname "$class/$file")"
        echo "$text" >"$class/$file"
    done <<END
infiniband_verbs/abi_version 6
infiniband_verbs/uverbs0/abi_version 1
infiniband_verbs/uverbs0/dev 1:3
infiniband_verbs/uverbs0/ibdev ${nic}_0
infiniband/${nic}_0/node_type 1: CA
infiniband/${nic}_0/device/modalias pci:v0000${id%:*}d0000${id#*:}sv00000000sd00000000bc02sc00i00
infiniband/${nic}_0/ports/1/state 4: ACTIVE
infiniband/${nic}_0/ports/1/lid 0x7
infiniband/${nic}_0/ports/1/pkeys/0 0x7fff
infiniband/${nic}_0/ports/1/pkeys/1 0x8001
infiniband/${nic}_0/ports/1/gids/0 fe80:0000:0000:0000:0000:0000:0000:0001
END
    # libfabric reads the driver's name and the PCI address from links.
    mkdir "$class/$nic"
    mv "$class/infiniband/${nic}_0/device" "$class/0000:01:00.0"
    ln -s ../../0000:01:00.0 "$class/infiniband/${nic}_0/device"
    ln -s "../$nic" "$class/0000:01:00.0/driver"
    echo "0x${id%:*}" >"$class/0000:01:00.0/vendor"
    echo "0x${id#*:}" >"$class/0000:01:00.0/device"
}

# nic_run "MODEL_OPTION..." COMMAND...: runs the command on a host whose one device is a new model.
# It fails if the command does, or if the model saw a violation.
nic_run() {
    local options model status=0 socket=$LAB_TMP/model.socket
    read -ra options <<<"$1"
    rm -f "$socket"
    # The model stands for hardware, which does not wait for a processor.
    nice -n -15 "$LAB_TMP/model" "$socket" "${options[@]}" >"$LAB_TMP/costs" &
    model=$!
    until [[ -S $socket ]]; do
        kill -0 "$model"
        sleep 0.02
    done
    # shellcheck disable=SC2016 # The inner shell expands these.
    unshare --mount --net bash -ec 'mount --bind "$0" /sys/class; ip link set lo up; exec "$@"' "$LAB_TMP/sys/class" \
        timeout 15m env NIC_MODEL="$socket" LD_PRELOAD="$LAB_TMP/shim.so" \
        ${nic_prefix:+LD_LIBRARY_PATH="$nic_prefix/lib"} "${@:2}" || status=$?
    kill "$model" 2>/dev/null || true
    wait "$model" || status=$?
    return "$status"
}

# nic_budgets PROVIDER "MODEL_OPTION...": see `lab_budgets`.
nic_budgets() {
    lab_budgets "$1" "$LAB_TMP/costs" nic_run "$2"
}

# nic_objects TEXT COMMAND...: the model reports a violation with that text.
nic_objects() {
    local output
    if output=$(nic_run stepped "${@:2}" 2>&1); then
        lab_fail "the model did not object"
    fi
    [[ $output == *"VIOLATION: $1"* ]] || lab_fail "expected '$1' in: $output"
}

# nic_conforms PROVIDER "MODEL_OPTION..." [VARIABLE=VALUE...]: the unmodified binary passes its
# conformance suite.
nic_conforms() {
    local tautline cut=()
    tautline=$(lab_tautline)
    if lab_quick; then cut=(--quick); fi
    nic_run "$2" "${@:3}" "$tautline" check -p "$1" --timeout 60 --json "${cut[@]}" | tee "$LAB_TMP/check.json"
    jq -e --arg name "$1" '.provider == $name and .passed > 0 and .failed == 0' "$LAB_TMP/check.json"
}

# The fault tests, beside the kills, that suit any provider.
# shellcheck disable=SC2034 # The suites use it.
nic_more_faults=(connections::simultaneous exits::everything
    floods::two_peers waiting::every_pair waiting::an_event_loop)

# nic_faults TEST_BINARY PROVIDER TEST...: runs fault tests. `nic_on` is a command to run them under.
nic_on=()
nic_faults() {
    local kills=${NIC_KILLS:-90}
    if lab_quick; then kills=9; fi
    # Until it has connected, a peer's death is only silence.
    "${nic_on[@]}" env TAUTLINE_TEST_PROVIDERS="$2" TAUTLINE_TEST_KILLS="$kills" TAUTLINE_TEST_SILENCE_MS=5000 \
        "$1" --test-threads=1 "${@:3}" | tee "$LAB_TMP/faults.log"
    grep -q "^test result: ok. $(($# - 2)) passed" "$LAB_TMP/faults.log"
}

# nic_record NAME "MODEL_OPTION..." COMMAND...: keeps what the model saw in NAME.trace, and the
# command's output in NAME.out.
nic_record() {
    nic_run "stepped trace=$LAB_TMP/$1.trace $2" "${@:3}" >"$LAB_TMP/$1.out"
}

# nic_same PATTERN: the records `vendor` and `ours` have the same output, and the same lines of trace
# among those that match.
nic_same() {
    local lines
    lines=$(grep -cE "$1" "$LAB_TMP/vendor.trace")
    ((lines > 100)) || lab_fail "the model saw only $lines requests"
    if ! diff <(grep -E "$1" "$LAB_TMP/vendor.trace") <(grep -E "$1" "$LAB_TMP/ours.trace") >"$LAB_TMP/diff" ||
        ! diff "$LAB_TMP"/{vendor,ours}.out >"$LAB_TMP/diff"; then
        lab_fail "ours differs from the vendor's:"$'\n'"$(head "$LAB_TMP/diff")"
    fi
}

# nic_shows FILE TEXT...: a record holds each text, so the comparison covered those cases.
nic_shows() {
    local text
    for text in "${@:2}"; do
        grep -qE "$text" "$LAB_TMP/$1" || lab_fail "nothing in $1 matches '$text'"
    done
}

# nic_instructions SENDS COMMAND...: prints the instructions a send in the functions `measured_*`.
# A system call or an allocation there is a failure.
nic_instructions() {
    local counts=$LAB_TMP/callgrind.out instructions calls
    nic_run "" env LD_BIND_NOW=1 valgrind --quiet --tool=callgrind --toggle-collect='*measured_*' --collect-systime=yes \
        --compress-strings=no --callgrind-out-file="$counts" "${@:2}"
    read -r _ instructions calls _ < <(grep '^totals:' "$counts")
    ((instructions > $1)) || lab_fail "callgrind counted nothing"
    ((${calls:-0} == 0)) || lab_fail "$2 made $calls system calls"
    # Callgrind also lists the functions that ran only while it was not counting, with no cost.
    awk '/^fn=/ {inside = /^fn=(malloc|calloc|realloc|posix_memalign)/} inside && /^[0-9+*-]/ && $2 {exit 1}' \
        "$counts" || lab_fail "$2 allocated"
    echo $(((instructions + $1 / 2) / $1))
}

# nic_speed mlx5|efa PERIOD: we need at most 0.6 of the instructions of the vendor's faster interface,
# with one send in PERIOD signalled on both sides.
nic_speed() {
    local sends=3200 ours wr post
    lab_cargo_build --release --example nic_probe
    ours=$(nic_instructions $sends "$LAB_TARGET/release/examples/nic_probe" count "$1" $sends)
    wr=$(nic_instructions $sends "$LAB_TMP/vendor" count $sends "$2" wr)
    post=$(nic_instructions $sends "$LAB_TMP/vendor" count $sends "$2" post)
    echo "    instructions for an 8-byte send and a poll: $ours, against $wr (ibv_wr_*) and $post (ibv_post_send)"
    ((ours * 10 <= (wr < post ? wr : post) * 6)) || lab_fail "that is more than 0.6 of the vendor's"
}
