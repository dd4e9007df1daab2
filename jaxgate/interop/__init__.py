"""PyTorch weights in, plain weights out, and gates retrofitted into trained networks."""

from jaxgate.interop.conversion import StateDict, from_torch
from jaxgate.interop.retrofitting import retrofit
from jaxgate.interop.weight_files import read_weights, write_safetensors

__all__ = ["StateDict", "from_torch", "read_weights", "retrofit", "write_safetensors"]
