"""What a run remembers of the user's code: plain hashes of files and values, and a copy of the source.

No hash sees all that a score depends on. A study runs its arms in blocks by seed for what these miss.
"""

import ast
import dataclasses
import dis
import glob
import hashlib
import inspect
import linecache
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import TypedDict

import numpy as np
from etils import epath

from jaxgate._io.storage import Location, digest, file_name, timestamp, write_if_changed
from jaxgate._types import Json
from jaxgate.errors import InputError

# A run records the versions of these. `optax:lion` is therefore a name, and not code to be read.
_FRAMEWORKS = frozenset(("jaxgate", "jax", "jaxlib", "flax", "optax", "chex", "numpy"))
_LIBRARY_FOLDERS = frozenset(("site-packages", "dist-packages"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, os.PathLike)
_MOST_DEPTH = 8
_NAMES_SHOWN = 4
CONSENT = "--accept-code-change (in Python, accept_code_change=True)"

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """The code behind one value.

    Attributes:
      value: a hash of its name, of what it was given or has closed over, and of the constants that it reads.
      sources: the text of the module that defines it, and of each own module that this imports.
      files: by path, a hash of each further file that it depends on.
      imports: the other top-level packages that those modules import.
    """

    value: str = ""
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    imports: frozenset[str] = frozenset()

    def libraries(self) -> dict[str, str]:
        """The versions of the installed ones among its imports."""
        return {name: version for package in sorted(self.imports) for name, version in _versions_of(package)}


Code = dict[str, Fingerprint]
"""By config key, the fingerprint of each part that holds code of the user's."""


class CodeChange(TypedDict):
    """A change to the user's code that was accepted while a run was under way."""

    date: str
    changed: list[str]  # modules, files and config keys
    seeds_before: list[int]  # the seeds that had begun under the earlier code
    earlier_sources: dict[str, str]  # by module, the copy of its earlier source within the run's folder


class CodeRecord(TypedDict, total=False):
    """What a run knows of the user's code. What it did not record cannot count as changed."""

    values: dict[str, str]  # by config key
    files: dict[str, str]
    sources: dict[
        str, str
    ]  # by module, the copy of its source within the run's folder. Its path has its hash
    code_changes: list[CodeChange]


_distributions = cache(metadata.packages_distributions)


@cache
def _versions_of(package: str) -> list[tuple[str, str]]:
    return [(name, metadata.version(name)) for name in _distributions().get(package, ())]


def _file_of(module: str) -> str | None:
    """Its Python source, found without importing it."""
    if module in sys.modules:
        file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    else:
        file, path = None, None
        for part in module.split("."):
            if path == [] or (spec := PathFinder.find_spec(part, path)) is None:
                return None
            file, path = spec.origin, list(spec.submodule_search_locations or ())
    return file if isinstance(file, str) and file.endswith(".py") else None


def _is_known(module: str) -> bool:
    return (package := module.partition(".")[0]) in _FRAMEWORKS or package in sys.stdlib_module_names


def is_own(module: str) -> bool:
    """Whether a module is a file of the user's, and not installed as a library."""
    file = None if _is_known(module) else _file_of(module)
    return file is not None and _LIBRARY_FOLDERS.isdisjoint(file.split(os.sep))


@lru_cache(maxsize=256)
def _imports(text: str, package: str) -> frozenset[str]:
    """All that may be a module among what the text imports, anywhere, with the packages above."""
    names = []
    with suppress(SyntaxError, ImportError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
    return frozenset(name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _bytecode(code: CodeType) -> str:
    return str(
        [(step.opname, step.argval) for step in _instructions(code) if not inspect.iscode(step.argval)]
    )


def _constants_read(met: list[Json]) -> dict[str, object]:
    """The plain variables and script's arguments that the user's functions read. Adds callees to `met`."""
    read, assigned, attributes = {}, set(), set()
    for function in met:
        module = function.__module__ if isinstance(function, FunctionType) else None
        for step in (
            _instructions(function.__code__) if module == "__main__" or is_own(module or "sys") else ()
        ):
            name = step.argval
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):  # such as a counter
                assigned.add(name)
            elif step.opname == "LOAD_ATTR":
                attributes.add(name)
            elif step.opname == "LOAD_GLOBAL" and name in function.__globals__ and not name.startswith("__"):
                read[module, name] = used = function.__globals__[name]
                if isinstance(used, FunctionType | type):
                    describe(used, met)
    for (module, name), used in list(read.items()):
        if isinstance(used, Namespace):
            read |= {
                (f"{module}.{name}", key): value for key, value in vars(used).items() if key in attributes
            }
    kept = (*_PLAIN, ModuleType)
    return {
        f"{module}:{name}": each
        for (module, name), each in read.items()
        if isinstance(each, kept) and name not in assigned
    }


def describe(value: Json, met: list[Json] | None = None, depth: int = 0) -> str:
    """Tells values apart, in any process. Each function and class on the way is added to `met`."""
    met = [] if met is None else met

    def inner(*parts: object) -> str:
        return f"({', '.join(describe(part, met, depth + 1) for part in parts)})"

    if isinstance(value, _PLAIN):
        return repr(value)
    if depth > _MOST_DEPTH:
        return "..."
    if isinstance(value, partial):
        return inner(value.func, value.args, value.keywords)
    if isinstance(value, list | tuple):
        return inner(*value)
    if isinstance(value, Mapping | set | frozenset):
        return str(sorted(map(inner, value.items() if isinstance(value, Mapping) else value)))
    if inspect.ismethod(value):
        return inner(value.__self__, value.__func__)
    if not isinstance(value, type) and hasattr(type(value), "__array__"):
        with suppress(TypeError, ValueError, RuntimeError):  # such as a random key, or a tensor on a GPU
            array = np.asarray(value)
            return inner(
                array.shape,
                array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).hexdigest(),
            )
    value = inspect.unwrap(value) if callable(value) and not isinstance(value, type) else value
    if not hasattr(value, "__qualname__"):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        held = {field.name: getattr(value, field.name, None) for field in fields} or getattr(
            value, "__dict__", {}
        )
        return inner(type(value), {name: each for name, each in held.items() if isinstance(each, _PLAIN)})
    name = f"{getattr(value, '__module__', None)}:{value.__qualname__}"
    if any(value is other for other in met):
        return name
    met.append(value)
    if isinstance(value, FunctionType):
        # A list or a dict that it closes over is often its own log, so only what cannot change counts.
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        fixed = [
            each
            for each in cells
            if isinstance(each, (*_PLAIN, tuple)) or callable(each) or hasattr(each, "__array__")
        ]
        body = _bytecode(value.__code__) if value.__name__ == "<lambda>" else ""  # its name tells nothing
        return name + inner(value.__defaults__, value.__kwdefaults__, fixed) + body
    if isinstance(value, type) and not _is_known(value.__module__):
        methods = [inspect.unwrap(each) for each in vars(value).values() if isinstance(each, FunctionType)]
        return name + inner(
            value.__bases__,
            [each for each in methods if each.__globals__.get("__name__") == value.__module__],
        )
    return name


def fingerprint(value: object) -> Fingerprint:
    """Of a class, a function, or any container of them and of plain values."""
    met: list[Json] = []
    described = describe(value, met)
    read = _constants_read(met)
    imports = {each.__name__ for each in read.values() if inspect.ismodule(each)}
    described += describe({name: each for name, each in read.items() if not inspect.ismodule(each)})
    sources: dict[str, str] = {}
    if _file_of("__main__") is None:  # a notebook, whose source is the cells that define its functions
        codes = [
            each.__code__ for each in met if isinstance(each, FunctionType) and each.__module__ == "__main__"
        ]
        cells = ("".join(linecache.getlines(code.co_filename)) or _bytecode(code) for code in codes)
        sources |= {"__main__": "\n\n".join(dict.fromkeys(cells))} if codes else {}

    # A part's own module counts even where it is installed.
    defining = {getattr(each, "__module__", None) or "builtins" for each in met}
    waiting = sorted({module for module in defining if not _is_known(module)} | set(filter(is_own, imports)))
    for module in waiting:
        if module not in sources and (file := _file_of(module)):
            linecache.checkcache(file)
            sources[module] = "".join(linecache.getlines(file))
            if is_own(module):
                package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
                imported = _imports(sources[module], package)
                imports |= imported
                waiting += sorted(filter(is_own, imported))
    packages = (
        {module.partition(".")[0] for module in imports | defining} - sys.stdlib_module_names - {"jaxgate"}
    )
    return Fingerprint(digest(described)[:16], sources, imports=frozenset(packages))


class Watched:
    """Files whose change stops a study: those that match the patterns, and some that are named."""

    def __init__(self, patterns: list[str], named: Collection[str], ignore: Location) -> None:
        self._patterns, self._named, self._ignore = patterns, set(named), Path(ignore).resolve()
        self._seen: dict[
            str, tuple[tuple[int, int], str]
        ] = {}  # a file is read again only if its stat changes
        for pattern in patterns:
            if not self._matches(pattern):
                raise InputError(f"trial.watch: no file matches {pattern!r}")
        self._at_the_start = self._hashes()

    def _matches(self, pattern: str) -> list[str]:
        found = glob.glob(
            os.path.expanduser(f"{pattern}/**" if os.path.isdir(pattern) else pattern), recursive=True
        )
        files = (name for name in found if os.path.isfile(name) and "__pycache__" not in name)
        return [name for name in files if self._ignore not in Path(name).resolve().parents]

    def _hashes(self) -> dict[str, str]:
        hashes = {}
        for name in sorted(self._named.union(*map(self._matches, self._patterns))):
            with suppress(FileNotFoundError), open(name, "rb") as file:
                stat = os.fstat(file.fileno())
                if self._seen.get(name, (None,))[0] != (mark := (stat.st_size, stat.st_mtime_ns)):
                    self._seen[name] = mark, hashlib.file_digest(file, "sha256").hexdigest()[:16]
                hashes[name] = self._seen[name][1]
        return hashes

    def code(self, without: Collection[str] = ()) -> Code:
        """The files as they were at the start."""
        files = {name: value for name, value in self._at_the_start.items() if name not in without}
        return {"watched": Fingerprint(files=files)} if files else {}

    def refuse_changes(self) -> None:
        """Raises InputError if any has changed since the start."""
        if changed := _differing(self._at_the_start, self._hashes()):
            raise InputError(
                f"{describe_changes(changed)} while the study was running, so the last trial was not kept. "
                f"Undo that and repeat the command, or add {CONSENT} if it cannot affect the results. What "
                "a trial writes belongs in its own folder"
            )


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _copy_of(module: str, text: str) -> str:
    return f"code/{digest(text)[:8]}/{file_name(module)}.py"


def _texts(code: Code) -> dict[str, str]:
    texts: dict[str, dict[str, None]] = {}
    for part in code.values():
        for module, text in part.sources.items():
            texts.setdefault(module, {})[text] = None
    return {module: "\n\n".join(pieces) for module, pieces in texts.items()}


def _as_record(code: Code) -> CodeRecord:
    return CodeRecord(
        values={key: part.value for key, part in code.items() if part.value},
        files={name: value for part in code.values() for name, value in part.files.items()},
        sources={module: _copy_of(module, text) for module, text in _texts(code).items()},
    )


def changes_in(stored: CodeRecord, code: Code) -> list[str]:
    """The modules, files and config keys that are not as the run recorded them."""
    now = _as_record(code)
    changed = _differing(stored.get("files", now["files"]), now["files"])
    for old, new in ((stored.get("sources", {}), now["sources"]), (stored.get("values", {}), now["values"])):
        changed += [name for name in _differing(old, new) if name in old and name in new]
    return changed


def describe_changes(changed: list[str]) -> str:
    """Such as "the code has changed (my_layers, model.attention)"."""
    more = f", and {len(changed) - _NAMES_SHOWN} more" * (len(changed) > _NAMES_SHOWN)
    return f"the code has changed ({', '.join(changed[:_NAMES_SHOWN])}{more})"


def change_warnings(stored: CodeRecord) -> list[str]:
    """A sentence for each change that was accepted."""
    return [
        f"{describe_changes(change['changed'])} since it began the seeds {change['seeds_before']}."
        for change in stored.get("code_changes", [])
    ]


def refuse_changes(folder: epath.Path, stored: CodeRecord, code: Code) -> None:
    """Raises InputError if `code` is not the code that made the results in `folder`."""
    if changed := changes_in(stored, code):
        raise InputError(
            f"{describe_changes(changed)} since {folder} was started, so new results cannot be pooled with "
            "its old ones. Restore the code (a copy of its modules is in that folder, under code/), or "
            f"choose another --out. If the change cannot affect the results, {CONSENT} goes on and records "
            "it"
        )


def record_code(folder: epath.Path, stored: CodeRecord, code: Code, seeds_begun: list[int]) -> CodeRecord:
    """Copies the source into a run. Returns its new record, with any change since `seeds_begun`."""
    changed, accepted = changes_in(stored, code), list(stored.get("code_changes", []))
    if changed and seeds_begun:
        log.warning("Warning: %s. %s goes on, with that on its record", describe_changes(changed), folder)
        earlier = stored.get("sources", {})
        accepted.append(
            CodeChange(date=timestamp(), changed=changed, seeds_before=seeds_begun, earlier_sources=earlier)
        )
    for module, text in _texts(code).items():
        write_if_changed(folder / _copy_of(module, text), text)
    return _as_record(code) | {"code_changes": accepted}
