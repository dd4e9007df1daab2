"""Augmentation on the device."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxgate.data.dataset import Preprocessing


@dataclass(frozen=True)
class Augment:
    """A random crop from black padding, a random horizontal flip, and then normalisation."""

    preprocessing: Preprocessing
    crop_padding: int = 0
    flip: bool = False

    def _one(self, image: jax.Array, key: jax.Array) -> jax.Array:
        padding = self.crop_padding
        top, left, coin = jax.random.uniform(key, (3,), jnp.float32)
        if padding:
            padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
            corner = [(u * (2 * padding + 1)).astype(int) for u in (top, left)]
            image = jax.lax.dynamic_slice(padded, (*corner, 0), image.shape)
        return jnp.where(coin < 0.5, image[:, ::-1], image) if self.flip else image

    def __call__(self, images: jax.Array, keys: jax.Array) -> jax.Array:
        """`keys` has one key for each image, so the result does not depend on how the batch is sharded."""
        if self.crop_padding or self.flip:
            images = jax.vmap(self._one)(images, keys)
        return self.preprocessing.normalise(images)
