# shellcheck shell=bash
# Each way to install for a site, and a job from it. Source it after setting `host`.

lab_apt dpkg-dev environment-modules libfabric-bin libfabric-dev man-db
unset FI_PROVIDER FI_PROVIDER_PATH

on_host() { timeout --kill-after 5 600 ip netns exec "${host:?}" "$@"; }

# measures TAUTLINE...: the two sides are started apart, so the command may begin with a loader.
measures() {
    local bench=(bench lat --size 8 --seconds 0.05 --timeout 60) listener
    on_host "$@" "${bench[@]}" --listen 127.0.0.1:7000 &
    listener=$!
    on_host "$@" "${bench[@]}" --connect 127.0.0.1:7000 --json | grep '"provider":"shm"'
    wait $listener
}

# carries FI_PINGPONG: messages over the plug-in that the environment finds.
carries() {
    local options=(-p tautline -e rdm -c -I 10 -S 65536) server
    on_host "$@" "${options[@]}" &
    server=$!
    until on_host ss -Hltn 'sport = 47592' | grep -q .; do
        kill -0 $server
        sleep 0.1
    done
    TAUTLINE_LOG=info on_host "$@" "${options[@]}" 127.0.0.1 2>&1 | grep 'is reached over shm'
    wait $server
}

# through_the_module FOLDER PREFIX
through_the_module() {
    eval "$(modulecmd bash use "$1")"
    eval "$(modulecmd bash load tautline)"
    [[ $(command -v tautline) == "$2/bin/tautline" ]]
    [[ $(man -w tautline-fabric) == "$2/share/man/man1/tautline-fabric.1" ]]
    [[ -z ${FI_PROVIDER:-} ]]
    measures tautline
    carries fi_pingpong
}

from_a_prefix() {
    local prefix="$LAB_TMP/site software"
    (umask 077 && "$LAB_ROOT/packaging/install" --from "$LAB_TARGET/release" "$LAB_TMP/staged")
    [[ -z $(find "$LAB_TMP/staged" ! -perm -004) ]]
    mv "$LAB_TMP/staged" "$prefix"
    mkdir -p "$LAB_TMP/modules/tautline"
    ln -s "$prefix"/share/modulefiles/tautline/* "$LAB_TMP/modules/tautline"
    through_the_module "$LAB_TMP/modules" "$prefix"
    # shellcheck source=/dev/null
    source "$prefix/share/bash-completion/completions/tautline"
    complete -p tautline
}

# dpkg installs it in an overlay, which leaves the system as it is.
from_the_deb() {
    local package folder mounts=''
    package=$(PACKAGING_FROM=$LAB_TARGET/release "$LAB_ROOT/packaging/build" deb "$LAB_TMP/packages")
    mkdir "$LAB_TMP/overlay"
    for folder in /usr /var; do
        mounts+="mkdir -p .$folder/{upper,work}
            mount -t overlay overlay -o lowerdir=$folder,upperdir=.$folder/upper,workdir=.$folder/work $folder
        "
    done
    export -f on_host measures carries
    host=$host unshare --mount bash -euo pipefail -c "
        mount -t tmpfs tmpfs ${LAB_TMP@Q}/overlay
        cd ${LAB_TMP@Q}/overlay
        $mounts
        dpkg --install ${package@Q}
        measures /usr/bin/tautline
        carries fi_pingpong
        dpkg --purge tautline
        ! fi_info -p tautline"
}

from_portable_binaries() {
    local archive tools old libfabric prefix=$LAB_TMP/portable loader
    archive=$("$LAB_ROOT/packaging/build" portable "$LAB_TMP/packages")
    mkdir "$prefix"
    tar -C "$prefix" --strip-components 1 -xf "$archive"
    if objdump -p "$prefix"/{bin/tautline,lib/libfabric/*} | grep -E 'R(UN)?PATH'; then false; fi
    tools=$(lab_conda gcc_impl_linux-64=12 sysroot_linux-64=2.28 patchelf)
    old=$tools/x86_64-conda-linux-gnu/sysroot
    libfabric=$(lab_conda libfabric=2.6)
    loader=("$old/lib64/ld-2.28.so" --inhibit-cache --library-path "$old/lib64:$libfabric/lib")
    "${loader[@]}" --list "$prefix/bin/tautline" | grep -F "$old/lib64/libc.so.6"
    measures "${loader[@]}" "$prefix/bin/tautline"
    # Debian's libfabric and its tools need a newer glibc.
    "$tools/bin/x86_64-conda-linux-gnu-gcc" -idirafter /usr/include "$LAB_ROOT/tests/lab/mpi/provider.c" \
        -o "$LAB_TMP/provider" "$libfabric/lib/libfabric.so.1" -pthread -Wl,--allow-shlib-undefined
    FI_PROVIDER_PATH=$prefix/lib/libfabric on_host "${loader[@]}" "$LAB_TMP/provider"
}

# The namespace has no network, and the empty CARGO_HOME no crates.
from_the_source_archive() {
    local archive
    archive=$("${repository:?}/packaging/build" source "$LAB_TMP/packages")
    mkdir "$LAB_TMP/source"
    tar -C "$LAB_TMP/source" --strip-components 1 -xf "$archive"
    ip netns exec "$host" env -u CARGO_TARGET_DIR CARGO_HOME="$LAB_TMP/cargo-home" \
        "$LAB_TMP/source/packaging/install" "$LAB_TMP/built"
    through_the_module "$LAB_TMP/built/share/modulefiles" "$LAB_TMP/built"
}
