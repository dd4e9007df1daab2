"""Runs jaxgate's one-seed step under your own jax.pmap, and under jax.jit with shardings.

With no accelerator, try: JAX_NUM_CPU_DEVICES=2 python examples/own_devices.py
"""

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgate
from jaxgate.training import init_state, make_train_step


def main() -> tuple[float, float]:
    devices, random = jax.local_device_count(), np.random.default_rng(0)
    model, optimizer = jaxgate.create_model("resnet8", norm="iebn", width=4), optax.sgd(0.05, momentum=0.9)
    initial = jax.device_get(jax.jit(lambda: init_state(model, optimizer, (8, 8, 3), seed=0))())
    batch = {
        "image": random.normal(size=(4 * devices, 8, 8, 3)),
        "label": random.integers(10, size=4 * devices),
    }

    # pmap: name the axis, so that batch statistics and gradients are shared over it.
    step = jax.pmap(make_train_step(model, optimizer, axis_name="batch"), axis_name="batch")
    state = jax.tree.map(lambda x: np.stack([x] * devices), initial)
    for _ in range(3):
        state, from_pmap = step(state, jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), batch))

    # jit: no axis name. The compiler sees the whole batch, and adds the communication itself.
    mesh = jax.make_mesh((devices,), ("batch",), axis_types=(AxisType.Auto,))
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    step = jax.jit(
        make_train_step(model, optimizer, fast_paths=False),
        in_shardings=(whole, split),
        out_shardings=whole,
        donate_argnums=0,
    )
    state = jax.device_put(initial, whole)
    for _ in range(3):
        state, from_jit = step(state, batch)
    return float(np.mean(from_pmap["loss"])), float(from_jit["loss"])


if __name__ == "__main__":
    print("third loss under pmap {:.6f}, and under jit {:.6f}".format(*main()))
