"""jaxgate's step, built as `jaxgate train` builds it. Seeds take turns, unless `vmap` is asked for."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from benchmarks.networks import ALPHA, LEARNING_RATE, Network
from jaxgate.config import Config, MeshConfig, load_config
from jaxgate.data import Preprocessing
from jaxgate.devices import runtime, sweep
from jaxgate.devices.mesh import choose_layout
from jaxgate.interop import from_torch
from jaxgate.training import TrainState
from jaxgate.training.program import Program, empty_totals
from jaxgate.training.recipe import resolve_config

UNCHANGED = Preprocessing(image_shape=(32, 32, 3), mean=(0,), std=(1,), class_names=tuple("0123456789"))


def config_for(network: Network, bfloat16: bool = False, own_model: bool = False) -> Config:
    model = {
        "name": "screennet" if network.screen else "resnet20",
        "norm": "iebn" if network.iebn else "bn",
        "block": "quotient" if network.quotient else "residual",
        "alpha": ALPHA,
        "shortcut": "conv3x3" if network.projection else "pad",
        "attention": {0: None, 1: "self"}.get(network.heads, "mha"),
    }
    if own_model:
        model = {"name": "benchmarks.plain_flax:ResNet20"}
    train = {"batch_size": network.batch_size, "epochs": 1, "dtype": "bfloat16" if bfloat16 else "float32"}
    return load_config(
        {"seeds": network.seeds, "model": model, "train": train, "optimizer.schedule": "constant"}
    )


def program_for(network: Network, bfloat16: bool = False, own_model: bool = False) -> Program:
    return Program(
        resolve_config(config_for(network, bfloat16, own_model), UNCHANGED).recipe, network.batch_size
    )


def _screen_variables(program: Program, weights: dict[str, Any]) -> Any:
    """PyTorch's kernels and head. Norms start alike in both, and attention keeps its own initial weights."""
    (state,) = program.initial_states([0], LEARNING_RATE)
    flat = flatten_dict(state.variables, sep=".")
    flat["batch_stats.whitening.kernel"] = weights["whitening"].transpose(2, 3, 1, 0)
    flat["params.head.kernel"], flat["params.head.bias"] = weights["head.weight"].T, weights["head.bias"]
    for name, value in weights.items():
        if "conv" in name:
            flat[f"params.{name.removesuffix('weight')}kernel"] = value.transpose(2, 3, 1, 0)
    return unflatten_dict(flat, sep=".")


def make_step(
    network: Network,
    weights: dict[str, Any],
    images: Any,
    labels: Any,
    bfloat16: bool = False,
    vmap: bool = False,
    own_model: bool = False,
) -> Callable[[], Any]:
    runtime.keep_freed_memory()
    program = program_for(network, bfloat16, own_model)
    mesh = MeshConfig(seeds_per_device=network.seeds if vmap else 1)
    layout = choose_layout(mesh, network.seeds, network.batch_size)
    variables = _screen_variables(program, weights) if network.screen else from_torch(weights)[1]
    state = jax.device_get(TrainState.create(variables, program.optimizer, rate_scale=LEARNING_RATE))
    groups = [sweep.place([(state, empty_totals())], layout) for _ in range(0, network.seeds, layout.lanes)]
    batch = {"image": np.stack([images] * layout.lanes), "label": np.stack([labels] * layout.lanes)}
    batch, train_step = jax.device_put(batch, layout.sharding("seed", "data")), program.step(layout)

    def step() -> Any:
        for index, carry in enumerate(groups):
            groups[index] = train_step(carry, batch)
        return groups[-1][1]["loss"]  # summed over the steps so far

    return step
