from jaxgate.interop.torch_names import from_torch
