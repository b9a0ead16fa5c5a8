# shellcheck shell=bash
# For suites that need the model of NVIDIA's driver. Source it after ../lib.sh.

cuda_sources=$LAB_ROOT/tests/lab/cuda
cuda_toolkit=$(lab_conda 'cuda-cudart-dev_linux-64>=13,<14')
cuda_headers=$(dirname "$(find "$cuda_toolkit" -name cuda.h -print -quit)")

cuda_cc() { cc -O2 -g -Wall -Wextra -Werror -D_GNU_SOURCE -isystem "$cuda_headers" "$@"; }

# cuda_model FOLDER [CC_FLAG...]: builds libcuda.so.1 there, for LD_LIBRARY_PATH.
cuda_model() {
    mkdir -p "$1"
    cuda_cc -Wno-unused-parameter -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$1/libcuda.so.1" \
        "${@:2}" "$cuda_sources"/{contexts,memory,streams}.c
}
