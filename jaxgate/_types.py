"""Names for the two kinds of value whose structure no annotation can give."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""Nested containers of arrays, such as parameters or an optimizer's state."""

Variables: TypeAlias = dict[str, PyTree]
"""A Flax model's collections by name: "params", and often "batch_stats"."""

Json: TypeAlias = Any
"""A value as JSON or TOML holds it, before a schema has checked it."""
