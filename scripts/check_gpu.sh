#!/usr/bin/env bash
# Runs the tests that need an NVIDIA GPU, and then the layers' tests with the GPU in place of the CPU.
# It needs the dev extra, and cuda13 or cuda12. Any arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export JAX_PLATFORMS=cuda,cpu
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # some tests start processes, which share the GPU

status=0
python -m pytest tests/gpu "$@" || status=1
# These tests' tolerances are for full float32.
JAX_DEFAULT_MATMUL_PRECISION=highest python -m pytest tests/test_formulas.py tests/interop/test_reference.py \
  tests/layers --ignore tests/layers/test_native_kernels.py "$@" || status=1
exit "$status"
