"""A study's verdicts, page, tables and figures. They are made from stored records, with no JAX."""

import lazy_loader

# The names in __init__.pyi load on first use, so judging a study costs no plotting library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
