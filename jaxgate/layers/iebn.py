"""Instance Enhancement Batch Normalization (Liang et al., arXiv 1908.04008)."""

from jaxgate.layers.batch_norm import BatchNorm
from jaxgate.layers.gate import InstanceGate


class IEBN(InstanceGate, BatchNorm):
    """A drop-in for `flax.linen.BatchNorm`: y = normalised(x) * scale * gate + bias.

    The gate reads each example's own un-normalised spatial mean, in evaluation too. With no spatial
    axis that is the input itself. `InstanceGate` lists the gate's fields, and `BatchNorm` the rest.

    >>> import jax, jax.numpy as jnp
    >>> variables = IEBN(use_running_average=False).init(jax.random.key(0), jnp.ones((4, 8, 8, 16)))
    >>> sorted(variables["params"]), sorted(variables["batch_stats"])
    (['bias', 'gate_bias', 'gate_scale', 'scale'], ['mean', 'var'])
    """
