"""Small models and data that several test files share."""

import json

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from PIL import Image

from jaxgate.config import load_config
from jaxgate.config.tables import merge
from jaxgate.data import load_dataset
from jaxgate.study import load_study
from jaxgate.study.progress import StudyProgress
from jaxgate.training import open_run
from jaxgate.training.objective import TrainerObjective
from jaxgate.training.preparing import prepare_run
from tests.files import contents as contents


class Tiny(nn.Module):
    """A stranger's model: stock layers, dropout, and no knowledge of jaxgate."""

    num_classes: int
    batch_norm: bool = True
    blind: bool = False

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Conv(4, (3, 3), 2, use_bias=False)(0 * x if self.blind else x)
        if self.batch_norm:
            x = nn.BatchNorm(not train, momentum=0.8)(x)
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(x))
        return nn.Dense(self.num_classes, name="head")(x.reshape(len(x), -1))


# 180 training images: 11 steps an epoch.
TINY = {
    "model": {"name": "tests.helpers:Tiny"},
    "data": {"train_limit": 200, "test_limit": 101, "crop_padding": 1},
    "train": {"epochs": 3, "batch_size": 16},
    "optimizer": {"learning_rate": 0.05},
    "mesh": {"seed": 1, "data": 1},
}


def tiny(changes=None):
    return load_config(merge(TINY, changes or {}))


def prepared(config):
    return prepare_run(config, load_dataset(config.data))


def checked(study):
    """The warnings of a study's checks, which load its data and train nothing."""
    plan = load_study(study)
    return TrainerObjective(
        plan, epath.Path("nowhere"), False, False, StudyProgress(plan, shown=False)
    ).check()


def write_config(path, changes=None):
    path.write_text(json.dumps(merge(TINY, changes or {})))
    return path


def normal(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float32)


def random_variables(model, x, seed=0, **call):
    """Random values in every leaf, so that no gate is at its neutral start. Much quicker than init."""
    random = np.random.RandomState(seed)

    def fill(path, leaf):
        values = np.array(random.randn(*leaf.shape), np.float32)
        if path[-1].key in ("var", "scale"):
            return 1 + 0.3 * np.tanh(values)
        return np.array(values * (np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.3), np.float32)

    return jax.tree.map_with_path(fill, jax.eval_shape(lambda: model.init(jax.random.key(0), x, **call)))


def forward(model, variables, x, **call):
    return jax.jit(lambda v, x: model.apply(v, x, mutable=["batch_stats"], **call)[0])(variables, x)


def value_and_gradients(function, *arguments):
    def run(*arguments):
        value, pull_back = jax.vjp(function, *arguments)
        signal = jax.tree.map(lambda v: normal(*v.shape, seed=9).astype(v.dtype), value)
        return function(*arguments), value, *pull_back(signal)

    return jax.jit(run)(*arguments)


def relative_error(actual, expected):
    actual, expected = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected))
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected)


def final_variables(folder, seed=None):
    return jax.device_get(open_run(folder).variables(seed, "last"))


def metric_lines(folder):
    return [
        json.loads(line) | {"seconds": None} for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]


def pixels(count, size=8, seed=0):
    return np.random.RandomState(seed).randint(256, size=(count, size, size, 3)).astype(np.uint8)


def write_folders(root, images, labels, names=("cat", "dog")):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index:05d}.png")
    return root
