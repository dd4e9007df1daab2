"""`jaxgate import` and `jaxgate export`."""

from argparse import Namespace
from pathlib import Path

from jaxgate._io.console import output
from jaxgate._io.storage import as_path
from jaxgate.config.files import read_text
from jaxgate.errors import InputError
from jaxgate.interop import write_safetensors
from jaxgate.training import import_run, open_run


def import_weights(arguments: Namespace) -> None:
    class_names = None
    if arguments.classes:
        if not Path(arguments.classes).is_file():
            raise InputError(f"--classes: {arguments.classes} is not a file")
        class_names = [
            line.strip() for line in read_text(Path(arguments.classes)).splitlines() if line.strip()
        ]
    run = import_run(arguments.source, arguments.out, arguments.overrides, class_names)
    known = run.preprocessing
    output.print(
        f"Imported a {run.config.model.name} with {len(known.class_names)} classes into {arguments.out}"
    )
    output.print(
        f"It will be fed {known.image_shape} images with mean {known.mean} and std {known.std}. "
        "If it was trained otherwise, import it with data.image_size, data.mean and data.std."
    )


def export(arguments: Namespace) -> None:
    run, out = open_run(arguments.run), as_path(arguments.out)
    if out.is_dir():
        raise InputError(f"--out must name a file, and {arguments.out} is a folder")
    seed = run.config.seeds[0] if arguments.seed is None else arguments.seed
    description = {
        "model": run.config.model.model_dump(mode="json", exclude_defaults=True)
        | {"name": run.config.model.name},
        "preprocessing": run.preprocessing.model_dump(mode="json", exclude={"class_names"}),
        "class_names": run.preprocessing.class_names,
        "seed": seed,
    }
    write_safetensors(out, run.variables(seed), description)
    output.print(f"Wrote seed {seed} to {arguments.out}")
