"""A cheap objective. Workers import this module, so it loads no JAX."""

import math
import os
import random
import time

CALLS = []
BEST_RATE = 0.1


def bowl(trial):
    CALLS.append(trial)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    settings = trial.settings
    noise = random.Random(f"{trial.seed} {settings.get('stream')} {settings['gain']}").gauss(0, 0.01)
    loss = 1 + math.log10(settings["rate"] / BEST_RATE) ** 2 - settings["gain"] + noise
    return {"loss": loss, "double": 2 * loss, "note": "text"}


STUDY = {
    "objective": bowl,
    "metric": "loss",
    "direction": "minimize",
    "margin": 0.015,
    "seeds": 4,
    "max_seeds": 40,
    "tuning": {"grid": {"rate": [1e-4, 1e-3, 1e-2]}, "widen": 3},
    "arms": {"base": {"gain": 0}, "good": {"gain": 0.1}, "same": {"gain": 0, "stream": 1}},
}
