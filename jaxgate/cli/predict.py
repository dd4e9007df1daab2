"""`jaxgate predict`."""

import json
from argparse import ArgumentParser, Namespace

import numpy as np

from jaxgate._io.console import print_table
from jaxgate._kernels.dispatch import fast_paths
from jaxgate.cli._stored import add_run_arguments, as_input, find_images
from jaxgate.devices import runtime
from jaxgate.errors import InputError
from jaxgate.runs import open_run

_BATCH_SIZE = 32


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    add_run_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="files or folders")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="classes to show for each image")
    parser.add_argument(
        "--value-range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="for files that are not 8-bit (default: the run's)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    """Prints the likeliest classes of each image."""
    if arguments.top < 1:
        raise InputError("--top must be at least 1")
    stored = open_run(arguments.run)
    files = find_images(arguments.images)
    runtime.cache_compilations()
    images = as_input(stored, files, arguments.value_range)
    variables = stored.variables(arguments.seed)
    class_names = stored.preprocessing.class_names

    rows = []
    for start in range(0, len(files), _BATCH_SIZE):
        indices = np.arange(start, min(start + _BATCH_SIZE, len(files)))
        with fast_paths(stored.config.train.fast_paths):
            probabilities = np.asarray(stored.probabilities(variables, images.images(indices)))
        for index, chances in zip(indices, probabilities, strict=True):
            if not np.isfinite(chances).all():
                raise InputError(f"{stored.folder} puts out NaN for {files[index]}: its weights are unsound")
            for label in np.argsort(-chances)[: arguments.top]:
                rows.append((str(files[index]), class_names[label], float(chances[label])))

    header = ("image", "class", "probability")
    if arguments.json:
        print(json.dumps([dict(zip(header, row, strict=True)) for row in rows], indent=1))
    else:
        print_table(header, [(file, name, f"{chance:.3f}") for file, name, chance in rows])
