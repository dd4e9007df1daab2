"""A run from start to finish: claim the folder, pick up each seed, train what remains."""

import logging
from dataclasses import asdict, dataclass, replace
from datetime import timedelta

import numpy as np
from etils import epath

from jaxgate._io import signals
from jaxgate._io.console import ProgressLine
from jaxgate._io.storage import Location, as_path
from jaxgate._types import Json
from jaxgate.config import Config
from jaxgate.config.components import no_effect
from jaxgate.data import Dataset, load_dataset
from jaxgate.data.summary import summarise, validation_warnings
from jaxgate.devices import hosts
from jaxgate.errors import Interrupted
from jaxgate.runs.claims import (
    GIVEN_IN_PYTHON,
    check_claim,
    claim,
    keep_index,
    keeps_muon_off_dense,
    training_fingerprints,
    without_dense,
)
from jaxgate.runs.ledger import Ledger
from jaxgate.runs.records import SeedRecord
from jaxgate.runs.shapes import Epoch, RunResults
from jaxgate.training import pretrained, sizes
from jaxgate.training.layouts import settle_layout
from jaxgate.training.loop import Loop, OnMetrics, Saver, Watcher
from jaxgate.training.preparing import PreparedRun, prepare_run

log = logging.getLogger(__name__)


@dataclass
class RunProgress:
    """Shows one run's progress on a line."""

    line: ProgressLine
    total_steps: int  # over all its seeds
    batch_size: int
    latest_epoch: str = ""

    def laid_out(self, description: str) -> None:
        log.info(description)

    def epoch_done(self, epoch: Epoch) -> None:
        self.latest_epoch = f", epoch {epoch['epoch']} loss {epoch['train_loss']:.3f}"
        if "validation_accuracy" in epoch:
            self.latest_epoch += f" validation {epoch['validation_accuracy']:.1%}"

    def stepped(self, steps_left: int, seconds_per_step: float) -> None:
        rate = self.batch_size / seconds_per_step
        time_left = timedelta(seconds=round(steps_left * seconds_per_step))
        share_done = 1 - steps_left / self.total_steps
        self.line.update(share_done, f"{rate:,.0f} images/s, {time_left} left{self.latest_epoch}")


def train(
    config: Config,
    out: Location,
    dataset: Dataset | None = None,
    *,
    label: str = "",
    accept_code_change: bool = False,
    on_metrics: OnMetrics | None = None,
) -> RunResults:
    """Trains each seed of a config, and resumes whatever is already in the folder.

    Args:
      config: the run's settings, as `jaxgate.config.load_config` returns them.
      out: the run's folder, which may be under gs://.
      dataset: replaces what `config.data` would load. Without a test split, none is scored.
      label: names the run in the progress display.
      accept_code_change: go on although a part of your own has been edited since the run was started. The
        change is noted in the run's record.
      on_metrics: gets each line of metrics.jsonl as a dict, when its epoch ends. Process 0 calls it, in the
        caller's thread. If it raises, the seeds are saved and the error is passed on.

    Returns:
      The content of results.json, which has "parameters", and under "seeds" the scores of each seed.

    Raises:
      InputError: for a bad config, or a folder that holds another run. No file has then been changed.
      RunError: if the machine fails, as on a full disk. The same call resumes.
    """
    config, folder = pretrained.inherit(config), as_path(out)
    if dataset is None:
        dataset = load_dataset(config.data, hosts.on_primary(lambda: training_fingerprints(folder)))
    else:  # the record names what was really read
        data = config.data.model_copy(update={"source": dataset.source or GIVEN_IN_PYTHON})
        config = config.model_copy(update={"data": data})
    run = prepare_run(config, dataset)
    run.check_devices()
    sizes.check_length(run)
    sizes.check_memory(run)
    # So that a folder which holds another run gets its one message, and no summary.
    hosts.on_primary(lambda: check_claim(folder, run.identity, accept_code_change))
    log.info("%s", summarise(dataset, dataset.source))
    for warning in (*validation_warnings(run.dataset), *map(no_effect, run.unused_keys)):
        log.warning("Warning: %s", warning)
    with ProgressLine(label or config.model.name, "compiling") as line:
        progress = RunProgress(line, len(run.seeds) * run.program.total_steps, run.batching.batch_size)
        return train_prepared(run, folder, progress, accept_code_change, on_metrics)


def train_prepared(
    run: PreparedRun,
    folder: epath.Path,
    watcher: Watcher,
    accept_code_change: bool,
    on_metrics: OnMetrics | None = None,
) -> RunResults:
    """`train`, for a run that has been prepared. `watcher` is told of its progress."""
    if hosts.on_primary(lambda: keeps_muon_off_dense(folder, run.identity.config)):
        config = without_dense(run.identity.config)
        program = prepare_run(config, run.dataset).program
        run = replace(run, program=program, identity=replace(run.identity, config=config))
    ledger = Ledger(folder, run.batching.batch_size, run.program.parameters, run.tensorboard)

    def claim_and_take_stock() -> list[dict[str, Json]]:
        every_seed = claim(folder, run.identity, accept_code_change)
        pending = ledger.open(every_seed, set(run.seeds))
        if pending and run.dataset.test is not None:  # a study's many tuning runs do without
            keep_index(folder, run.dataset.train)
        return [asdict(record) for record in pending]

    # Also checked before the lock is taken, since taking it writes a file.
    hosts.on_primary(lambda: check_claim(folder, run.identity, accept_code_change))
    with signals.deferred(), hosts.primary_holds(folder):
        pending = [SeedRecord(**fields) for fields in hosts.on_primary(claim_and_take_stock)]
        with Saver(folder, ledger, run.checkpoint.keep) as saver:

            def publish() -> RunResults:
                saver.finish()
                return hosts.on_primary(ledger.publish)

            try:
                if pending:
                    _train_in_groups(run, folder, saver, watcher, pending, on_metrics)
            except Interrupted:
                publish()
                raise
            results = publish()
        _stop_if_signalled()  # one that came after the last step must still stop a script's next run
        return results


def _stop_if_signalled() -> None:
    """Raises Interrupted in every process, if any has had a signal."""
    stop_signal = int(hosts.share(np.array([signals.pending()])).max())
    if stop_signal:
        raise Interrupted(stop_signal)


def _train_in_groups(
    run: PreparedRun,
    folder: epath.Path,
    saver: Saver,
    watcher: Watcher,
    pending: list[SeedRecord],
    on_metrics: OnMetrics | None,
) -> None:
    run, about_the_layout = settle_layout(run, folder)
    watcher.laid_out(about_the_layout)
    steps_left = sum(run.program.total_steps - record.step for record in pending)
    loop = Loop(run, saver, watcher, steps_left, on_metrics)
    for start in range(0, len(pending), run.layout.lanes):
        _stop_if_signalled()
        loop.finish(pending[start : start + run.layout.lanes])
