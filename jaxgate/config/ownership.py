"""Tells the user's own modules from libraries. Only the user's own code is fingerprinted."""

import sys
from collections.abc import Collection
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType

# A run records the versions of these. `optax:lion` is therefore a name, and not code to be read.
_FRAMEWORKS = frozenset(("jaxgate", "jax", "jaxlib", "flax", "optax", "chex", "numpy"))
_LIBRARY_FOLDERS = frozenset(("site-packages", "dist-packages"))


def package_of(module: str) -> str:
    """The top-level package: "a" for "a.b.c"."""
    return module.partition(".")[0]


def is_own(module: str, own_packages: Collection[str]) -> bool:
    """Whether a module is the user's: a script, a notebook, or a file that is not installed as a library.

    Args:
      module: its name. It need not be imported yet.
      own_packages: packages that count as the user's even where they are installed.
    """
    package = package_of(module)
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    if package in own_packages or package == "__main__":
        return True
    if module in sys.modules:
        loaded = sys.modules[module]
        location = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", ())), None)
    else:
        spec = find_spec(package) if package.isidentifier() and package not in sys.modules else None
        location = spec.origin if spec else getattr(sys.modules.get(package), "__file__", None)
    return location is None or _LIBRARY_FOLDERS.isdisjoint(Path(location).parts)


def import_if_own(name: str, importer: str | None, own_packages: Collection[str]) -> ModuleType | None:
    """The module that an import inside a function would give, if it is the user's own.

    Args:
      name: the imported name, which may be relative.
      importer: the package of the module that holds the import.
      own_packages: as for `is_own`.
    """
    try:
        absolute = resolve_name(name, importer)
        return import_module(absolute) if is_own(absolute, own_packages) else None
    except ImportError:  # it names a function, or the import is an optional one
        return None
