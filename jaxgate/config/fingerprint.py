"""A fingerprint of the user's code: a part, and the functions and constants that it uses.

It follows the live objects, from the part outwards, and stops at libraries. Comments, docstrings and
formatting do not count, and neither does code in the same file that the part never reaches.
"""

import dataclasses
import enum
import inspect
import linecache
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from functools import partial
from hashlib import sha256
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TypedDict

import numpy as np
from pydantic import BaseModel

from jaxgate._io.storage import digest
from jaxgate.config.function_code import read_function
from jaxgate.config.ownership import import_if_own, is_own, package_of

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, enum.Enum)
_ADDED_BY_FLAX = ("parent", "name", "scope")


class Hashes(TypedDict):
    """One definition. `source` holds across versions of Python, and `running` where there is no source."""

    source: str | None
    running: str


Definitions = dict[str, Hashes]
"""By "module:name", each function and constant that a part depends on."""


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
    walk = _Walk(_packages_that_define(value))
    walk.note_constant(label, value)
    definitions = {
        name: hashes
        for name, hashes in walk.definitions.items()
        if walk.variable_of.get(name) not in walk.state_names
    }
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


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # the variable has not been assigned
            continue
    return values


def _behind_wrappers(member: object) -> object:
    """The function behind a property, a static method or one of Flax's wrappers."""
    while True:
        inner = None
        for name in ("fget", "__func__", "wrapped", "func"):
            if inspect.ismethoddescriptor(member) or inspect.isdatadescriptor(member):
                inner = inner or getattr(member, name, None)
        if inner is None:
            return member
        member = inner


