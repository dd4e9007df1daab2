"""Shares compiled programs between functions that were traced to the same operations."""

import re
from collections import OrderedDict
from collections.abc import Hashable
from hashlib import sha256

import jax

from jaxgate._types import PyTree

_KEPT = 128  # three or four for each arm of a study, which comes back to every arm in each round
_programs: OrderedDict[Hashable, jax.stages.Compiled] = OrderedDict()


class SharedProgram:
    """A jitted function that is traced anew, and compiled only if this process has not met that trace.

    `context` is whatever else decides the compilation: the devices, and the compiler's options.
    """

    def __init__(self, jitted: jax.stages.Wrapped, *context: Hashable) -> None:
        self._jitted, self._context = jitted, context
        self._by_batch: dict[Hashable, jax.stages.Compiled] = {}

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.compiled(*arguments)(*arguments)

    def compiled(self, *arguments: PyTree) -> jax.stages.Compiled:
        """The program for such arguments, or their shapes. Only the last may change its type or shape."""
        kind = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arguments[-1]))
        if kind not in self._by_batch:
            self._by_batch[kind] = self._compile(self._jitted.lower(*arguments))
        return self._by_batch[kind]

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        text = lowered.as_text()
        main = re.search(r"@main\(.*", text)
        # The text does not say which arguments were dropped, what a hoisted constant holds, or which Python
        # function is called back.
        takes_all = main is not None and main[0].count("%arg") == lowered.in_tree.num_leaves
        if not takes_all or "jax.const" in text or "callback" in text:
            return lowered.compile()
        key = (sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree, *self._context)
        _programs[key] = _programs.pop(key, None) or lowered.compile()
        if len(_programs) > _KEPT:
            _programs.popitem(last=False)
        return _programs[key]
