"""Writes one seed of a run as a file that stands on its own."""

from jaxgate._io.storage import Location
from jaxgate.interop import write_safetensors
from jaxgate.runs.stored_run import StoredRun


def export_run(run: StoredRun, out: Location, seed: int) -> None:
    """Writes the seed's best variables to the safetensors file `out`, with what is needed to use them."""
    model = run.config.model
    description = {
        "model": model.model_dump(mode="json", exclude_defaults=True) | {"name": model.name},
        "preprocessing": run.preprocessing.model_dump(mode="json", exclude={"class_names"}),
        "class_names": run.preprocessing.class_names,
        "seed": seed,
    }
    write_safetensors(out, run.variables(seed), description)
