import jax
import numpy as np
import pytest

from jaxgate.config import OptimizerConfig
from jaxgate.data import Preprocessing
from jaxgate.data.augment import Augment
from jaxgate.training.optimizers import make_optimizer, make_schedule
from tests.helpers import pixels


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "step", "milestones": [2, 0.9]}, {0: 1, 19: 1, 20: 0.1, 89: 0.1, 90: 0.01}),
        ({"schedule": "linear", "warmup_epochs": 2}, {0: 1 / 21, 20: 1, 40: 0.75, 100: 0}),
        ({"schedule": "cosine"}, {0: 1, 50: 0.5, 100: 0}),
        ({"schedule": "cosine", "warmup_epochs": 2}, {0: 1 / 21, 20: 1, 60: 0.5}),
        ({"schedule": "constant", "warmup_epochs": 0.1}, {0: 0.5, 99: 1}),
    ],
)
def test_schedules(settings, expected):
    schedule = make_schedule(OptimizerConfig(learning_rate=1, **settings), steps_per_epoch=10, epochs=10)
    assert {step: float(schedule(step)) for step in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("name", "change"), [("sgd", -0.02), ("adam", -0.1), ("adamw", -0.02)])
@pytest.mark.parametrize("decay_on", ["all", "kernels"])
def test_where_weight_decay_acts(name, change, decay_on):
    params = {"kernel": np.full((1, 1), 2.0), "bias": np.full(1, 2.0)}
    optimizer = make_optimizer(OptimizerConfig(name=name, weight_decay=0.1, decay_on=decay_on))
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    assert updates["kernel"].item() == pytest.approx(change, 1e-4)
    assert updates["bias"].item() == pytest.approx(change if decay_on == "all" else 0, 1e-4)


def test_augmentation_gives_every_crop_and_flip_and_nothing_else():
    (image,) = pixels(1, 4)
    unchanged = Preprocessing(image_shape=(4, 4, 3), mean=(0,), std=(1 / 255,), class_names=())
    outputs = jax.jit(Augment(unchanged, 1, True))(
        np.stack([image] * 300), jax.random.split(jax.random.key(0), 300)
    )
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    expected = {
        padded[i : i + 4, j : j + 4][:, ::flip].tobytes() for i, j in np.ndindex(3, 3) for flip in (1, -1)
    }
    assert {output.tobytes() for output in np.rint(outputs).astype(np.uint8)} == expected
