# What .ci/windows and .ci/arm share. Each sets `name` and `version`, sources this file, and defines `python` for its
# emulator. The foreign Python, its libraries and its kernel cache are kept in ZNN_EMULATED for the next run.
root=$(realpath "$(dirname "$0")/..")
home=${ZNN_EMULATED:-$HOME/.cache/znn-emulated}/$name
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
source=$home/checkouts$root
mkdir -p "$source/znn.dist-info"
[ -e "$source/znn" ] || ln -s "$root" "$source/znn" # The folders install under this name.
sed -n 's/^name = "\(.*\)"/Name: \1/p; s/^version = "\(.*\)"/Version: \1/p' "$root/pyproject.toml" \
    >"$source/znn.dist-info/METADATA"

# Compiling takes most of the time, so these are few: the threads, every pass of each algorithm, and the other kinds.
kernel_tests=(
    tests/kernels/test_threads.py
    tests/kernels/conv/test_convolution.py::test_every_vector_width_and_type[float32-16-{direct,winograd,fft}]
    "tests/kernels/test_pointwise.py::test_functions_match_numpy_from_tiny_to_huge[float32-16]"
    "tests/kernels/test_pointwise.py::test_stores_that_pass_the_cache[48-16]"
    "tests/kernels/test_window.py::test_max_pooling_of_ties_infinities_and_nan[19-16]"
)

# Stops unless a program is installed. The second argument says where to get it.
need() {
    command -v "$1" >/dev/null || { echo "$0 needs $1: $2." >&2 && exit 1; }
}

# Installs conda-forge's Python for a platform, with any further packages, unless that has been done.
install_python() {
    [ -d "$home/python" ] && return
    need micromamba "see mamba.readthedocs.io"
    micromamba create -qy --no-pyc -p "$home/python" --override-channels -c conda-forge --platform "$1" \
        "python=$version" "${@:2}" >&2 || { rm -rf "$home/python" && exit 1; }
}

# Installs the wheels of znn's dependencies for the platform tags given, unless those of this pyproject.toml are there.
install_wheels() {
    sed -n '/^dependencies/,/^]/p' "$root/pyproject.toml" | grep -oP '^ *"\K[^"]+' >"$scratch/requirements.txt"
    printf '%s\n' colorama hypothesis nibabel pytest >>"$scratch/requirements.txt" # pytest needs colorama on Windows.
    cmp -s "$scratch/requirements.txt" "$home/packages/requirements.txt" && return
    rm -rf "$home/packages"
    python3 -m pip install -q --no-compile --no-warn-conflicts --only-binary :all: --python-version $version \
        "${@/#/--platform=}" --target "$home/packages" -r "$scratch/requirements.txt" >&2
    cp "$scratch/requirements.txt" "$home/packages"
}

znn() {
    python -c 'import sys; from znn.cli.main import main; sys.argv[0] = "znn"; main()' "$@"
}

pytest() {
    (cd "$root" && python -m pytest -q -p no:cacheprovider "$@")
}

# Runs the demo with so many steps of training.
demo() {
    (cd "$scratch" && znn demo --steps "$1")
}
