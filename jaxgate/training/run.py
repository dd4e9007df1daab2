"""A run from start to finish: claim the folder, pick up each seed, train what remains."""

import logging
from typing import Any

import numpy as np
from etils import epath

from jaxgate._io.storage import Location, as_path
from jaxgate.config import Config
from jaxgate.data import Dataset, load_dataset
from jaxgate.devices import hosts, signals
from jaxgate.devices.mesh import Layout
from jaxgate.errors import InputError, Interrupted, require
from jaxgate.runs import records
from jaxgate.runs.checkpoints import SeedCheckpoints, restore_into
from jaxgate.runs.records import SeedRecord
from jaxgate.runs.tensorboard import TensorBoardLog
from jaxgate.training import pretrained
from jaxgate.training.loop import Loop, Seed
from jaxgate.training.program import Program, empty_totals, program_for
from jaxgate.training.progress import ProgressView

log = logging.getLogger(__name__)


def check_run(config: Config, dataset: Dataset) -> tuple[Program, Layout, Any]:
    """Refuses whatever would fail later, before anything is compiled or written.

    Returns the program, its layout, and the function that applies pretrained weights, if any.
    """
    program = program_for(config, dataset)
    if config.data.stream:
        require("grain", "stream", "data.stream")
    if config.log.tensorboard:
        require("tensorboardX", "tensorboard", "log.tensorboard")
    probes = config.probes
    if probes.noise and max(*probes.noise_batch_sizes, probes.noise_examples) > len(dataset.train):
        raise InputError(f"the noise probe needs more than the {len(dataset.train)} training images")
    return (
        program,
        program.layout(config),
        pretrained.make_starter(config, program.model, dataset.preprocessing),
    )


def _claim_and_recover(folder: epath.Path, config: Config, dataset: Dataset) -> list[dict[str, Any]]:
    records.claim(folder, config, dataset.preprocessing, dataset.describe() | pretrained.identify(config))
    every_seed = records.read_description(folder)["config"]["seeds"]
    return [SeedCheckpoints(folder, seed).recover() or {"seed": seed} for seed in every_seed]


def _restore(folder: epath.Path, record: SeedRecord, program: Program) -> Seed:
    log.info("Resuming seed %d from step %d", record.seed, record.step)
    stored = SeedCheckpoints(folder, record.seed).load(record.step)
    best = restore_into(program.variable_shapes, stored["best"]) if "best" in stored else None
    state = restore_into(program.state_shapes, stored["state"])
    return Seed(record, state, restore_into(empty_totals(), stored["totals"]), best)


def _start(
    fresh: list[SeedRecord], config: Config, program: Program, layout: Layout, starter: Any
) -> list[Seed]:
    states = program.initial_states([record.seed for record in fresh], config.optimizer.learning_rate, layout)
    if starter is not None:
        states = [state.with_variables(starter(state.variables)) for state in states]
    return [Seed(record, state, empty_totals()) for record, state in zip(fresh, states, strict=True)]


def train(
    config: Config, out: Location, dataset: Dataset | None = None, *, label: str = ""
) -> dict[str, Any]:
    """Trains `config.seeds` in the folder `out`, resuming what is there, and returns results.json's content.

    `dataset` replaces what `config.data` would load. Without a test split, none is scored.
    """
    config = pretrained.inherit(config)
    dataset = dataset or load_dataset(config.data)
    program, layout, starter = check_run(config, dataset)
    folder = as_path(out)
    with signals.deferred(), hosts.primary_holds(folder):
        known = [
            SeedRecord(**r) for r in hosts.on_primary(lambda: _claim_and_recover(folder, config, dataset))
        ]
        board = TensorBoardLog(folder) if config.log.tensorboard else None

        def write_files() -> dict[str, Any]:
            if board is not None:
                board.write(known)
            return records.publish(folder, known, config.train.batch_size, program.parameters)

        def publish() -> dict[str, Any]:
            return hosts.on_primary(write_files)

        results = publish()
        pending = [record for record in known if record.seed in config.seeds and record.status == "running"]
        if not pending:
            return results
        total = len(config.seeds) * program.total_steps
        done = total - sum(program.total_steps - record.step for record in pending)
        with ProgressView(label or config.model.name, total) as view:
            loop = Loop(config, dataset, program, layout, folder, view, publish, done)
            for start in range(0, len(pending), layout.lanes):
                if stop_signal := int(hosts.share(np.array([signals.pending()])).max()):
                    raise Interrupted(stop_signal)
                group = pending[start : start + layout.lanes]
                fresh = _start(
                    [record for record in group if not record.step], config, program, layout, starter
                )
                loop.finish(fresh + [_restore(folder, record, program) for record in group if record.step])
        return publish()
