import jax
import pytest


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU; scripts/check_gpu.sh runs it")
