"""A fair trial of a change: tuned arms, paired seeds, controls, and verdicts whose error rate holds."""

import lazy_loader

from jaxgate import _released

# The names in __init__.pyi load on first use, so a study of a PyTorch function costs no JAX.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _released.with_former_modules(__name__, _load)
__path__.append(_released.folder_of(__name__))
