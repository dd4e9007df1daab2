"""Saves and restores one seed's arrays, through Orbax."""

import logging
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import jax
from etils import epath
from flax import serialization, traverse_util

from jaxgate._io.storage import Damaged, is_remote
from jaxgate._types import PyTree
from jaxgate.errors import InputError, RunError
from jaxgate.runs.records import SeedFiles, SeedRecord, has_arrays, verified_record, write_manifest

log = logging.getLogger(__name__)


# Checkpoints hold host arrays, so a process can save or load one alone. Unless Orbax is told so, it waits for
# the others. It takes seconds to import, which a refused config should not wait for.


def _save_alone(path: epath.Path, tree: PyTree) -> None:
    """Through Orbax's older interface, since v1's `save` talks to every process whatever it is told."""
    import orbax.checkpoint as orbax

    alone = orbax.options.MultiprocessingOptions(active_processes={0})
    handler = orbax.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=alone)
    with orbax.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(path, tree)


def _load_alone(path: epath.Path) -> PyTree:
    from orbax.checkpoint import v1 as orbax  # which reads what either interface has written

    alone = orbax.Context()
    alone.multiprocessing.primary_host = jax.process_index()
    alone.multiprocessing.active_processes = {jax.process_index()}
    with alone:
        return orbax.load(path)


def _has_no_error(record: logging.LogRecord) -> bool:
    return record.levelno < logging.ERROR


@contextmanager
def _without_stray_tracebacks(checkpoint: epath.Path) -> Iterator[None]:
    """A failed save raises one error. This hides the copies of it that Orbax and TensorStore would print.

    Writes that were under way go on failing, as late as Python's exit. So after a failure the two hooks that
    hide them stay, and let every other report through.
    """
    report = sys.unraisablehook

    def report_others(failure: "sys.UnraisableHookArgs") -> None:
        if str(failure.exc_value) != "Event loop is closed":
            report(failure)

    def is_about_something_else(record: logging.LogRecord) -> bool:
        return not record.exc_info or f"{checkpoint.name}/arrays" not in str(record.exc_info[1])

    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    for logger in loggers:
        logger.addFilter(_has_no_error)
    sys.unraisablehook = report_others
    try:
        yield
        sys.unraisablehook = report
    except Exception:
        logging.getLogger("asyncio").addFilter(is_about_something_else)
        raise
    finally:
        for logger in loggers:
            logger.removeFilter(_has_no_error)


def restore_into(template: PyTree, stored: dict[str, PyTree]) -> PyTree:
    """`stored` in the structure of `template`. Shapes and types must match, as Orbax would cast silently."""
    wanted = traverse_util.flatten_dict(serialization.to_state_dict(template), keep_empty_nodes=True)
    found = traverse_util.flatten_dict(stored)
    for path, leaf in wanted.items():
        if leaf is traverse_util.empty_node:
            continue
        array = found.pop(path, None)
        if array is None or (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(
                f"the checkpoint does not fit the model at {'/'.join(path)}; has its code changed?"
            )
        wanted[path] = array
    if found:
        raise InputError(f"the checkpoint holds {'/'.join(next(iter(found)))}, which the model lacks")
    return serialization.from_state_dict(template, traverse_util.unflatten_dict(wanted))


class Recovery(NamedTuple):
    """The record of a seed's newest sound checkpoint, and whether a newer one was damaged."""

    record: SeedRecord | None
    met_damage: bool


class SeedCheckpoints:
    """One seed's checkpoints."""

    def __init__(self, run_folder: epath.Path, seed: int) -> None:
        self.folder = run_folder / "seeds" / str(seed)
        self._files = SeedFiles(run_folder, seed)

    def path(self, step: int) -> epath.Path:
        """The folder of the checkpoint after `step` steps."""
        return self.folder / f"step_{step:09d}"

    def complete(self) -> list[epath.Path]:
        """The checkpoints that were saved whole and still have their arrays, oldest first."""
        return [
            path
            for path in self._files.checkpoints()
            if (path / "manifest.json").exists() and has_arrays(path)
        ]

    def recover(self) -> Recovery:
        """Finds the newest sound checkpoint. Damaged ones are named and set aside."""
        met_damage = False
        for path in reversed(self._files.checkpoints()):
            if not (path / "manifest.json").exists():
                log.warning("Ignoring %s, a save that was cut short", path)
                path.rmtree()
            elif has_arrays(path):
                try:
                    return Recovery(verified_record(path), met_damage)
                except Damaged as error:
                    log.warning("Warning: %s. Going back to the one before it, or else to the start", error)
                    if is_remote(path):  # an object store cannot rename a folder
                        path.rmtree()
                    else:
                        path.rename(self.folder / f"damaged_{path.name}_{uuid.uuid4().hex[:6]}")
                    met_damage = True
        return Recovery(None, met_damage)

    def load(self, step: int) -> dict[str, PyTree]:
        """The arrays of the checkpoint at `step`, as nested dicts on the host."""
        return _load_alone(self.path(step) / "arrays")

    def save(self, arrays: dict[str, PyTree], record: SeedRecord, keep: int) -> None:
        """Saves trees of host arrays at `record.step`, and then deletes all but the `keep` newest."""
        path = self.path(record.step)
        # Nested dicts with no empty node, which every Orbax release stores in the same way.
        plain = traverse_util.unflatten_dict(traverse_util.flatten_dict(serialization.to_state_dict(arrays)))
        try:
            with _without_stray_tracebacks(path):
                _save_alone(path / "arrays", plain)
        except Exception as error:  # TensorStore reports a full disk as ValueError, among others
            with suppress(OSError):
                path.rmtree()
            without_details = re.sub(r" \[\w[\w ]*=.*", "", str(error), flags=re.DOTALL)
            cause = without_details.rpartition(": ")[2]  # such as "No space left on device"
            raise RunError(
                f"cannot save {path}: {cause}. Earlier checkpoints are intact; free some space if the disk "
                "is full, and repeat the command"
            ) from error
        write_manifest(path, record)
        for old in self.complete()[:-keep]:
            (old / "manifest.json").unlink()  # first, so that a kill leaves no damaged-looking remnant
            old.rmtree()
