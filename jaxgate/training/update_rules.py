"""The bundled optimizers. Each is a factory like those that a user can name."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from jaxgate._types import PyTree
from jaxgate.layers.calls import Path

_VECTORS = ("bias", "scale")
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024
# Each step multiplies a Gram matrix's rounding errors by 12, so float32 bears only so many in a row.
_STEPS_ON_ONE_GRAM_MATRIX = 5


@dataclass(frozen=True)
class ScaledSchedule:
    """`peak * unit(step)`. The peak may be a traced value, so one compilation serves every rate."""

    peak: ArrayLike
    unit: optax.Schedule

    def __call__(self, step: ArrayLike) -> ArrayLike:
        return self.peak * self.unit(step)


def path_of(keys: jax.tree_util.KeyPath) -> Path:
    """A parameter's names, without that of any box around it, such as `with_partitioning` adds."""
    names = jax.tree_util.keystr(keys, simple=True, separator="/")
    is_boxed = bool(keys) and isinstance(keys[-1], jax.tree_util.GetAttrKey) and "value" in keys[-1].name
    return tuple(names.split("/")[: -1 if is_boxed else None])


def _stacks_by_shape(shapes: Mapping[Path, tuple[int, ...]], level: int = 0) -> dict[Path, int]:
    """A group is a stack if its arrays share their first axis, and its biases and scales have another."""
    vectors = [shape for path, shape in shapes.items() if path[-1] in _VECTORS]
    if vectors and min(map(len, vectors)) > 1 and len({shape[:1] for shape in shapes.values()}) == 1:
        one_layer = {path: shape[1:] for path, shape in shapes.items()}
        return {path: axes + 1 for path, axes in _stacks_by_shape(one_layer, level).items()}
    groups: dict[Path, dict[Path, tuple[int, ...]]] = defaultdict(dict)
    for path, shape in shapes.items():
        if len(path) > level + 1:
            groups[path[: level + 1]][path] = shape
    found = dict.fromkeys(shapes, 0)
    for group in groups.values():
        found |= _stacks_by_shape(group, level + 1)
    return found


@dataclass(frozen=True)
class Roles:
    """What is known of a model's parameters, beyond their names and shapes."""

    spared: Collection[Path] = ()  # those that must not decay
    head: Path = ("head",)  # the last layer
    stack_axes: Mapping[Path, int] = field(default_factory=dict)  # if empty, the shapes have to tell

    def kernels(self, params: PyTree) -> dict[Path, int]:
        """The parameters that are at least matrices in one layer, with the axes that `nn.scan` put first."""
        shapes = {path_of(keys): jnp.shape(leaf) for keys, leaf in jax.tree.leaves_with_path(params)}
        stack_axes = self.stack_axes or _stacks_by_shape(shapes)
        return {
            path: stack_axes.get(path, 0)
            for path, shape in shapes.items()
            if len(shape) - stack_axes.get(path, 0) > 1 and path[-1] not in _VECTORS
        }

    def decaying(self, params: PyTree, decay_on: str = "kernels") -> PyTree:
        """For each parameter, whether it decays."""
        kernels = self.kernels(params)

        def decays(keys: jax.tree_util.KeyPath, _: Array) -> bool:
            return path_of(keys) not in self.spared and (decay_on == "all" or path_of(keys) in kernels)

        return jax.tree.map_with_path(decays, params)


def scale_updates(optimizer: optax.GradientTransformation, factor: ArrayLike) -> optax.GradientTransformation:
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


def _decay(weight_decay: float, decay_on: str, roles: Roles) -> optax.GradientTransformation:
    if decay_on not in ("all", "kernels"):
        raise ValueError(f"decay_on must be 'all' or 'kernels'; got {decay_on!r}")
    return optax.add_decayed_weights(weight_decay, lambda params: roles.decaying(params, decay_on))


def sgd(
    learning_rate: ScaledSchedule,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    decay_on: str,
    roles: Roles,
) -> optax.GradientTransformation:
    """SGD with momentum. The decay is added to the gradient, as PyTorch does."""
    decay = _decay(weight_decay, decay_on, roles)
    return optax.chain(decay, optax.trace(momentum, nesterov), _descend(learning_rate))


def adam(
    learning_rate: ScaledSchedule,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    decay_on: str,
    roles: Roles,
    b2: float = 0.999,
    eps: float = 1e-8,
    decoupled: bool = False,
) -> optax.GradientTransformation:
    """Adam, whose b1 is `momentum`. The decay is added to the gradient, or if `decoupled` to the update."""
    decay = _decay(weight_decay, decay_on, roles)
    moments = optax.scale_by_adam(b1=momentum, b2=b2, eps=eps, nesterov=nesterov)
    return optax.chain(*((moments, decay) if decoupled else (decay, moments)), _descend(learning_rate))


Matrices = dict[Path, Float[Array, "layers rows columns"]]


