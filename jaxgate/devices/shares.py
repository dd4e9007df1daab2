"""The part of each batch that one process has to read."""

import jax
import numpy as np
from jaxtyping import Int, Shaped

from jaxgate.devices.mesh import Layout


class LocalShare:
    """The lanes and batch positions that this process's devices hold.

    Args:
      layout: the mesh and its lanes.
      batch_size: one seed's batch, over all devices.
    """

    def __init__(self, layout: Layout, batch_size: int) -> None:
        self._layout = layout
        self._shape = (layout.lanes, batch_size)
        self.lanes = self._held_along(0)
        self.positions = self._held_along(1)

    def _held_along(self, axis: int) -> Int[np.ndarray, " held"]:
        blocks = self._layout.sharding("seed", "data").addressable_devices_indices_map(self._shape)
        everything = np.arange(self._shape[axis])
        return np.unique(np.concatenate([everything[block[axis]] for block in blocks.values() if block]))

    def assemble(self, local: Shaped[np.ndarray, "lanes positions ..."]) -> jax.Array:
        """The array over the whole mesh, of which `local` is this process's part."""

        def block(index: tuple[slice, ...]) -> np.ndarray:
            spans = []
            for held, wanted, size in zip((self.lanes, self.positions), index, self._shape, strict=False):
                start, stop, _ = wanted.indices(size)
                spans.append(slice(*np.searchsorted(held, (start, stop))))
            return local[tuple(spans)]

        return self._layout.put((*self._shape, *local.shape[2:]), block, "seed", "data")
