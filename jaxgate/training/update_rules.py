"""The bundled optimizers, composed from optax. Each is a factory like those that a user can name."""

from collections.abc import Collection

import jax
import optax

from jaxgate._types import PyTree
from jaxgate.layers.calls import Path
from jaxgate.training.schedules import ScaledSchedule


def scale_updates(
    optimizer: optax.GradientTransformation, factor: jax.typing.ArrayLike
) -> optax.GradientTransformation:
    """`optimizer`, with its updates multiplied by `factor` and its state as it was."""
    inner = optax.with_extra_args_support(optimizer)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extras: object
    ) -> tuple[PyTree, PyTree]:
        updates, state = inner.update(grads, state, params, **extras)
        return optax.tree.scale(factor, updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _descend(rate: ScaledSchedule) -> optax.GradientTransformation:
    # The peak is a product of its own, because stored runs were rounded that way and resume to the same bits.
    return scale_updates(optax.scale_by_learning_rate(rate.unit), rate.peak)


def _decay(weight_decay: float, decay_on: str, spared: Collection[Path]) -> optax.GradientTransformation:
    if decay_on not in ("all", "kernels"):
        raise ValueError(f"decay_on must be 'all' or 'kernels'; got {decay_on!r}")

    def decays(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
        names = tuple(entry.key for entry in path)
        return names not in spared and (decay_on == "all" or leaf.ndim > 1)

    return optax.add_decayed_weights(weight_decay, lambda params: jax.tree.map_with_path(decays, params))


def sgd(
    learning_rate: ScaledSchedule,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    decay_on: str,
    spared: Collection[Path] = (),
) -> optax.GradientTransformation:
    """SGD with momentum. The decay is added to the gradient, as PyTorch does."""
    decay = _decay(weight_decay, decay_on, spared)
    return optax.chain(decay, optax.trace(momentum, nesterov), _descend(learning_rate))


def adam(
    learning_rate: ScaledSchedule,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    decay_on: str,
    spared: Collection[Path] = (),
    b2: float = 0.999,
    eps: float = 1e-8,
    decoupled: bool = False,
) -> optax.GradientTransformation:
    """Adam, whose b1 is `momentum`. The decay is added to the gradient, or if `decoupled` to the update."""
    decay = _decay(weight_decay, decay_on, spared)
    moments = optax.scale_by_adam(b1=momentum, b2=b2, eps=eps, nesterov=nesterov)
    if decoupled:
        return optax.chain(moments, decay, _descend(learning_rate))
    return optax.chain(decay, moments, _descend(learning_rate))


def muon(
    learning_rate: ScaledSchedule,
    momentum: float,
    weight_decay: float,
    ns_steps: int = 5,
    adam_rate_factor: float = 1 / 3,
) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) on the convolution kernels, and Adam on every other parameter.

    Args:
      learning_rate: Muon's rate.
      momentum: Muon's beta.
      weight_decay: decoupled, and on the convolution kernels alone.
      ns_steps: the Newton-Schulz steps that make each update nearly orthogonal.
      adam_rate_factor: Adam's rate, as a multiple of Muon's.
    """

    def as_matrix(leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if leaf.ndim < 3:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return optax.contrib.muon(
        learning_rate,
        ns_steps=ns_steps,
        beta=momentum,
        weight_decay=weight_decay,
        adam_learning_rate=lambda step: adam_rate_factor * learning_rate(step),
        muon_weight_dimension_numbers=lambda params: jax.tree.map(as_matrix, params),
    )
