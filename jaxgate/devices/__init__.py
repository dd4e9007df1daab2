"""Where work runs: the mesh, the lifting of one seed's functions over it, hosts and signals."""

import lazy_loader

# The names in __init__.pyi load on first use, so handling signals costs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
