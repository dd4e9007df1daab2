"""Import paths of earlier releases. Nothing in jaxgate uses them, so a reader can skip this folder.

Each file here re-exports a module that has moved. A package adds its folder here to its own search
path, so `jaxgate.training.hosts` finds `_released/training/hosts.py`.
"""

from pathlib import Path


def folder_of(package: str) -> str:
    """The folder with the former modules of `package`, such as "jaxgate.training"."""
    subpackages = package.split(".")[1:]
    return str(Path(__file__).parent.joinpath(*subpackages))
