"""Checks imported timm ResNets against PyTorch, and that retrofitting leaves their logits alone.

Needs timm, and downloads the weights from Hugging Face.
"""

import sys
from typing import Any

import jax
import numpy as np
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from jaxgate import create_model
from jaxgate.data.images import fit
from jaxgate.interop import from_torch, read_weights, retrofit

RETROFITS = {"IEBN": {"norm": "iebn", "gate_bias_init": 0.0}, "attention": {"attention": "mha"}}


def logits(model: Any, variables: Any, images: np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(model.apply, static_argnames="train")(variables, images, train=False))


def main() -> int:
    photographs = [fit(Image.fromarray(image), (224, 224, 3)) for image in load_sample_images().images]
    images = ((np.stack(photographs) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(
        np.float32
    )
    passed = True
    for name in ("resnet18", "resnet50"):
        repository = f"timm/{name}.a1_in1k"
        with torch.no_grad():
            reference = timm.create_model(f"hf-hub:{repository}", pretrained=True).eval()
            expected = reference(torch.tensor(images).permute(0, 3, 1, 2)).numpy()
        model, variables = from_torch(read_weights(repository)[0])
        ours = logits(model, variables, images)
        gaps = {"PyTorch": (np.abs(ours - expected).max(), 1e-4)}
        for label, options in RETROFITS.items():
            gated = create_model(name, 1000, **options)
            gaps[label] = np.abs(logits(gated, retrofit(gated, variables, images), images) - ours).max(), 1e-5
        print(repository, ", ".join(f"{label} {gap:.1e}" for label, (gap, _) in gaps.items()), flush=True)
        passed &= all(gap < limit for gap, limit in gaps.values())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
