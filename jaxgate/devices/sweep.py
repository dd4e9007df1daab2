"""Lifts one-seed functions over seeds and devices. Nothing else in jaxgate does.

Only the seed axis is manual. The compiler partitions the data axis, so any model gets global batch
statistics without knowing an axis name, and no value can cross from one seed to another.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import flax.linen as nn
import jax
import numpy as np
from flax.linen.module import InterceptorContext
from jax.sharding import PartitionSpec

from jaxgate._kernels.switch import sharding_the_batch
from jaxgate._types import PyTree
from jaxgate.config import TrainConfig
from jaxgate.devices.mesh import Layout

Item = TypeVar("Item")
# JAX's trace cache sees this, and does not see Flax's interceptors. Without it, a layer under `jit` would
# keep the convolutions of the first layout that traced it.
_TRACED_FOR = jax.make_user_context(default_value=None)


@dataclass(frozen=True)
class Arithmetic:
    """How exact, and how repeatable, a device has to be. A CPU is always both."""

    matmul_precision: str = "default"  # or "high" or "highest", for float32 products and convolutions
    deterministic: bool = False

    @classmethod
    def of(cls, config: TrainConfig) -> "Arithmetic":
        """What the config asks for."""
        return cls(config.matmul_precision, config.deterministic)

    def precision(self) -> AbstractContextManager[object]:
        """The context in which to trace a network. The default leaves JAX's own setting as it is."""
        if self.matmul_precision == "default":
            return nullcontext()
        return jax.default_matmul_precision(self.matmul_precision)

    def compiler_options(self, platform: str) -> dict[str, bool | int] | None:
        """The options to give `jax.jit`."""
        if not (self.deterministic and platform == "gpu"):
            return None
        # The autotuner times kernels as it compiles, so two compilations may choose different ones.
        return {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


_DEVICES_OWN = Arithmetic()


def lift(
    function: Callable[[PyTree, PyTree], PyTree],
    layout: Layout,
    *,
    donate: bool = False,
    arithmetic: Arithmetic = _DEVICES_OWN,
) -> jax.stages.Wrapped:
    """Jits one seed's function of a state and a batch, for arguments with a leading axis of `layout.lanes`.

    `donate` says that the result is the next state, which takes the first argument's place and memory.
    """

    def one_seed(*arguments: PyTree) -> PyTree:
        with arithmetic.precision(), sharding_the_batch(layout.data_shards), _convolving_locally(layout):
            return function(*arguments)

    def one_lane(*arguments: PyTree) -> PyTree:
        # Even a vmap of size 1 would turn convolutions into grouped ones.
        result = one_seed(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], result)

    lifted = one_lane if layout.seeds_per_device == 1 else jax.vmap(one_seed)
    if layout.rows > 1:
        manual = {"seed"} if layout.data_shards > 1 else {"seed", "data"}
        spec = PartitionSpec("seed")
        lifted = jax.shard_map(
            lifted, mesh=layout.mesh, in_specs=spec, out_specs=spec, axis_names=manual, check_vma=False
        )
    return jax.jit(
        lifted,
        in_shardings=(layout.sharding("seed"), layout.sharding("seed", "data")),
        out_shardings=layout.sharding("seed") if donate else None,  # results by example stay sharded
        donate_argnums=(0,) if donate else (),
        compiler_options=arithmetic.compiler_options(layout.platform),
    )


def fill_lanes(items: Sequence[Item], layout: Layout) -> list[Item]:
    """Spare lanes repeat the last seed, so that every group runs the same compiled program."""
    return [*items, *[items[-1]] * (layout.lanes - len(items))]


def place(trees: Sequence[PyTree], layout: Layout) -> PyTree:
    """Stacks one host tree per seed onto the mesh."""

    def stack(*leaves: np.ndarray) -> jax.Array:
        stacked = np.stack(leaves)
        return layout.put(stacked.shape, stacked.__getitem__, "seed")

    return jax.tree.map(stack, *fill_lanes(trees, layout))


@lru_cache(maxsize=8)
def _replicator(layout: Layout) -> jax.stages.Wrapped:
    return jax.jit(lambda tree: tree, out_shardings=layout.sharding())


def fetch(stacked: PyTree, layout: Layout, count: int) -> list[PyTree]:
    """The first `count` lanes as host trees, on every process."""
    if jax.process_count() > 1:
        stacked = jax.tree.map(lambda x: x.addressable_data(0), _replicator(layout)(stacked))
    host = jax.device_get(stacked)
    # Copied, because on CPU these are views of buffers that the next step is given.
    return [jax.tree.map(lambda x, lane=lane: np.array(x[lane]), host) for lane in range(count)]


@contextmanager
def _convolving_locally(layout: Layout) -> Iterator[None]:
    """Runs each grouped `nn.Conv` that is traced inside on one device's images at a time.

    Given a sharded batch, XLA gathers both operands of such a kernel's gradient, and every device then
    computes all of it. Under `shard_map`, each computes the part of its own images, and the parts are summed.
    """

    def intercept(
        method: Callable[..., PyTree], args: PyTree, kwargs: PyTree, context: InterceptorContext
    ) -> PyTree:
        layer, mapped_axes = context.module, jax.sharding.get_abstract_mesh().manual_axes
        if not (
            type(layer) is nn.Conv and context.method_name == "__call__" and len(args) == 1 and not kwargs
        ):
            return method(*args, **kwargs)
        (x,) = args
        is_grouped = layer.feature_group_count > 1 or layout.seeds_per_device > 1  # as `vmap` makes them all
        spatial_axes = 1 if isinstance(layer.kernel_size, int) else len(layer.kernel_size)
        has_sharded_batch = x.ndim > spatial_axes + 1 and len(x) % layout.data_shards == 0
        if not (is_grouped and has_sharded_batch) or "data" in mapped_axes:
            return method(x)
        unbound, variables = layer.unbind()
        return jax.shard_map(
            unbound.apply,
            mesh=None if mapped_axes else layout.mesh,  # a nested map takes the mesh of the outer one
            in_specs=(PartitionSpec(), PartitionSpec("data")),
            out_specs=PartitionSpec("data"),
            axis_names={"data"},
            check_vma=False,
        )(variables, x)

    if layout.keeps_batch_whole:
        yield
    else:
        with _TRACED_FOR(layout), nn.intercept_methods(intercept):
            yield
