"""What the commands that use a stored run share: naming the run, and reading images for it."""

from argparse import ArgumentParser
from pathlib import Path

from jaxgate.config import DataConfig
from jaxgate.config.validation import validate
from jaxgate.data import Split
from jaxgate.data.formats.folders import encoded_files, image_files
from jaxgate.data.loading import load_unlabelled
from jaxgate.errors import InputError
from jaxgate.runs import StoredRun


def add_run_arguments(parser: ArgumentParser) -> None:
    """Adds the run's folder and `--seed`."""
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--seed", type=int, help="default: the run's first seed, or for eval all")


def find_images(names: list[str]) -> list[Path]:
    """The files that are named, and the image files in the folders that are named."""
    files = []
    for path in map(Path, names):
        found = image_files(path) if path.is_dir() else [path]
        if not found or not found[0].is_file():
            raise InputError(f"{path} is not an image file, or a folder that holds some")
        files += found
    return files


def as_input(run: StoredRun, files: list[Path], value_range: list[float] | None = None) -> Split:
    """The files as images of the run's shape, on its scale. Each is decoded when it is asked for."""
    shape = run.preprocessing.image_shape
    if shape[2] not in (1, 3):
        raise InputError(f"{run.folder} takes {shape[2]} channels, which image files cannot supply")
    where = str(files[0]) if len(files) == 1 else "the input"
    config = validate(DataConfig, {"source": where, "value_range": value_range})
    return load_unlabelled(encoded_files(files), run.preprocessing, config)
