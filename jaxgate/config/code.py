"""What a run remembers of the user's code: its fingerprint, a copy of its source, and accepted changes."""

import dataclasses
import logging
from functools import partial
from typing import TypedDict

from etils import epath

from jaxgate._io.storage import digest, file_name, timestamp, write_if_changed
from jaxgate._types import Json
from jaxgate.config.code_walk import CodeWalk, Definitions
from jaxgate.config.ownership import package_of
from jaxgate.errors import InputError

_NAMES_SHOWN = 4

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """The code behind one value.

    Attributes:
      definitions: a hash of each of the user's functions and constants that the value reaches.
      sources: by module, the text of the file or the notebook cells that define them.
    """

    definitions: Definitions
    sources: dict[str, str]

    @property
    def identity(self) -> str:
        """One hash, which tells two values apart within a process."""
        return digest({name: hashes["running"] for name, hashes in self.definitions.items()})


def fingerprint(value: object, label: str) -> Fingerprint:
    """Fingerprints `value`, with the user's code that it reaches.

    Args:
      value: a class, a function, or any container of them and of plain values.
      label: the name under which the value itself is listed, such as "model.attention".
    """
    walk = CodeWalk(_packages_that_define(value))
    walk.note_constant(label, value)
    definitions = {name: hashes for name, hashes in walk.definitions.items() if walk.counts(name)}
    sources = {module: "\n\n".join(texts) for module, texts in walk.texts.items()}
    return Fingerprint(definitions, sources)


def changed_definitions(before: Definitions, after: Definitions) -> list[str]:
    """The names of the definitions that differ, or that only one side has."""

    def same(name: str) -> bool:
        if name not in before or name not in after:
            return False
        old, new = before[name], after[name]
        if old["source"] and new["source"]:
            return old["source"] == new["source"]
        return old["running"] == new["running"]

    return sorted(name for name in before.keys() | after.keys() if not same(name))


def _packages_that_define(value: object) -> set[str]:
    """The package of a part is the user's own, even if it has been installed."""
    if isinstance(value, partial):
        return _packages_that_define(value.func)
    return {package_of(getattr(value, "__module__", None) or "builtins")}


Code = dict[str, Fingerprint]
"""By config key, the fingerprint of each part that holds code of the user's."""


class CodeChange(TypedDict):
    """A change to the user's code that was accepted while a run was under way."""

    date: str
    changed: list[str]  # definitions, each as "module:name"
    seeds_before: list[int]  # the seeds that had begun under the earlier code
    earlier_sources: dict[str, str]  # by module, the copy of its earlier source within the run's folder


class CodeRecord(TypedDict, total=False):
    """What a run knows of the user's code. Format 1 has none of these keys."""

    code: dict[str, Json]  # by config key, a hash of each definition that the part depends on
    sources: dict[str, str]  # by module, the copy of its source within the run's folder
    code_changes: list[CodeChange]


def changes_in(stored: CodeRecord, code: Code) -> list[str]:
    """The definitions, each as "module:name", that are not what the run recorded.

    A run in format 1 recorded none, so nothing in it counts as changed.
    """
    recorded = stored.get("code", {})
    changed: set[str] = set()
    for key in code.keys() & recorded.keys():
        changed.update(changed_definitions(recorded[key], code[key].definitions))
    # The part's own entry goes last: the others name a module.
    return sorted(changed, key=lambda name: (":" not in name, name))


def describe_changes(changed: list[str]) -> str:
    """Such as "the code in my_layers has changed (my_layers:Gate.__call__)"."""
    modules = sorted({name.partition(":")[0] for name in changed if ":" in name})
    where = f" in {', '.join(modules)}" if modules else ""
    more = f", and {len(changed) - _NAMES_SHOWN} more" if len(changed) > _NAMES_SHOWN else ""
    return f"the code{where} has changed ({', '.join(changed[:_NAMES_SHOWN])}{more})"


def refuse_changes(folder: epath.Path, stored: CodeRecord, code: Code) -> None:
    """Raises InputError if `code` is not the code that made the results in `folder`."""
    changed = changes_in(stored, code)
    if changed:
        raise InputError(
            f"{describe_changes(changed)} since {folder} was started, so new results cannot be pooled with "
            "its old ones. Restore the code (a copy is in that folder, under code/), or choose another "
            "--out. If the change cannot affect the results, --accept-code-change (in Python, "
            "accept_code_change=True) goes on and records it"
        )


def refuse_edits_since_the_start(at_the_start: Code, now: Code) -> None:
    """A worker imports the user's modules for itself, and they may have been edited while the study ran.

    Only functions are compared. A constant, such as a device, may differ between processes.
    """
    for key in at_the_start.keys() & now.keys():
        before, after = at_the_start[key].definitions, now[key].definitions
        in_both = before.keys() & after.keys()
        edited = [
            name
            for name in changed_definitions(before, after)
            if name in in_both and before[name]["source"] and after[name]["source"]
        ]
        if edited:
            raise InputError(f"{describe_changes(edited)} while the study was running; repeat the command")


def record_code(folder: epath.Path, stored: CodeRecord, code: Code, seeds_begun: list[int]) -> CodeRecord:
    """Copies the source into the run, and notes any change since the seeds that have begun.

    Args:
      folder: the run.
      stored: what it has recorded so far.
      code: the code that is about to run.
      seeds_begun: the seeds that have a result or a checkpoint.

    Returns:
      What the run's description should now say about its code.
    """
    changed = changes_in(stored, code)
    accepted = list(stored.get("code_changes", []))
    earlier_sources = stored.get("sources", {})
    has_sources = "sources" in stored and all((folder / path).exists() for path in earlier_sources.values())
    if "code" in stored and has_sources and not changed:
        return CodeRecord(code=stored["code"], sources=earlier_sources, code_changes=accepted)
    if changed and seeds_begun:
        log.warning("Warning: %s. %s goes on, with that on its record", describe_changes(changed), folder)
        accepted.append(
            CodeChange(
                date=timestamp(), changed=changed, seeds_before=seeds_begun, earlier_sources=earlier_sources
            )
        )
    definitions = {key: part.definitions for key, part in code.items()}
    return CodeRecord(code=definitions, sources=_copy_sources(folder, code), code_changes=accepted)


def _copy_sources(folder: epath.Path, code: Code) -> dict[str, str]:
    texts: dict[str, list[str]] = {}
    for part in code.values():
        for module, text in part.sources.items():
            if text not in texts.setdefault(module, []):
                texts[module].append(text)
    copies = {}
    for module, pieces in texts.items():
        text = "\n\n".join(pieces)
        copies[module] = f"code/{digest(text)[:8]}/{file_name(module)}.py"
        write_if_changed(folder / copies[module], text)
    return copies
