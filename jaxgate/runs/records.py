"""A run folder's plain files. All but run.json are derived from the checkpoints' records."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

import jax
from etils import epath

import jaxgate
from jaxgate.config import Config
from jaxgate.config.files import flatten, validate
from jaxgate.data import Preprocessing
from jaxgate.errors import InputError
from jaxgate._io.storage import FORMAT, as_path, read_record, write_file, write_json

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "chex", "numpy", "pillow")
# These change where or how fast a run goes, never its result. The data is compared by content.
_FREE_TO_CHANGE = (
    *("description", "seeds", "mesh.", "checkpoint.", "log.", "train.fast_paths", "train.eval_batch_size"),
    *("data.source", "data.mix_source", "data.max_unpacked_gb", "pretrained.run"),
)


@dataclass
class SeedRecord:
    """One seed's progress. It is stored in each of the seed's checkpoints."""

    seed: int
    step: int = 0
    status: str = "running"  # or "finished", or "diverged"
    epochs: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    timed_steps: int = 0  # steps that included a compilation are not timed
    timed_seconds: float = 0.0
    diverged_at_step: int | None = None
    test: dict[str, Any] | None = None
    noise: list[dict[str, Any]] | None = None

    @property
    def seconds_per_step(self) -> float | None:
        return self.timed_seconds / self.timed_steps if self.timed_steps else None

    def summary(self, batch_size: int) -> dict[str, Any]:
        best = self.epochs[self.best_epoch - 1] if self.best_epoch and self.status == "finished" else {}
        test, pace = self.test or {}, self.seconds_per_step
        return {
            "seed": self.seed,
            "status": self.status,
            "test_accuracy": test.get("accuracy"),
            "test_loss": test.get("loss"),
            "test_examples": test.get("examples", 0),
            "best_epoch": best.get("epoch"),
            "validation_accuracy": best.get("validation_accuracy"),
            "validation_loss": best.get("validation_loss"),
            "diverged_at_step": self.diverged_at_step,
            "images_per_second": batch_size / pace if pace else None,
            "noise": self.noise,
        }

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def _environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    return {
        "versions": {"python": platform.python_version(), "jaxgate": jaxgate.__version__, **versions},
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
    }


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    old, new = flatten(old), flatten(new)
    return [
        f"{key} was {old.get(key)!r:.200} and is now {new.get(key)!r:.200}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not key.startswith(_FREE_TO_CHANGE)
    ]


def read_description(folder: epath.Path) -> dict[str, Any]:
    if not (folder / "run.json").exists():
        hint = " It is a study, whose runs lie under arms/." if (folder / "study.json").exists() else ""
        raise InputError(f"{folder} is not a jaxgate run: it has no run.json.{hint}")
    return read_record(folder / "run.json")


def claim(folder: epath.Path, config: Config, preprocessing: Preprocessing, inputs: dict[str, Any]) -> None:
    """Describes a new run in `folder`, or checks that the run already there is this one.

    `inputs` identifies the data and any pretrained weights.
    """
    resolved, described = config.model_dump(mode="json"), preprocessing.model_dump(mode="json")
    environments, data = [_environment()], resolved["data"]
    if data["source"] != "digits" and not data["source"].startswith("tfds:"):
        data["source"] = str(as_path(data["source"]))  # so that eval finds it from any folder
    if (folder / "run.json").exists():
        stored = read_description(folder)
        old = validate(Config, stored["config"])  # keys added since then take their defaults
        for what, changes in (
            ("another config", _differences(old.model_dump(mode="json"), resolved)),
            ("other data", _differences(stored["inputs"], inputs)),
            (
                "other classes",
                _differences(*({"names": p["class_names"]} for p in (stored["preprocessing"], described))),
            ),
        ):
            if changes:
                raise InputError(
                    f"{folder} holds a run with {what}: {'; '.join(changes)}. Choose another --out"
                )
        resolved["seeds"] = list(dict.fromkeys([*old.seeds, *config.seeds]))
        environments = stored["environments"] + [e for e in environments if e not in stored["environments"]]
    else:
        refuse_to_overwrite(folder, ("study.json", "results.json", "metrics.jsonl", "config.json", "seeds"))
    description = {
        "config": resolved,
        "preprocessing": described,
        "inputs": inputs,
        "environments": environments,
    }
    write_json(folder / "run.json", {"format": FORMAT, **description})
    write_json(folder / "config.json", resolved)


def refuse_to_overwrite(folder: epath.Path, names: tuple[str, ...]) -> None:
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder} already holds {name} from something else; choose another --out")


def publish(
    folder: epath.Path, records: list[SeedRecord], batch_size: int, parameters: int
) -> dict[str, Any]:
    """Rewrites metrics.jsonl and results.json whole, so no kill can tear or repeat a line."""
    records = sorted(records, key=lambda record: record.seed)
    lines = [
        json.dumps({"seed": r.seed, **epoch}, allow_nan=False) + "\n" for r in records for epoch in r.epochs
    ]
    write_file(folder / "metrics.jsonl", "".join(lines))
    seeds = [record.summary(batch_size) for record in records if record.status != "running"]
    results = {"format": FORMAT, "parameters": parameters, "seeds": seeds}
    if seeds:
        write_json(folder / "results.json", results)
    else:
        (folder / "results.json").unlink(missing_ok=True)
    return results
