"""A fair trial of a change: tuned arms, paired seeds, controls, and verdicts whose error rate holds."""

import lazy_loader

# The names in __init__.pyi load on first use, so a study of a PyTorch function costs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
