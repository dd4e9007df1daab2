"""`jaxgate train`."""

import statistics
from argparse import ArgumentParser, Namespace

from jaxgate._io.console import output, percent, print_table
from jaxgate.cli._jobs import add_job_arguments, output_folder, set_up_process
from jaxgate.config import load_config
from jaxgate.runs.shapes import SeedSummary


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    add_job_arguments(parser)


def _row(seed: SeedSummary) -> tuple[object, ...]:
    validation, test = percent(seed["validation_accuracy"]), percent(seed["test_accuracy"])
    return seed["seed"], seed["status"], seed["best_epoch"] or "-", validation, test, seed["test_examples"]


def _print_seeds(seeds: list[SeedSummary]) -> None:
    print_table(("seed", "status", "chosen epoch", "validation", "test", "test images"), map(_row, seeds))
    scores = [seed["test_accuracy"] for seed in seeds if seed["test_accuracy"] is not None]
    if len(scores) > 1:
        mean, spread = statistics.mean(scores), 100 * statistics.stdev(scores)
        output.print(
            f"Test accuracy {mean:.2%}, sd {spread:.2f} points, over {len(scores)} of {len(seeds)} seeds"
        )


def run(arguments: Namespace) -> None:
    """Trains the config, and prints each seed's result."""
    config, out = load_config(arguments.config, arguments.overrides), output_folder(arguments)
    prints = set_up_process(arguments)
    from jaxgate.training import train

    results = train(config, out, accept_code_change=arguments.accept_code_change)
    if prints:
        _print_seeds(results["seeds"])
        output.print(f"Saved in {out}")
