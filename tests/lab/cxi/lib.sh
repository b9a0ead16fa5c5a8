# shellcheck shell=bash
# Builds the Slingshot model and the stand-in libcxi. Source it after ../lib.sh.

# shellcheck source=tests/lab/model/lib.sh
source "$LAB_ROOT/tests/lab/model/lib.sh"

CXI=$LAB_ROOT/tests/lab/cxi

model_environment=(
    "LD_LIBRARY_PATH=$LAB_TMP" "SLINGSHOT_VNIS=4034,4035" "SLINGSHOT_DEVICES=cxi0,cxi1"
    "SLINGSHOT_SVC_IDS=7,8"
)

# Describes the fabric of nic.h in sysfs.
cxi_sysfs() {
    local unit
    for unit in 0 1; do
        model_files "$CLASSES/cxi_user/cxi$unit/device" vendor 0x17db device 0x0501 numa_node 0 \
            properties/nid "0x8a34$((unit + 5))" properties/link 1 properties/pct_eq 1 \
            properties/speed 200000
    done
}

model_cc model "$CXI"/{commands,driver,events,portals}.c "$MODEL"/{server,call}.c
model_cc libcxi.so.1 -shared -fPIC "$CXI/libcxi.c" "$MODEL/call.c"
cxi_sysfs
