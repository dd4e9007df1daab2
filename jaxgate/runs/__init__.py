"""What a run stores: its records and checkpoints, and opening, importing and exporting it."""

import lazy_loader

# The names in __init__.pyi load on first use, so reading records costs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
