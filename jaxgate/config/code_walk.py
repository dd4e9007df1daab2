"""Follows live objects from a part outwards, through the user's code, and stops at libraries."""

import dataclasses
import enum
import inspect
import linecache
import os
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, partial
from hashlib import sha256
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import TypedDict

import numpy as np
from pydantic import BaseModel

from jaxgate._io.storage import digest
from jaxgate.config.function_code import read_function
from jaxgate.config.ownership import import_if_own, is_own, package_of

_PLAIN = (
    re.Pattern,
    Fraction,
    Decimal,
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    np.generic,
    np.dtype,
)
_ADDED_BY_FLAX = ("parent", "name", "scope")


class Hashes(TypedDict):
    """One definition. `source` holds across versions of Python, and `running` where there is no source."""

    source: str | None
    running: str


Definitions = dict[str, Hashes]
"""By "module:name", each function and constant that a part depends on."""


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


def _is_function(value: object) -> bool:
    return isinstance(value, FunctionType | partial) or (callable(value) and hasattr(value, "__wrapped__"))


def _describe_array(value: object) -> str:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # such as a random key, or a tensor on a GPU
        return repr(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return f"array({array.dtype}, {array.shape}, {sha256(content).hexdigest()})"


@dataclasses.dataclass(frozen=True)
class _Holder:
    """The variable or the attribute that holds a value.

    Attributes:
      name: its name, with a dot in front for an attribute, and "module:" for a variable.
      only_if_named: the value counts only if some function names this attribute. That spares a script's other
        arguments, and what Flax and Python keep in a class.
    """

    name: str
    only_if_named: bool = False


class CodeWalk:
    """Describes values as text. On the way, it notes each of the user's definitions that it meets."""

    def __init__(self, own_packages: set[str]) -> None:
        self.definitions: Definitions = {}
        self.texts: dict[str, list[str]] = {}
        self._own_packages = own_packages
        self._module_being_read = "__main__"
        self._holders: dict[str, _Holder] = {}  # by the name of a definition
        self._changed_holders: set[str] = set()
        self._attributes_named: set[str] = set()
        self._visited: dict[object, object] = {}  # holds the objects, so that no id is reused
        self._being_described: set[int] = set()

    def counts(self, name: str) -> bool:
        """Whether a definition belongs in the fingerprint. That is known only once the walk has ended."""
        holder = self._holders.get(name)
        if holder is None:
            return True
        if holder.name in self._changed_holders:
            return False  # the code itself changes it, so it is no constant
        if not holder.only_if_named or holder.name in self._attributes_named:
            return True
        reads_by_name = self._attributes_named.isdisjoint((".vars", ".getattr", ".__dict__"))
        is_private = holder.name.startswith("._")
        return not is_private and not (self._attributes_named and reads_by_name)

    def note_constant(self, name: str, value: object, holder: _Holder | None = None) -> None:
        if not self._first_visit((name, id(value)), value):
            return
        name = self._reserve(name)
        if holder is not None:
            self._holders[name] = holder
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
        if isinstance(value, enum.Enum):
            return self.describe((type(value), value.name, value.value))
        if isinstance(value, Namespace | SimpleNamespace):
            return self._describe_namespace(value)
        if isinstance(value, list | tuple | deque):
            kind = self.describe(type(value)) if self._is_own(type(value).__module__) else ""
            return f"{kind}[{', '.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, Mapping) and value is not os.environ:
            items = [self.describe(item) for item in value.items()]
            is_pipeline = all(map(callable, value.values()))  # whose order matters, unlike that of options
            return str(items if is_pipeline else sorted(items))
        if hasattr(type(value), "__array__"):
            return _describe_array(value)
        return self._describe_object(value)

    def _describe_namespace(self, namespace: Namespace | SimpleNamespace) -> str:
        module = self._module_being_read
        for name, value in sorted(vars(namespace).items()):
            self.note_constant(f"{module}:(namespace).{name}", value, _Holder(f".{name}", only_if_named=True))
        return "namespace"

    def _describe_partial(self, bound: partial[object]) -> str:
        """An option that is given its default value counts as not given."""
        try:
            parameters = inspect.signature(bound.func).parameters
        except ValueError:  # a built-in
            parameters = {}  # type: ignore[assignment]
        given = {
            name: value
            for name, value in sorted(bound.keywords.items())
            if name not in parameters or self.describe(parameters[name].default) != self.describe(value)
        }
        return self.describe((bound.func, bound.args, given) if bound.args or given else bound.func)

    def _describe_object(self, value: object) -> str:
        kind = self.describe(type(value))
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        attributes = {**getattr(value, "__dict__", {}), **slots}
        if dataclasses.is_dataclass(value):
            attributes = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if self._is_own(type(value).__module__):
            for name, attribute in sorted(attributes.items()):
                if not isinstance(getattr(type(value), name, None), cached_property):
                    self.note_constant(f"{kind}().{name}", attribute, _Holder(f".{name}"))
            return kind
        if dataclasses.is_dataclass(value):
            return f"{kind}({self.describe(attributes)})"
        # A library's wrapper, such as jax.jit or jax.custom_vjp, holds the functions that it wraps.
        held = [getattr(value, "__wrapped__", None), *attributes.values()]
        functions = sorted({self.describe(item) for item in held if _is_function(item)})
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
        self._module_being_read = module
        self._changed_holders |= {f"{module}:{variable}" for variable in code.changed_variables}
        self._changed_holders |= {f".{attribute}" for attribute in code.changed_attributes}
        self._attributes_named |= {f".{attribute}" for attribute in code.attribute_names}
        if function.__defaults__ or function.__kwdefaults__:
            self.note_constant(f"{own_name} (defaults)", (function.__defaults__, function.__kwdefaults__))
        for variable, value in _closure(function).items():
            self._note_variable(f"{own_name}.{variable}", f"{module}:{variable}", value, code.attribute_names)
        for variable in code.global_names:
            if variable in function.__globals__:
                value = function.__globals__[variable]
                self._note_variable(
                    f"{module}:{variable}", f"{module}:{variable}", value, code.attribute_names
                )
        for imported in code.imported_modules:
            own_module = import_if_own(imported, function.__globals__.get("__package__"), self._own_packages)
            if own_module is not None:
                self._note_members(own_module, code.attribute_names)

    def _note_variable(self, name: str, variable: str, value: object, used_names: list[str]) -> None:
        """`variable` is "module:name", and `used_names` are what the function may look up on a module."""
        if isinstance(value, ModuleType):
            self._note_members(value, used_names)
        if variable.endswith((":__file__", ":__class__")):
            return
        if callable(value) and self.describe(value) == name:
            return  # a function or class under its own name, which describing it has noted
        self.note_constant(name, value, _Holder(variable))

    def _note_members(self, module: ModuleType, used_names: list[str]) -> None:
        if not self._is_own(module.__name__) or not self._first_visit((id(module), *used_names), module):
            return
        self._keep_file_of(module.__name__)
        for member in used_names:
            if member in vars(module):
                variable = f"{module.__name__}:{member}"
                self._note_variable(variable, variable, vars(module)[member], used_names)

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
            elif not member_name.startswith("__"):
                holder = _Holder(f".{member_name}", only_if_named=member_name.startswith("_"))
                self.note_constant(f"{name}.{member_name}", member, holder)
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
