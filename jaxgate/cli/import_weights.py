"""`jaxgate import`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from jaxgate._io.console import output
from jaxgate.config.files import read_text
from jaxgate.errors import InputError
from jaxgate.runs import import_run


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument(
        "source", metavar="SOURCE", help=".pth, .th, .safetensors, .npz or a Hugging Face name"
    )
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as data.mean=[...]"
    )
    parser.add_argument("--out", metavar="DIR", required=True)
    parser.add_argument("--classes", metavar="FILE", help="class names, one to a line")


def _read_class_names(file: str) -> list[str]:
    if not Path(file).is_file():
        raise InputError(f"--classes: {file} is not a file")
    return [line.strip() for line in read_text(Path(file)).splitlines() if line.strip()]


def run(arguments: Namespace) -> None:
    """Stores the weights as a run, and says how its images will be prepared."""
    class_names = _read_class_names(arguments.classes) if arguments.classes else None
    stored = import_run(arguments.source, arguments.out, arguments.overrides, class_names)
    known = stored.preprocessing
    output.print(
        f"Imported a {stored.config.model.name} with {len(known.class_names)} classes into {arguments.out}"
    )
    output.print(
        f"It will be fed {known.image_shape} images with mean {known.mean} and std {known.std}. "
        "If it was trained otherwise, import it with data.image_size, data.mean and data.std."
    )
