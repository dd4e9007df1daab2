"""Runs a model's initialisation as small programs, one for each random array.

Compiled whole, an initialiser takes longer with every layer, and half as long as the training step even in a
small network. Apart, all the layers of one shape share a program, in every arm of a study.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from jaxgate._types import PyTree
from jaxgate.runs.compiled import SharedProgram

_NOT_RANDOM = -1  # stands in for an operation that all such results share


def _is_key(variable: Var) -> bool:
    return jax.dtypes.issubdtype(getattr(variable.aval, "dtype", bool), jax.dtypes.prng_key)


class Initialiser:
    """`function`, for arguments like `examples`. Its results are host arrays."""

    def __init__(self, function: Callable[..., PyTree], *examples: np.generic) -> None:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        if any(step.effects for step in traced.eqns):  # such as a write to a reference, so it stays whole
            traced = jax.make_jaxpr(jax.jit(function))(*examples)
        self._jaxpr, self._constants = traced.jaxpr, traced.consts
        self._shapes, self._structure = jax.tree.flatten(shapes)
        self._made_by = {made: index for index, step in enumerate(self._jaxpr.eqns) for made in step.outvars}

        # Results that share an operation stay together, and so do all those that are not random.
        groups: list[tuple[set[int], list[Var]]] = []
        for result in dict.fromkeys(each for each in self._jaxpr.outvars if isinstance(each, Var)):
            steps, inputs = self._needs([result], from_keys=True)
            results = [result]
            if not any(map(_is_key, inputs)):
                steps.add(_NOT_RANDOM)
            for other in [group for group in groups if group[0] & steps]:
                groups.remove(other)
                steps, results = steps | other[0], other[1] + results
            groups.append((steps, results))
        self._pieces = [self._piece(results, from_keys=True) for _, results in groups]
        keys = dict.fromkeys(key for piece in self._pieces for key in piece.invars if _is_key(key))
        self._keys = self._piece(list(keys), from_keys=False)

        # LLVM's full optimisation takes ten times as long, for the same bits. Level 0 rounds differently.
        options = {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else None
        self._jitted = [
            jax.jit(partial(_evaluate, piece), compiler_options=options) for piece in self._pieces
        ]

    def _needs(self, results: Sequence[Var], from_keys: bool) -> tuple[set[int], list[Var]]:
        """The operations that make `results`, and what those start from."""
        steps: set[int] = set()
        inputs: dict[Var, None] = {}
        wanted = list(results)
        while wanted:
            variable = wanted.pop()
            if variable not in self._made_by or (from_keys and _is_key(variable)):
                inputs[variable] = None
            elif (index := self._made_by[variable]) not in steps:
                steps.add(index)
                wanted += [each for each in self._jaxpr.eqns[index].invars if isinstance(each, Var)]
        return steps, list(inputs)

    def _piece(self, results: list[Var], from_keys: bool) -> Jaxpr:
        steps, inputs = self._needs(results, from_keys)
        eqns = [self._jaxpr.eqns[index] for index in sorted(steps)]
        return self._jaxpr.replace(constvars=[], invars=inputs, outvars=results, eqns=eqns)

    def __call__(self, *arguments: np.generic) -> PyTree:
        jaxpr, device = self._jaxpr, jax.device_put(0).device
        values: PyTree = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*self._constants, *arguments], strict=True)
        )
        # The keys are made one operation at a time, since those are the same two or three throughout.
        runners: list[Callable[..., PyTree]] = [
            partial(_evaluate, self._keys),
            *(SharedProgram(jitted, device) for jitted in self._jitted),
        ]
        for piece, run in zip([self._keys, *self._pieces], runners, strict=True):
            values |= zip(piece.outvars, run(*(values[each] for each in piece.invars)), strict=True)
        leaves = [
            np.array(each.val if isinstance(each, Literal) else values[each], shape.dtype)
            for each, shape in zip(jaxpr.outvars, self._shapes, strict=True)
        ]
        return jax.tree.unflatten(self._structure, leaves)


def _evaluate(piece: Jaxpr, *inputs: jax.Array) -> list[jax.Array]:
    return jax.core.eval_jaxpr(piece, [], *inputs)
