# shellcheck shell=bash
# A guest with Debian's kernel and no network device. Source it after ../lib.sh.

# guest_run COMMAND...: runs the command in a guest that sees the host's files, read-only.
guest_run() {
    local kernel=$LAB_CACHE/guest-kernel root=$LAB_TMP/initramfs package file order
    lab_apt busybox-static cpio ibverbs-providers iproute2 jq kmod qemu-system-x86 xz-utils
    if [[ ! -e $kernel/.complete ]]; then
        apt-cache show linux-image-6.12-amd64 >/dev/null 2>&1 || lab_quietly apt-get update
        package=$(apt-cache depends linux-image-6.12-amd64 | awk '/Depends/ && !found++ {print $2}')
        rm -rf "$kernel"
        lab_download "$package" "$kernel"
        depmod -b "$kernel" "$(ls "$kernel/lib/modules")"
        touch "$kernel/.complete"
    fi

    rm -rf "$root"
    install -D -t "$root/bin" /bin/busybox
    install -t "$root" "$LAB_ROOT/tests/lab/verbs/init"
    mkdir "$root"/{host,modules}
    modprobe -d "$kernel" -S "$(ls "$kernel/lib/modules")" --show-depends -a \
        9pnet_virtio 9p crc32_generic rdma_rxe dummy veth bonding | awk '/^insmod/ && !seen[$2]++ {print 100 + NR, $2}' |
        while read -r order file; do xz -dcf "$file" >"$root/modules/$order.ko"; done
    echo "echo; PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/dev/shm ${*@Q}" >"$root/job"
    (cd "$root" && find . | cpio -o -H newc --quiet) >"$root.cpio"

    # On a busy host the kernel's check of its timer fails, and it panics.
    # With a thread for each CPU, QEMU can run code that the kernel has just patched away, and it panics too.
    qemu-system-x86_64 -accel tcg,thread=single -cpu max -smp 2 -m 2048 \
        -nic none -display none -serial stdio -no-reboot \
        -kernel "$kernel"/boot/vmlinuz-* -initrd "$root.cpio" \
        -append 'console=ttyS0 loglevel=1 panic=-1 mitigations=off no_timer_check' \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null |
        stdbuf -oL tr -d '\r' | tee "$LAB_TMP/guest.log"
    grep -qx 'guest exit status 0' "$LAB_TMP/guest.log" || lab_fail "the guest failed"
}
