"""One seed's checkpoints: Orbax arrays, and a manifest that vouches for them.

    seeds/<seed>/step_<step>/arrays/         written by Orbax
    seeds/<seed>/step_<step>/manifest.json   written last: each file's SHA-256, and the seed's record

Orbax restores a flipped bit silently, so nothing is restored until its manifest matches.
"""

import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from hashlib import file_digest
from typing import Any

import jax
from etils import epath
from flax import serialization, traverse_util

from jaxgate.errors import InputError, RunError
from jaxgate._io.storage import FORMAT, digest, is_remote, read_record, write_json
from jaxgate.devices import hosts

log = logging.getLogger(__name__)


class Damaged(InputError):
    pass


def _orbax() -> Any:
    from orbax.checkpoint import v1  # takes seconds to import, which a refused config should not wait for

    return v1


def _files(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, epath.Path]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry


def _checksum(path: epath.Path, flush: bool = False) -> str:
    with path.open("rb") as file:
        if flush and not is_remote(path):
            os.fsync(file.fileno())
        return file_digest(file, "sha256").hexdigest()


def verified_record(checkpoint: epath.Path) -> dict[str, Any]:
    """The seed's record, if every byte of the checkpoint is as it was written."""
    try:
        manifest = read_record(checkpoint / "manifest.json")
    except InputError as error:  # run.json has already vouched for the format
        raise Damaged(f"the checkpoint {checkpoint} is damaged: its manifest is unreadable") from error
    if manifest.pop("checksum", None) != digest(manifest):
        raise Damaged(f"the checkpoint {checkpoint} is damaged: its manifest fails its checksum")
    for name, checksum in manifest["files"].items():
        path = checkpoint / "arrays" / name
        if not path.exists() or _checksum(path) != checksum:
            raise Damaged(f"the checkpoint {checkpoint} is damaged: {name} is missing or fails its checksum")
    return manifest["record"]


def _to_plain(tree: Any) -> dict[str, Any]:
    """Nested dicts with no empty node, which every Orbax release stores in the same way."""
    return traverse_util.unflatten_dict(traverse_util.flatten_dict(serialization.to_state_dict(tree)))


def restore_into(template: Any, stored: dict[str, Any]) -> Any:
    """`stored` in the structure of `template`. Shapes and types must match, as Orbax would cast silently."""
    wanted = traverse_util.flatten_dict(serialization.to_state_dict(template), keep_empty_nodes=True)
    found = traverse_util.flatten_dict(stored)
    for path, leaf in wanted.items():
        if leaf is not traverse_util.empty_node:
            array = found.pop(path, None)
            if array is None or (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
                raise InputError(
                    f"the checkpoint does not fit the model at {'/'.join(path)}; has its code changed?"
                )
            wanted[path] = array
    if found:
        raise InputError(f"the checkpoint holds {'/'.join(next(iter(found)))}, which the model lacks")
    return serialization.from_state_dict(template, traverse_util.unflatten_dict(wanted))


class SeedCheckpoints:
    def __init__(self, run_folder: epath.Path, seed: int) -> None:
        self.folder = run_folder / "seeds" / str(seed)

    def path(self, step: int) -> epath.Path:
        return self.folder / f"step_{step:09d}"

    def _all(self) -> list[epath.Path]:
        entries = self.folder.iterdir() if self.folder.exists() else ()
        return sorted(entry for entry in entries if re.fullmatch(r"step_\d+", entry.name))

    def complete(self) -> list[epath.Path]:
        """Oldest first. A save that was cut short has no manifest."""
        return [path for path in self._all() if (path / "manifest.json").exists()]

    def recover(self) -> dict[str, Any] | None:
        """The record of the newest sound checkpoint. Damaged ones are named and set aside."""
        for path in reversed(self._all()):
            if not (path / "manifest.json").exists():
                log.warning("Ignoring %s, a save that was cut short", path)
                path.rmtree()
                continue
            try:
                return verified_record(path)
            except Damaged as error:
                log.warning("Warning: %s. Going back to the one before it, or else to the start", error)
                if is_remote(path):  # an object store cannot rename a folder
                    path.rmtree()
                else:
                    path.rename(self.folder / f"damaged_{path.name}_{uuid.uuid4().hex[:6]}")
        return None

    def load(self, step: int) -> dict[str, Any]:
        return _orbax().load(self.path(step) / "arrays")

    def save(self, arrays: dict[str, Any], record: dict[str, Any], keep: int) -> None:
        """Every process calls this. Older checkpoints go only once the new one is whole."""
        path = self.path(record["step"])
        try:
            _orbax().save(path / "arrays", _to_plain(arrays))
        except Exception as error:  # TensorStore reports a full disk as ValueError, among others
            if hosts.is_lost_peer(error):
                raise
            if jax.process_count() == 1:
                with suppress(OSError):
                    path.rmtree()
            cause = re.sub(r" \[\w[\w ]*=.*", "", str(error), flags=re.DOTALL)
            raise RunError(
                f"cannot save {path}: {cause}. Earlier checkpoints are intact; free some space if the disk "
                "is full, and repeat the command"
            ) from error
        hosts.on_primary(lambda: self._commit(path, record, keep))

    def _commit(self, path: epath.Path, record: dict[str, Any], keep: int) -> None:
        files = {name: _checksum(file, flush=True) for name, file in _files(path / "arrays")}
        manifest = {"format": FORMAT, "files": files, "record": record}
        write_json(path / "manifest.json", manifest | {"checksum": digest(manifest)})
        for old in self.complete()[:-keep]:
            (old / "manifest.json").unlink()  # first, so that a kill leaves no damaged-looking remnant
            old.rmtree()
