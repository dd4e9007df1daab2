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
    """A jitted function that is compiled only if this process has not compiled the same operations.

    `context` is whatever else decides the compilation: the devices, and the compiler's options. Make one
    for each series of calls, since the first call settles the program.
    """

    def __init__(self, jitted: jax.stages.Wrapped, *context: Hashable) -> None:
        self._jitted, self._context = jitted, context
        self._compiled: jax.stages.Compiled | None = None

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.compiled(*arguments)(*arguments)

    def compiled(self, *arguments: PyTree) -> jax.stages.Compiled:
        """The program for such arguments, or for their shapes."""
        if self._compiled is None:
            self._compiled = self._compile(self._jitted.lower(*arguments), len(jax.tree.leaves(arguments)))
        return self._compiled

    def _compile(self, lowered: jax.stages.Lowered, arrays: int) -> jax.stages.Compiled:
        text = lowered.as_text()
        main = re.search(r"@main\(.*", text)
        # The text does not say which arguments were dropped, what a hoisted constant holds, or which Python
        # function is called back.
        takes_all = main is not None and main[0].count("%arg") == arrays
        if not takes_all or "jax.const" in text or "callback" in text:
            return lowered.compile()
        key = (sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree, *self._context)
        if key not in _programs:
            _programs[key] = lowered.compile()
        _programs.move_to_end(key)
        if len(_programs) > _KEPT:
            _programs.popitem(last=False)
        return _programs[key]
