"""Where work runs: the mesh, the lifting of one seed's functions over it, and hosts."""

import lazy_loader

# The names in __init__.pyi load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
