"""A fingerprint of the user's code: a part, and the functions and constants that it uses.

Comments, docstrings and formatting do not count, and neither does code in the same file that the part
never reaches.
"""

import dataclasses
from functools import partial

from jaxgate._io.storage import digest
from jaxgate.config.code_walk import CodeWalk, Definitions
from jaxgate.config.ownership import package_of


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """The code behind one value.

    Attributes:
      definitions: a hash of each of the user's functions and constants that the value reaches.
      sources: by module, the text of the file or the notebook cells that define them.
    """

    definitions: Definitions
    sources: dict[str, str]

    @property
    def identity(self) -> str:
        """One hash, which tells two values apart within a process."""
        return digest({name: hashes["running"] for name, hashes in self.definitions.items()})


def fingerprint(value: object, label: str) -> Fingerprint:
    """Fingerprints `value`, with the user's code that it reaches.

    Args:
      value: a class, a function, or any container of them and of plain values.
      label: the name under which the value itself is listed, such as "model.attention".
    """
    walk = CodeWalk(_packages_that_define(value))
    walk.note_constant(label, value)
    definitions = {name: hashes for name, hashes in walk.definitions.items() if walk.counts(name)}
    sources = {module: "\n\n".join(texts) for module, texts in walk.texts.items()}
    return Fingerprint(definitions, sources)


def changed_definitions(before: Definitions, after: Definitions) -> list[str]:
    """The names of the definitions that differ, or that only one side has."""

    def same(name: str) -> bool:
        if name not in before or name not in after:
            return False
        old, new = before[name], after[name]
        if old["source"] and new["source"]:
            return old["source"] == new["source"]
        return old["running"] == new["running"]

    return sorted(name for name in before.keys() | after.keys() if not same(name))


def _packages_that_define(value: object) -> set[str]:
    """The package of a part is the user's own, even if it has been installed."""
    if isinstance(value, partial):
        return _packages_that_define(value.func)
    return {package_of(getattr(value, "__module__", None) or "builtins")}
