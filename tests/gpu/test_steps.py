"""A training step on a real GPU, against the same step on the CPU."""

import jax
import numpy as np
import pytest

from jaxgate.config import load_config
from jaxgate.devices import sweep
from jaxgate.devices.mesh import Layout
from jaxgate.training.program import empty_totals
from jaxgate.training.timing import Candidate
from tests.helpers import prepared, relative_error

# With this optimizer, a step changes the parameters by exactly their gradient.
PLAIN_DESCENT = {"learning_rate": 1.0, "momentum": 0.0, "weight_decay": 0.0, "schedule": "constant"}
# Without a residual path, attention has a gradient from the first step on.
NETWORKS = {
    "bn": {},
    "iebn": {"norm": "iebn"},
    "quotient": {"block": "quotient"},
    "self": {"attention": "self", "attention_residual": "none", "attention_scaled": True},
    "mha": {"attention": "mha", "attention_residual": "none", "num_heads": 2},
    "cbam": {"attention": "cbam", "attention_residual": "none"},
}


def run_of(network, **train):
    return prepared(
        load_config(
            {
                "data": {"source": "digits", "crop_padding": 1, "flip": True},
                "model": {"name": "resnet8", **NETWORKS[network]},
                "train": {"batch_size": 16, **train},
                "optimizer": PLAIN_DESCENT,
            }
        )
    )


def on(platform, run, seeds_per_device=1):
    return Candidate(run, Layout.on(np.array([[jax.devices(platform)[0]]]), seeds_per_device))


def gradients(candidate, states):
    """Takes one step from all the states side by side, and returns each one's gradient."""
    layout = candidate.layout
    carry = sweep.place([(state, empty_totals()) for state in states], layout)
    stepped, _ = candidate.run.program.step(layout)(carry, candidate.batch())
    after = sweep.fetch(stepped.params, layout, len(states))
    return [jax.tree.map(np.subtract, old.params, new) for old, new in zip(states, after, strict=True)]


def of_attention(gradients):
    """Only the attention layers' parts, which the convolutions' would otherwise outweigh."""
    return [[layer for name, layer in one.items() if name.startswith("attention")] for one in gradients]


@pytest.mark.parametrize("network", NETWORKS)
def test_the_highest_precision_gives_the_cpus_gradient_with_and_without_vmap(network):
    run = run_of(network, matmul_precision="highest")
    states = run.program.initial_states([0, 1], run.learning_rate)
    expected = [gradients(on("cpu", run), [state])[0] for state in states]
    alone = relative_error(gradients(on("gpu", run), states[:1]), expected[:1])
    vmapped = relative_error(gradients(on("gpu", run, seeds_per_device=2), states), expected)
    print(f"relative error: {alone:.1e} alone, and {vmapped:.1e} under vmap")
    assert alone < 1e-4 and vmapped < 1e-4


def test_the_default_precision_is_coarser():
    if float(jax.devices()[0].compute_capability) < 8:
        pytest.skip("TF32 needs Ampere or later")
    run = run_of("bn")
    states = run.program.initial_states([0], run.learning_rate)
    error = relative_error(gradients(on("gpu", run), states), gradients(on("cpu", run), states))
    print(f"relative error: {error:.1e}")
    assert 1e-4 < error < 0.1


@pytest.mark.parametrize("seeds_per_device", [1, 2])
@pytest.mark.parametrize("network", ["self", "mha"])
def test_half_precision_attention_uses_cudnn(network, seeds_per_device):
    """Rounding to half precision moves a gradient a lot, so the plain form shows how much to allow."""
    if float(jax.devices()[0].compute_capability) < 8:
        pytest.skip("the fused kernel needs Ampere or later")
    exact = run_of(network)
    states = exact.program.initial_states(range(seeds_per_device), exact.learning_rate)
    expected = [gradients(on("cpu", exact), [state])[0] for state in states]
    errors = {}
    for fast in (True, False):
        candidate = on("gpu", run_of(network, dtype="bfloat16", fast_paths=fast), seeds_per_device)
        lowered = candidate.run.program.step(candidate.layout).lower(
            candidate.first_carry(), candidate.batch()
        )
        assert ("__cudnn$fmha" in lowered.as_text()) == fast
        errors[fast] = relative_error(of_attention(gradients(candidate, states)), of_attention(expected))
    print(f"relative error: {errors[True]:.1e} with cuDNN, and {errors[False]:.1e} without")
    assert errors[True] < 2 * errors[False] < 1


def test_a_seed_starts_from_the_cpus_weights():
    program = run_of("iebn").program
    (state,) = program.initial_states([3], 0.1)
    with jax.default_device(jax.devices("cpu")[0]):
        (expected,) = program.initial_states([3], 0.1)
    assert relative_error(state.params, expected.params) < 1e-6
