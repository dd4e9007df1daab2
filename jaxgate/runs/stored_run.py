"""Opens a run that `train` or `import` stored."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property

import flax.linen as nn
import jax
import jax.numpy as jnp
from etils import epath
from jaxtyping import Array, ArrayLike, Float

from jaxgate._io.storage import Location, as_path
from jaxgate._types import Json, Variables
from jaxgate.config import Config, MeshConfig
from jaxgate.config.code import changes_in, describe_changes
from jaxgate.config.components import code_of
from jaxgate.config.validation import validate
from jaxgate.data import Preprocessing, Split
from jaxgate.devices.mesh import choose_layout
from jaxgate.devices.sweep import Arithmetic
from jaxgate.errors import InputError
from jaxgate.models.registry import check_model, compute_type, resolve_model
from jaxgate.runs.checkpoints import SeedCheckpoints, restore_into
from jaxgate.runs.claims import configs_trained_here
from jaxgate.runs.reading import read_description, read_ended_seeds
from jaxgate.runs.records import verified_record
from jaxgate.runs.scoring import Scorer
from jaxgate.runs.shapes import Score

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredRun:
    """A run on disk, as `open_run` returns it.

    Attributes:
      folder: where it lies.
      config: its settings, with every seed that it has been asked for.
      preprocessing: how to prepare images for its network, and the names of its classes.
      inputs: fingerprints of its data, and of any weights that it started from.
    """

    folder: epath.Path
    config: Config
    preprocessing: Preprocessing
    inputs: dict[str, Json]

    @cached_property
    def model(self) -> nn.Module:
        """The network. If a part of your own has been edited since training, a warning says so."""
        classes, dtype = len(self.preprocessing.class_names), compute_type(self.config.train.dtype)
        try:
            resolved = resolve_model(self.config.model, classes, dtype)
        except InputError as error:
            sources = read_description(self.folder).get("sources", {})
            copies = ", ".join(str(self.folder / path) for path in sources.values())
            if not copies:
                raise
            raise InputError(f"{error}. The source that it was trained with is kept in {copies}") from error
        changed = changes_in(read_description(self.folder), code_of(resolved.components))
        if changed:
            log.warning("Warning: %s since %s was trained", describe_changes(changed), self.folder)
        return resolved.module

    @cached_property
    def _variable_shapes(self) -> Variables:
        return check_model(self.model, self.preprocessing.image_shape, len(self.preprocessing.class_names))

    def latest_record(self, seed: int) -> dict[str, Json]:
        """The fields of `SeedRecord`, such as "step" and "status", from the seed's newest checkpoint."""
        complete = SeedCheckpoints(self.folder, seed).complete()
        if complete:
            return asdict(verified_record(complete[-1]))
        if read_ended_seeds(self.folder, [seed], self.config.train.batch_size):
            raise InputError(
                f"{self.folder} has no checkpoint for seed {seed}: it was deleted. The seed's scores stand "
                "in results.json. To get its weights back, train it again with another --out"
            )
        raise InputError(
            f"{self.folder} has no checkpoint for seed {seed}; its seeds are {self.config.seeds}"
        )

    def variables(self, seed: int | None = None, which: str = "best") -> Variables:
        """Loads one seed's variables.

        Args:
          seed: by default the run's first.
          which: "best" for the epoch that validation chose, or "last" for the latest step.

        Returns:
          What `model.apply` takes.
        """
        if which not in ("best", "last"):
            raise InputError(f"which must be 'best' or 'last'; got {which!r}")
        seed = self.config.seeds[0] if seed is None else seed
        record = self.latest_record(seed)
        if record["status"] == "diverged":
            raise InputError(f"seed {seed} of {self.folder} diverged at step {record['diverged_at_step']}")
        stored = SeedCheckpoints(self.folder, seed).load(record["step"])
        # An imported run has no state, and a seed has no best variables before its first epoch ends.
        if "state" in stored and (which == "last" or "best" not in stored):
            state = stored["state"]
            found = {name: state[name] for name in ("params", "batch_stats") if name in state}
            found |= state.get("collections", {})
        else:
            found = stored["best"]
        return jax.tree.map(jnp.asarray, restore_into(self._variable_shapes, found))

    @cached_property
    def probabilities(self) -> Callable[[Variables, ArrayLike], Float[Array, "batch classes"]]:
        """A function from variables, and uint8 images of the run's shape, to class probabilities."""

        def classify(variables: Variables, images: Array) -> Array:
            with Arithmetic.of(self.config.train).precision():
                logits = self.model.apply(variables, self.preprocessing.normalise(images), train=False)
            return jax.nn.softmax(jnp.asarray(logits, jnp.float32))

        return jax.jit(classify)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer.of(self.model, self.preprocessing, self.config.train)

    def evaluate(self, split: Split, seed: int | None = None) -> Score:
        """Scores one seed's best variables.

        Args:
          split: labelled images of the run's shape, such as those from `jaxgate.data.load_labelled`.
          seed: by default the run's first.

        Returns:
          "accuracy", "loss", "top5_accuracy", "balanced_accuracy", and the number of "examples".
        """
        layout = choose_layout(MeshConfig(), 1, self.config.images_per_batch)
        (evaluation,) = self._scorer.evaluate([jax.device_get(self.variables(seed))], split, layout)
        return evaluation.score


def open_run(path: Location) -> StoredRun:
    """Opens a run, without loading any weights yet.

    Using the model of a run that has a part of your own imports the module that it names.

    Args:
      path: the run's folder.

    Raises:
      InputError: if the folder holds no run.
    """
    folder = as_path(path)
    stored = read_description(folder)
    config = validate(Config, stored["config"])
    trained_here = configs_trained_here.get(str(folder))
    if trained_here is not None and trained_here.model.model_dump(mode="json") == stored["config"]["model"]:
        config = config.model_copy(update={"model": trained_here.model})
    return StoredRun(folder, config, validate(Preprocessing, stored["preprocessing"]), stored["inputs"])


def load_run(path: Location, seed: int | None = None) -> tuple[nn.Module, Variables]:
    """Loads a trained network. `open_run(path).preprocessing.normalise` prepares images for it.

    Args:
      path: the run's folder.
      seed: by default the run's first.

    Returns:
      The model, and the seed's variables at the epoch that validation chose.
    """
    run = open_run(path)
    return run.model, run.variables(seed)
