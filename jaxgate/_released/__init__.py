"""Import paths of earlier releases. Nothing in jaxgate uses them, so a reader can skip this folder.

Each file here re-exports a module that has moved. A package adds its folder here to its own search
path, so `jaxgate.training.hosts` finds `_released/training/hosts.py`.
"""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path


def folder_of(package: str) -> str:
    """The folder with the former modules of `package`, such as "jaxgate.training"."""
    subpackages = package.split(".")[1:]
    return str(Path(__file__).parent.joinpath(*subpackages))


def with_former_modules(package: str, load: Callable[[str], object]) -> Callable[[str], object]:
    """A package's `__getattr__` that also finds its former modules, as in `jaxgate.runtime`."""

    def get_attribute(name: str) -> object:
        if Path(folder_of(package), f"{name}.py").exists():
            return import_module(f"{package}.{name}")
        return load(name)

    return get_attribute
