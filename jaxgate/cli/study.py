"""`jaxgate study`."""

import os
from argparse import ArgumentParser, Namespace

from jaxgate._io.console import output, print_table
from jaxgate.cli._jobs import add_job_arguments, output_folder, set_up_process
from jaxgate.cli.report import add_gate, print_results
from jaxgate.errors import InputError
from jaxgate.study import dry_run, load_study
from jaxgate.study.runner import run_plan


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    add_job_arguments(parser)
    add_gate(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check every arm, and estimate the seeds, time and memory"
    )
    parser.add_argument(
        "--spread",
        type=float,
        metavar="SD",
        help="for --dry-run: the standard deviation of the metric between seeds, such as 0.002",
    )


def run(arguments: Namespace) -> int:
    """Runs the study and prints its verdicts, or estimates what it would take."""
    if arguments.spread is not None and not arguments.dry_run:
        raise InputError("--spread is for --dry-run")
    plan, out = load_study(arguments.config, arguments.overrides), output_folder(arguments)
    trains, in_workers = (
        plan.kind.name == "trainer",
        plan.executor != "local" or plan.file.workers not in (None, 1, "auto"),
    )
    if (arguments.distributed or (arguments.num_processes or 1) > 1) and (in_workers or not trains):
        raise InputError(
            "several processes train together, so they cannot have an objective, workers or Slurm"
        )
    if trains and in_workers:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPUs' memory is the workers'
    prints = set_up_process(arguments) if trains else True
    if arguments.dry_run:
        estimate = dry_run(plan, spread=arguments.spread)
        if prints:
            print_table(*estimate.table())
            output.print(estimate.summary())
        return 0
    results = run_plan(plan, out, arguments.accept_code_change, show_progress=prints)
    return print_results(results, out, arguments.require) if prints else 0
