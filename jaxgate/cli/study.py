"""`jaxgate study`."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from jaxgate._io.console import output, print_table
from jaxgate._io.storage import as_path
from jaxgate.cli._jobs import add_job_arguments, output_folder, set_up_process
from jaxgate.cli.report import print_results
from jaxgate.errors import InputError
from jaxgate.study import dry_run, load_study
from jaxgate.study.runner import run_plan


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    add_job_arguments(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check every arm, and estimate the seeds, time and memory"
    )
    parser.add_argument(
        "--spread",
        type=float,
        metavar="SD",
        help="for --dry-run: the standard deviation of the metric between seeds, such as 0.002",
    )


def run(arguments: Namespace) -> None:
    """Runs the study and prints its verdicts, or estimates what it would take."""
    if arguments.spread is not None and not arguments.dry_run:
        raise InputError("--spread is for --dry-run")
    plan, out = load_study(arguments.config, arguments.overrides), output_folder(arguments)
    several_processes = arguments.distributed or (arguments.num_processes or 1) > 1
    if several_processes and plan.file.workers == "auto":
        plan = replace(plan, file=plan.file.model_copy(update={"workers": 1}))
    trains_here = plan.file.objective is None and plan.runs_in_this_process
    if several_processes and not trains_here:
        raise InputError(
            "several processes train together, so they cannot have an objective, workers or Slurm"
        )
    prints = set_up_process(arguments) if trains_here else True
    if plan.file.objective is None and not trains_here:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPUs' memory is the workers'
    if arguments.dry_run:
        estimate = dry_run(plan, spread=arguments.spread)
        if prints:
            print_table(*estimate.table())
            output.print(estimate.summary())
        return
    results = run_plan(plan, as_path(out), arguments.accept_code_change, progress=prints)
    if prints:
        print_results(results, out)
