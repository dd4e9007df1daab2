"""Runs every bundled paper study end to end on digits, at the smallest size that still trains."""

import os
import sys
import tempfile

os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # the time goes on compiling

from jaxgate.config.files import bundled_configs, load_document
from jaxgate.devices import runtime
from jaxgate.study import load_study, run_study

TINY = {
    "seeds": 2,
    "data": {
        "source": "digits",
        "mix_source": "digits",
        "train_limit": 72,
        "test_limit": 20,
        "image_size": 4,
    },
    "train": {"epochs": 1, "batch_size": 64},
    "model.width": 8,
    "probes": {"noise_batch_sizes": [4], "noise_examples": 1},
    "tuning.grid.optimizer.learning_rate": [0.01, 0.1],
}

if __name__ == "__main__":
    runtime.cache_compilations()
    papers = [name for name in bundled_configs() if name.startswith(("iebn", "attention", "quotient"))]
    for name in sys.argv[1:] or [name for name in papers if "arms" in load_document(name)]:
        depth = {"sweep.model.name": ["resnet8"]} if name == "quotient_alpha" else {"model.name": "resnet8"}
        plan = load_study(name, TINY | depth)
        with tempfile.TemporaryDirectory() as folder:
            results = run_study(plan, folder)
        diverged = sum(len(arm["diverged"]) for arm in results["arms"])
        print(f"{name}: {len(results['arms'])} arms finished, {diverged} seeds diverged", flush=True)
