"""Opens a run that `train` or `import` stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from etils import epath

from jaxgate.config import Config, MeshConfig
from jaxgate.config.files import validate
from jaxgate.data import Preprocessing, Split
from jaxgate.errors import InputError
from jaxgate._io.storage import Location, as_path
from jaxgate.runs.checkpoints import SeedCheckpoints, restore_into, verified_record
from jaxgate.runs.records import read_description


@dataclass(frozen=True)
class StoredRun:
    folder: epath.Path
    config: Config
    preprocessing: Preprocessing
    inputs: dict[str, Any]

    @cached_property
    def _program(self) -> Any:
        from jaxgate.training.program import Program

        return Program(self.config, self.preprocessing, self.config.train.batch_size)

    @property
    def model(self) -> nn.Module:
        return self._program.model

    def latest_record(self, seed: int) -> dict[str, Any]:
        complete = SeedCheckpoints(self.folder, seed).complete()
        if not complete:
            raise InputError(
                f"{self.folder} has no checkpoint for seed {seed}; its seeds are {self.config.seeds}"
            )
        return verified_record(complete[-1])

    def variables(self, seed: int | None = None, which: str = "best") -> dict[str, Any]:
        """The variables that validation chose ("best"), or those of the latest step ("last")."""
        if which not in ("best", "last"):
            raise InputError(f"which must be 'best' or 'last'; got {which!r}")
        seed = self.config.seeds[0] if seed is None else seed
        record = self.latest_record(seed)
        if record["status"] == "diverged":
            raise InputError(f"seed {seed} of {self.folder} diverged at step {record['diverged_at_step']}")
        stored = SeedCheckpoints(self.folder, seed).load(record["step"])
        if "state" in stored and (which == "last" or "best" not in stored):
            state = stored["state"]
            found = {name: state[name] for name in ("params", "batch_stats") if name in state}
            found |= state.get("collections", {})
        else:
            found = stored["best"]
        return jax.tree.map(jnp.asarray, restore_into(self._program.variable_shapes, found))

    @cached_property
    def probabilities(self) -> Callable[[Any, Any], jax.Array]:
        """Maps variables and uint8 images of the run's shape to class probabilities."""

        def classify(variables: Any, images: jax.Array) -> jax.Array:
            logits: Any = self.model.apply(variables, self.preprocessing.normalise(images), train=False)
            return jax.nn.softmax(logits.astype(jnp.float32))

        return jax.jit(classify)

    def evaluate(self, split: Split, seed: int | None = None) -> dict[str, Any]:
        """One seed's "accuracy" and "loss" on `split`, and the number of "examples"."""
        here = self.config.model_copy(update={"mesh": MeshConfig(), "seeds": (0,)})
        return self._program.evaluate(
            [jax.device_get(self.variables(seed))], split, self._program.layout(here)
        )[0]


def open_run(path: Location) -> StoredRun:
    """A run's config and preprocessing. A run of your own model imports the module that it names."""
    folder = as_path(path)
    stored = read_description(folder)
    preprocessing = validate(Preprocessing, stored["preprocessing"])
    return StoredRun(folder, validate(Config, stored["config"]), preprocessing, stored["inputs"])


def load_run(path: Location, seed: int | None = None) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and one seed's variables at the epoch that validation chose. The default is the first seed.

    `open_run(path).preprocessing.normalise` prepares images for it.
    """
    run = open_run(path)
    return run.model, run.variables(seed)
