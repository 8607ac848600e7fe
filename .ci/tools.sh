# Installs what the checks for other systems need. Sourced by them, from the top of the checkout.

# Toolchains are large and the same for every checkout, so they are kept outside it.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/hardstop

# Ends a check whose tools cannot be had, with the status that `.ci/run` reports as a skip.
skip() {
    echo "SKIPPED $0: $*" >&2
    exit 77
}

# need_packages PACKAGE...: installs those of Debian's packages that are missing.
need_packages() {
    local package missing=() sudo=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" -eq 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq || true
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null ||
        skip "apt-get could not install ${missing[*]}"
}

# use_rust VERSION [COMPONENT...]: puts that toolchain from conda-forge first on the PATH.
use_rust() {
    local version=$1 prefix=$cache/rust-$1
    shift
    if [ ! -x "$prefix/bin/cargo" ]; then
        command -v micromamba >/dev/null || skip "it needs micromamba, to install Rust $version"
        micromamba create -y -q -p "$prefix" -c conda-forge "rust=$version" "${@/%/=$version}" ||
            skip "micromamba could not install Rust $version"
    fi
    export PATH=$prefix/bin:$PATH
}

# The toolchain for other targets. Where conda-forge has no standard library for one, cargo builds it
# from source, which stable Rust allows only under RUSTC_BOOTSTRAP.
use_cross_rust() {
    use_rust 1.96.0 rust-src rust-std-aarch64-apple-darwin rust-std-x86_64-pc-windows-msvc
    export RUSTC_BOOTSTRAP=1
}
