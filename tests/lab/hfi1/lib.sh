# shellcheck shell=bash
# Builds the Omni-Path model. Source it after ../lib.sh.

# shellcheck source=tests/lab/model/lib.sh
source "$LAB_ROOT/tests/lab/model/lib.sh"

HFI1=$LAB_ROOT/tests/lab/hfi1
PSM2_HEADERS=(-isystem /usr/include/hfi1diag -isystem /usr/include/hfi1diag/linux-x86_64)

# The model has neither send DMA nor expected receives. Two processes on one unit go through it too.
model_environment=(
    "LD_PRELOAD=$LAB_TMP/shim.so" "PSM2_DEVICES=self,hfi" PSM2_SDMA=0 PSM2_TID=0 PSM2_RCVTHREAD=0
    PSM2_HFI_LOOPBACK=1 PSM2_SHAREDCONTEXTS=0 HFI_NO_CPUAFFINITY=1 FI_PSM2_AFFINITY=0
)

# Describes the fabric of nic.h in sysfs.
hfi1_sysfs() {
    local unit device index
    for unit in 0 1; do
        device=$CLASSES/infiniband/hfi1_$unit
        model_files "$device" nctxts 64 nfreectxts 64 node_type "1: CA" \
            device/vendor 0x8086 device/device 0x24f0 device/numa_node 0
        model_files "$device/ports/1" state "4: ACTIVE" phys_state "5: LinkUp" link_layer InfiniBand \
            rate "100 Gb/sec (4X EDR)" lid "0x12$((unit + 1))" lid_mask_count 0 \
            gids/0 "fe80:0000:0000:0000:0011:7501:0100:000$((unit + 1))"
        mkdir -p "$device"/ports/1/{sl2sc,sc2vl,vl2mtu,pkeys}
        for index in {0..31}; do
            echo 18 >"$device/ports/1/sl2sc/$index"
            echo $((index == 18 ? 3 : 15)) >"$device/ports/1/sc2vl/$index"
        done
        for index in {0..15}; do
            echo $((index == 3 ? 8192 : 2048)) >"$device/ports/1/vl2mtu/$index"
            echo 0x0000 >"$device/ports/1/pkeys/$index"
        done
        model_files "$device/ports/1/pkeys" 0 0x8001 1 0x7fff 2 0xffff
    done
}

lab_apt libpsm2-dev linux-libc-dev
model_cc model "${PSM2_HEADERS[@]}" "$HFI1"/{nic,driver}.c "$MODEL"/{server,call}.c
model_cc shim.so -shared -fPIC "$HFI1/shim.c" "$MODEL/call.c"
hfi1_sysfs
