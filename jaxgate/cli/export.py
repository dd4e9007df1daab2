"""`jaxgate export`."""

from argparse import ArgumentParser, Namespace

from jaxgate._io.console import output
from jaxgate._io.storage import as_path
from jaxgate.cli._stored import add_run_arguments
from jaxgate.errors import InputError
from jaxgate.runs import export_run, open_run


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    add_run_arguments(parser)
    parser.add_argument("--out", metavar="FILE", required=True)


def run(arguments: Namespace) -> None:
    """Writes one seed of the run as safetensors."""
    stored, out = open_run(arguments.run), as_path(arguments.out)
    if out.is_dir():
        raise InputError(f"--out must name a file, and {arguments.out} is a folder")
    seed = stored.config.seeds[0] if arguments.seed is None else arguments.seed
    export_run(stored, out, seed)
    output.print(f"Wrote seed {seed} to {arguments.out}")