def _describe_array(value: object) -> str:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # such as a random key, or a tensor on a GPU
        return repr(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"array({array.dtype}, {array.shape}, {sha256(content).hexdigest()})"


class _Walk:
    """Describes values as text, and notes each of the user's definitions that it meets on the way."""

    def __init__(self, own_packages: set[str]) -> None:
        self.definitions: Definitions = {}
        self.texts: dict[str, list[str]] = {}
        # Constants by the variable that holds them. One that the code itself changes is not a constant.
        self.variable_of: dict[str, str] = {}
        self.state_names: set[str] = set()
        self._own_packages = own_packages
        self._visited: dict[object, object] = {}  # holds the objects, so that no id is reused
        self._being_described: set[int] = set()

    def note_constant(self, name: str, value: object, variable: str = "") -> None:
        if not self._first_visit((name, id(value)), value):
            return
        name = self._reserve(name)
        self.variable_of[name] = variable
        self.definitions[name] = Hashes(source=None, running=digest(self.describe(value))[:16])

    def describe(self, value: object) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._being_described:
            return "itself"
        self._being_described.add(id(value))
        try:
            return self._describe_compound(value)
        finally:
            self._being_described.remove(id(value))

    def _describe_compound(self, value: object) -> str:
        if isinstance(value, ModuleType):
            return f"module {value.__name__}"
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, MethodType):
            return self.describe((value.__self__, value.__func__))
        if isinstance(value, partial):
            return self._describe_partial(value)
        if isinstance(value, os.PathLike):
            return repr(os.fspath(value))
        if isinstance(value, BaseModel):
            return self.describe((type(value), dict(value)))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, Mapping) and value is not os.environ:
            return str(sorted(self.describe(item) for item in value.items()))
        if hasattr(type(value), "__array__"):
            return _describe_array(value)
        return self._describe_object(value)

    def _describe_partial(self, bound: partial[object]) -> str:
        """An option that is given its default value counts as not given."""
        try:
            parameters = inspect.signature(bound.func).parameters
        except ValueError:  # a built-in
            parameters = {}  # type: ignore[assignment]
        given = {
            name: value
            for name, value in bound.keywords.items()
            if name not in parameters or self.describe(parameters[name].default) != self.describe(value)
        }
        return self.describe((bound.func, bound.args, given) if bound.args or given else bound.func)

    def _describe_object(self, value: object) -> str:
        kind = self.describe(type(value))
        attributes = getattr(value, "__dict__", {})
        if dataclasses.is_dataclass(value):
            attributes = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if self._is_own(type(value).__module__):
            for name, attribute in sorted(attributes.items()):
                self.note_constant(f"{kind}().{name}", attribute, name)
            return kind
        if dataclasses.is_dataclass(value):
            return f"{kind}({self.describe(attributes)})"
        # A library's wrapper, such as jax.jit or jax.custom_vjp, holds the functions that it wraps.
        held = [getattr(value, "__wrapped__", None), *attributes.values()]
        functions = sorted({self.describe(item) for item in held if isinstance(item, FunctionType)})
        return f"{kind}({getattr(value, '__name__', '')}, {functions})"

    def _describe_function(self, function: FunctionType) -> str:
        module, name = function.__globals__.get("__name__", "__main__"), function.__code__.co_qualname
        if self._is_own(module):
            if self._first_visit(id(function), function):
                self._note_function(function, module, name)
            return f"{module}:{name}"
        if hasattr(function, "__wrapped__"):
            return self.describe(function.__wrapped__)
        # What a library's factory returns, such as an initializer, differs by the values that it holds.
        return f"{package_of(module)}:{name}({self.describe(_closure(function))})"

    def _note_function(self, function: FunctionType, module: str, name: str) -> None:
        code = read_function(function)
        own_name = self._reserve(f"{module}:{name}")
        self.definitions[own_name] = Hashes(source=code.source_hash, running=code.bytecode_hash)
        self._keep_text(module, code.file_text)
        self.state_names |= code.state_names
        if function.__defaults__ or function.__kwdefaults__:
            self.note_constant(f"{own_name} (defaults)", (function.__defaults__, function.__kwdefaults__))
        for variable, value in _closure(function).items():
            self._note_variable(f"{own_name}.{variable}", variable, value, code.attribute_names)
        for variable in code.global_names:
            if variable in function.__globals__:
                value = function.__globals__[variable]
                self._note_variable(f"{module}:{variable}", variable, value, code.attribute_names)
        for imported in code.imported_modules:
            own_module = import_if_own(imported, function.__globals__.get("__package__"), self._own_packages)
            if own_module is not None:
                self._note_members(own_module, code.attribute_names)

    def _note_variable(self, name: str, variable: str, value: object, used_names: list[str]) -> None:
        if isinstance(value, Namespace | SimpleNamespace):  # of a script's arguments, only those used count
            value = {key: item for key, item in vars(value).items() if key in used_names}
        if isinstance(value, ModuleType):
            self._note_members(value, used_names)
        if variable in ("__file__", "__class__"):
            return
        if callable(value) and self.describe(value) == name:
            return  # a function or class under its own name, which describing it has noted
        self.note_constant(name, value, variable)

    def _note_members(self, module: ModuleType, used_names: list[str]) -> None:
        if not self._is_own(module.__name__) or not self._first_visit((id(module), *used_names), module):
            return
        self._keep_file_of(module.__name__)
        for member in used_names:
            if member in vars(module):
                self._note_variable(f"{module.__name__}:{member}", member, vars(module)[member], used_names)

    def _describe_class(self, cls: type) -> str:
        module = cls.__module__
        if not self._is_own(module):
            # A library may derive a class from the user's, as nn.remat does.
            own_bases = [self.describe(base) for base in cls.__mro__[1:] if self._is_own(base.__module__)]
            return f"{package_of(module)}:{cls.__qualname__}{own_bases or ''}"
        name = f"{module}:{cls.__qualname__}"
        if self._first_visit(id(cls), cls):
            self._keep_file_of(module)
            self._note_class(cls, name)
        return name

    def _note_class(self, cls: type, name: str) -> None:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        defaults = {field.name: (field.default, field.default_factory) for field in fields}
        methods = {}
        for member_name, member in sorted(vars(cls).items()):
            if member_name in defaults or member_name in _ADDED_BY_FLAX:
                continue
            member = _behind_wrappers(member)
            if self._is_written_by_user(member):
                methods[member_name] = member
            elif not member_name.startswith("_") or member_name.isupper():
                self.note_constant(f"{name}.{member_name}", member, member_name)
        own_defaults = {field: default for field, default in defaults.items() if field not in _ADDED_BY_FLAX}
        self.note_constant(f"{name} (class)", (cls.__bases__, own_defaults, methods))

    def _is_written_by_user(self, member: object) -> bool:
        function = inspect.unwrap(member) if callable(member) else member
        if not isinstance(function, FunctionType):
            return False
        made_by_dataclasses = function.__code__.co_qualname.startswith("__create_fn__")
        return not made_by_dataclasses and self._is_own(function.__globals__.get("__name__", "__main__"))

    def _is_own(self, module: str) -> bool:
        return is_own(module, self._own_packages)

    def _first_visit(self, key: object, value: object) -> bool:
        first = key not in self._visited
        self._visited[key] = value
        return first

    def _reserve(self, name: str) -> str:
        """A name that is not taken yet. Two lambdas of one module have the same one."""
        numbered: Iterable[str] = (f"{name}#{number}" for number in range(2, sys.maxsize))
        if name in self.definitions:
            name = next(other for other in numbered if other not in self.definitions)
        self.definitions[name] = Hashes(source=None, running="")
        return name

    def _keep_file_of(self, module: str) -> None:
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        linecache.checkcache(file)
        self._keep_text(module, "".join(linecache.getlines(file)) if file.endswith(".py") else "")

    def _keep_text(self, module: str, text: str) -> None:
        if text and text not in self.texts.setdefault(module, []):
            self.texts[module].append(text)
