"""What a run remembers of the user's code: its fingerprint, a copy of its source, and accepted changes."""

import logging

from etils import epath

from jaxgate._io.storage import digest, file_name, timestamp, write_if_changed
from jaxgate.config.components import Code
from jaxgate.config.fingerprint import changed_definitions
from jaxgate.errors import InputError
from jaxgate.runs.shapes import CodeChange, CodeRecord

_NAMES_SHOWN = 4

log = logging.getLogger(__name__)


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
