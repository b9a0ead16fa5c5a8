# shellcheck shell=bash
# Package installation, shared by the lab, CI and the benchmarks.

LAB_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/tautline-lab

# lab_fail MESSAGE...
lab_fail() {
    echo "error: $*" >&2
    exit 1
}

# lab_quietly COMMAND...: shows the output only if the command fails, and then exits.
lab_quietly() {
    local output
    output=$("$@" 2>&1) || lab_fail "'$*' failed:"$'\n'"$output"
}

# lab_apt PACKAGE...: installs those Debian packages that are missing.
lab_apt() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || lab_fail "installing ${missing[*]} needs root"
    echo "installing ${missing[*]}" >&2
    mkdir -p "$LAB_CACHE"
    lab_quietly flock "$LAB_CACHE/apt.lock" apt-get update
    DEBIAN_FRONTEND=noninteractive lab_quietly flock "$LAB_CACHE/apt.lock" \
        apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "$@"
}

# prefix=$(lab_conda PACKAGE...): a conda-forge environment, made once for each package list.
lab_conda() (
    prefix=$LAB_CACHE/conda-$(printf '%s\n' "$@" | sort | sha256sum | cut -c-12)
    mkdir -p "$LAB_CACHE"
    exec 9>"$prefix.lock"
    flock 9
    if [[ ! -e $prefix/.complete ]]; then
        command -v micromamba >/dev/null ||
            lab_fail "installing $* needs micromamba: put it on PATH and run again"
        echo "installing $* from conda-forge" >&2
        rm -rf "$prefix"
        lab_quietly micromamba create -y -p "$prefix" --override-channels -c conda-forge "$@"
        touch "$prefix/.complete"
    fi
    echo "$prefix"
)

# lab_download PACKAGE FOLDER: unpacks a Debian package there, without installing it.
lab_download() (
    mkdir -p "$2" "$LAB_CACHE"
    cd "$2" || exit
    apt-cache show "$1" >/dev/null 2>&1 || lab_quietly flock "$LAB_CACHE/apt.lock" apt-get update
    lab_quietly apt-get download "$1"
    dpkg --extract ./*.deb .
    rm ./*.deb
)

# prefix=$(lab_venv PIP_ARGUMENT...): a Python environment from PyPI, made once for each list.
lab_venv() (
    prefix=$LAB_CACHE/venv-$(printf '%s\n' "$@" | sha256sum | cut -c-12)
    mkdir -p "$LAB_CACHE"
    exec 9>"$prefix.lock"
    flock 9
    if [[ ! -e $prefix/.complete ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || lab_apt python3-venv
        echo "installing $* from PyPI" >&2
        lab_quietly python3 -m venv --clear "$prefix"
        lab_quietly "$prefix/bin/pip" install --no-compile "$@"
        touch "$prefix/.complete"
    fi
    echo "$prefix"
)
