"""The training loss."""

from typing import Protocol

import optax
from jaxtyping import Array, Float

from jaxgate.data.augment import Targets
from jaxgate.models.backbone import Logits


class Loss(Protocol):
    """What `train.loss` names. Its `train.loss_options` reach it as further keywords."""

    def __call__(self, logits: Logits, targets: Targets, /) -> Float[Array, " batch"]:
        """One loss for each example. The targets are class probabilities, already mixed and smoothed."""


def cross_entropy(logits: Logits, targets: Targets) -> Float[Array, " batch"]:
    """-sum(targets * log softmax(logits)), for each example."""
    return optax.softmax_cross_entropy(logits, targets)
