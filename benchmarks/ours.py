"""jaxgate's step, built as `jaxgate train` builds it. Seeds take turns, unless `vmap` is asked for."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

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


def config_for(network: Network, bfloat16: bool = False) -> Config:
    model = {
        "norm": "iebn" if network.iebn else "bn",
        "block": "quotient" if network.quotient else "residual",
        "alpha": ALPHA,
        "shortcut": "conv3x3" if network.projection else "pad",
        "attention": {0: None, 1: "self"}.get(network.heads, "mha"),
    }
    train = {"batch_size": network.batch_size, "epochs": 1, "dtype": "bfloat16" if bfloat16 else "float32"}
    return load_config(
        {"seeds": network.seeds, "model": model, "train": train, "optimizer.schedule": "constant"}
    )


def program_for(network: Network, bfloat16: bool = False) -> Program:
    return Program(resolve_config(config_for(network, bfloat16), UNCHANGED).recipe, network.batch_size)


def make_step(
    network: Network,
    weights: dict[str, Any],
    images: Any,
    labels: Any,
    bfloat16: bool = False,
    vmap: bool = False,
) -> Callable[[], Any]:
    runtime.keep_freed_memory()
    program = program_for(network, bfloat16)
    mesh = MeshConfig(seeds_per_device=network.seeds if vmap else 1)
    layout = choose_layout(mesh, network.seeds, network.batch_size)
    state = jax.device_get(
        TrainState.create(from_torch(weights)[1], program.optimizer, rate_scale=LEARNING_RATE)
    )
    groups = [sweep.place([(state, empty_totals())], layout) for _ in range(0, network.seeds, layout.lanes)]
    batch = {"image": np.stack([images] * layout.lanes), "label": np.stack([labels] * layout.lanes)}
    batch, train_step = jax.device_put(batch, layout.sharding("seed", "data")), program.step(layout)

    def step() -> Any:
        for index, carry in enumerate(groups):
            groups[index] = train_step(carry, batch)
        return groups[-1][1]["loss"]  # summed over the steps so far

    return step