def _newton_schulz(matrices: Matrices, coefficients: Array, steps: int) -> Matrices:
    """Takes `steps` of X <- X p(X'X), where p is a quadratic, and X has at least as many rows as columns.

    A step turns the small G = X'X into p(G) G p(G), so only the first and the last product touch X. The
    steps of all the matrices of one width are taken together.
    """
    a, b, c = coefficients
    by_width, results = defaultdict(list), {}
    for path, x in matrices.items():
        by_width[x.shape[-1]].append(path)
    for width, paths in by_width.items():
        gram = jnp.concatenate([jnp.einsum("lri,lrj->lij", matrices[path], matrices[path]) for path in paths])
        factors = []
        for _ in range(steps):
            factors.append(a * jnp.eye(width, dtype=gram.dtype) + b * gram + c * (gram @ gram))
            gram = factors[-1] @ gram @ factors[-1]
        product = reduce(jnp.matmul, factors)
        for path in paths:
            own, product = jnp.split(product, [len(matrices[path])])
            results[path] = matrices[path] @ own
    return results


def _orthogonalise(
    directions: PyTree, stack_axes: Mapping[Path, int], coefficients: Array, steps: int
) -> PyTree:
    """Brings the singular values of each layer's kernel near to max(1, sqrt(outputs / inputs))."""

    def sides(path: Path, leaf: Array) -> tuple[int, int]:
        shape = leaf.shape[stack_axes[path] :]
        # Flax's attention keeps these as [inputs, heads, size of a head].
        has_heads = len(shape) == 3 and shape[0] > 1 and path[-2:-1] in (("query",), ("key",), ("value",))
        split = 1 if has_heads else -1
        return math.prod(shape[:split]), math.prod(shape[split:])

    matrices = {}
    for keys, leaf in jax.tree.leaves_with_path(directions):
        inputs, outputs = sides(path_of(keys), leaf)
        x = leaf.reshape(-1, inputs, outputs).astype(jnp.promote_types(leaf.dtype, jnp.float32))
        x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8
        matrices[path_of(keys)] = x if inputs >= outputs else x.mT
    with jax.default_matmul_precision("highest"):
        for done in range(0, steps, _STEPS_ON_ONE_GRAM_MATRIX):
            matrices = _newton_schulz(matrices, coefficients, min(_STEPS_ON_ONE_GRAM_MATRIX, steps - done))

    def as_kernel(keys: jax.tree_util.KeyPath, leaf: Array) -> Array:
        (inputs, outputs), x = sides(path_of(keys), leaf), matrices[path_of(keys)]
        x = x if inputs >= outputs else x.mT * math.sqrt(outputs / inputs)
        return x.reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map_with_path(as_kernel, directions)


class _MuonState(NamedTuple):
    steps: Array
    momentum: PyTree
    coefficients: Array


def _scale_by_muon(
    beta: float, ns_steps: int, stack_axes: Mapping[Path, int]
) -> optax.GradientTransformation:
    def init(params: PyTree) -> _MuonState:
        return _MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params), jnp.array(_NEWTON_SCHULZ))

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, _MuonState]:
        steps, momentum = state.steps + 1, optax.tree.update_moment(grads, state.momentum, beta, 1)
        # Nesterov's direction, with both of its terms corrected for the start at zero.
        old, new = beta / (1 - beta ** (steps + 1)), (1 - beta) / (1 - beta**steps)
        directions = jax.tree.map(lambda m, g: (old * m + new * g).astype(g.dtype), momentum, grads)
        updates = _orthogonalise(directions, stack_axes, state.coefficients, ns_steps)
        return updates, _MuonState(steps, momentum, state.coefficients)

    return optax.GradientTransformation(init, update)


def muon(
    learning_rate: ScaledSchedule,
    momentum: float,
    weight_decay: float,
    roles: Roles,
    ns_steps: int = 5,
    adam_rate_factor: float = 1 / 3,
    dense: bool = True,
) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024), with a decoupled decay, on the hidden kernels. The rest get plain Adam.

    Without `dense`, Muon takes just the arrays that have three axes or more, as convolutions' kernels do.
    """
    if not 1 <= ns_steps <= 100:
        raise ValueError(f"ns_steps must be from 1 to 100; got {ns_steps}")

    def made_for(params: PyTree) -> optax.GradientTransformation:
        ranks = {path_of(keys): jnp.ndim(leaf) for keys, leaf in jax.tree.leaves_with_path(params)}
        kernels = roles.kernels(params)
        if dense:
            kernels = {path: axes for path, axes in kernels.items() if "embed" not in path[-1]}
            head = {path for path in kernels if path[:-1] == roles.head and ranks[path] == 2}
            chosen = {path: axes for path, axes in kernels.items() if path not in head} or kernels
        else:
            chosen = {path: kernels.get(path, 0) for path, rank in ranks.items() if rank > 2}

        def decaying(tree: PyTree) -> PyTree:
            return jax.tree.map_with_path(lambda keys, _: path_of(keys) not in roles.spared, tree)

        rules = {
            "adam": optax.adam(lambda step: adam_rate_factor * learning_rate(step), nesterov=True),
            "muon": optax.chain(
                _scale_by_muon(momentum, ns_steps, chosen),
                optax.add_decayed_weights(weight_decay, decaying),
                optax.scale_by_learning_rate(learning_rate),
            ),
        }
        labels = jax.tree.map_with_path(lambda keys, _: "muon" if path_of(keys) in chosen else "adam", params)
        return optax.partition(rules, labels)

    return optax.GradientTransformation(
        lambda params: made_for(params).init(params),
        lambda grads, state, params=None: made_for(grads).update(grads, state, params),
    )
