"""Takes a layer of your own to a report. Arguments are overrides, such as seeds=10."""

import sys

import flax.linen as nn
import jax

from jaxgate.study import run_study


class SpatialGate(nn.Module):
    """The idea on trial: let each pixel turn itself up or down."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return 2 * nn.sigmoid(nn.Dense(1, kernel_init=nn.initializers.zeros)(x)) * x


class ConstantGate(nn.Module):
    """Its control: the same layer, blind to its input."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return 2 * nn.sigmoid(self.param("bias", nn.initializers.zeros, ())) * x


STUDY = {
    "base": "digits",
    "tuning": {"grid": {"optimizer.learning_rate": [0.03, 0.1, 0.3]}},
    "arms": {
        "resnet": {"role": "baseline"},
        "spatial_gate": {"model.attention": SpatialGate},
        "constant_gate": {"model.attention": ConstantGate, "control_of": "spatial_gate"},
    },
}

if __name__ == "__main__":
    for comparison in run_study(STUDY, "runs/spatial_gate", sys.argv[1:])["comparisons"]:
        print(comparison["sentence"])
    print("See runs/spatial_gate/report.html")
