"""`jaxgate train` and `jaxgate study`."""

import logging
import statistics
from argparse import Namespace
from pathlib import Path

from jaxgate._io.console import output, print_table
from jaxgate.config.files import load_config


def _start(arguments: Namespace) -> tuple[str, bool]:
    """Sets the process up. Returns the output folder, and whether this process is the one that prints."""
    from jaxgate.devices import (
        hosts,
        runtime,  # after the config is read, so that a typo does not wait for JAX
    )

    runtime.keep_freed_memory()
    hosts.initialize(
        arguments.coordinator,
        arguments.num_processes,
        arguments.process_id,
        detect=arguments.distributed,
        peer_timeout=arguments.peer_timeout,
    )
    runtime.cache_compilations()
    if not hosts.is_primary():
        logging.getLogger("jaxgate").setLevel(logging.ERROR)
    return arguments.out or f"runs/{Path(arguments.config).stem}", hosts.is_primary()


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


def train(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    out, prints = _start(arguments)
    from jaxgate import training

    seeds = training.train(config, out)["seeds"]
    if not prints:
        return
    print_table(
        ("seed", "status", "chosen epoch", "validation", "test", "test images"),
        [
            (
                *(seed["seed"], seed["status"], seed["best_epoch"] or "-"),
                *(
                    percent(seed["validation_accuracy"]),
                    percent(seed["test_accuracy"]),
                    seed["test_examples"],
                ),
            )
            for seed in seeds
        ],
    )
    scores = [seed["test_accuracy"] for seed in seeds if seed["test_accuracy"] is not None]
    if len(scores) > 1:
        mean, spread = statistics.mean(scores), 100 * statistics.stdev(scores)
        output.print(
            f"Test accuracy {mean:.2%}, sd {spread:.2f} points, over {len(scores)} of {len(seeds)} seeds"
        )
    output.print(f"Saved in {out}")


def study(arguments: Namespace) -> None:
    from jaxgate.cli.browse import print_results
    from jaxgate.study.plan import load_study

    plan = load_study(arguments.config, arguments.overrides)
    out, prints = _start(arguments)
    from jaxgate.study import dry_run, run_study

    if arguments.dry_run:
        estimate = dry_run(plan)
        if prints:
            print_table(*estimate.table())
            output.print(estimate.summary())
        return
    results = run_study(plan, out)
    if prints:
        print_results(results, out)
