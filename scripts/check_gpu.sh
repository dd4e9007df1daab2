#!/usr/bin/env bash
# Runs the tests that need an NVIDIA GPU, and then the layers' tests with the GPU in place of the CPU.
# It needs the dev extra, and cuda13 or cuda12. Without JAXGATE_FIXTURES, the authors' outputs are skipped.
set -euo pipefail
cd "$(dirname "$0")/.."
export JAX_PLATFORMS=cuda,cpu
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # some tests start processes, which share the GPU
python -c 'import sys, jax; sys.exit(0 if jax.default_backend() == "gpu" else "JAX finds no GPU")'

status=0
python -m pytest tests/gpu -rA || status=1  # -rA shows the errors that the tests measured

# The layers' tolerances are for full float32. The tests that are left out need a CPU, or two devices.
export JAX_DEFAULT_MATMUL_PRECISION=highest
python -m pytest tests/test_formulas.py tests/interop/test_reference.py tests/layers \
  --ignore tests/layers/test_native_kernels.py -k 'not mapped_transforms and not split_over_a_mesh' || status=1
exit "$status"
