"""Runs the named paper studies, or all of them, end to end on digits at the smallest size that trains."""

import os
import sys
import tempfile

from jaxgate.config.files import bundled_configs, load_document
from jaxgate.devices import runtime
from jaxgate.study import load_study, run_study

PAPER_STUDIES = [
    name
    for name in bundled_configs()
    if name.startswith(("iebn", "attention", "quotient")) and "arms" in load_document(name)
]
TINY = {
    "seeds": 2,
    "max_seeds": 2,
    "workers": 1,
    "data": {"train_limit": 80, "test_limit": 20, "image_size": 4},
    "train": {"epochs": 1, "batch_size": 64},
    "model.width": 8,
    "probes": {"noise_batch_sizes": [4], "noise_examples": 1},
    "tuning": {"seeds": 1, "race": 0, "widen": 0, "trials": 2},
}


def on_digits(name: str) -> dict[str, object]:
    """The overrides that give a bundled study a shallow network, and data that needs no download."""
    overrides: dict[str, object] = {"data.source": "digits"}
    overrides |= {"sweep.model.name": ["resnet8"]} if name == "quotient_alpha" else {"model.name": "resnet8"}
    if name == "iebn_mixed_data":
        overrides["data.mix_source"] = "digits"
    if name == "iebn_tuned_imagenet":
        overrides |= {"data.stream": False, "data.random_resized_crop": False}
        overrides |= {"data.image_size": 8, "data.validation_fraction": 0.1}
    return overrides


if __name__ == "__main__":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # the time goes on compiling
    runtime.cache_compilations()
    for name in sys.argv[1:] or PAPER_STUDIES:
        with tempfile.TemporaryDirectory() as folder:
            results = run_study(load_study(name, on_digits(name) | TINY), folder, progress=False)
        diverged = sum(len(arm["diverged"]) for arm in results["arms"])
        print(f"{name}: {len(results['arms'])} arms finished, {diverged} seeds diverged", flush=True)
