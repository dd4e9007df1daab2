"""Takes a layer of your own to a report. Arguments are overrides, such as seeds=10.

The layer goes inside each residual block, and one of its options is tuned with the learning rate.
"""

import sys

import flax.linen as nn
import jax

from jaxgate.study import run_study


class SpatialGate(nn.Module):
    """The idea on trial: let each pixel turn itself up or down. Its control is blind to its input."""

    sharpness: float = 1.0
    blind: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        logits = nn.Dense(1, kernel_init=nn.initializers.zeros)(0 * x if self.blind else x)
        return 2 * nn.sigmoid(self.sharpness * logits) * x


GATED = {
    "model.attention": SpatialGate,
    "model.attention_at": "blocks",
    "grid": {"optimizer.learning_rate": [0.003, 0.01], "model.attention_options.sharpness": [1.0, 4.0]},
}
STUDY = {
    "base": "digits",
    "optimizer.name": "optax:lion",
    "data.augment": "mixup",
    # The baseline has no sharpness to tune, so it spends the same four trials on its rate.
    "tuning": {"grid": {"optimizer.learning_rate": [0.001, 0.003, 0.01, 0.03]}},
    "arms": {
        "resnet": {"role": "baseline"},
        "spatial_gate": GATED,
        "blind_gate": GATED | {"model.attention_options.blind": True, "control_of": "spatial_gate"},
    },
}

if __name__ == "__main__":
    for comparison in run_study(STUDY, "runs/spatial_gate", sys.argv[1:])["comparisons"]:
        print(comparison["sentence"])
    print("See runs/spatial_gate/report.html")
