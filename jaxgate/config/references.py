"""Python objects in a config, and the names under which a stored run finds them again."""

import math
from collections.abc import Mapping
from functools import partial, reduce
from importlib import import_module

import numpy as np

from jaxgate._types import Json
from jaxgate.errors import InputError

# Among options, plain text stays text. This prefix marks the text that names an object.
OBJECT_PREFIX = "python:"


class Reference(str):
    """The name of an object that was given from Python, with the object itself attached.

    A config stays plain text, which can be stored and compared. The object is used wherever it is still
    attached, so a lambda works, and two classes with one name are not confused.
    """

    target: object


def attach(name: str, target: object) -> Reference:
    """The text `name`, standing for `target`."""
    reference = Reference(name)
    reference.target = target
    return reference


def name_of(target: object) -> str:
    """`package.module:name` for a class or a function. Anything else gets a name that cannot be imported."""
    if isinstance(target, partial):
        return f"{name_of(target.func)}(...)"
    if isinstance(target, float):
        return f"math:{target}"  # inf and nan, which JSON cannot hold
    if hasattr(target, "__qualname__"):
        return f"{getattr(target, '__module__', None)}:{target.__qualname__}"
    return f"{name_of(type(target))}(...)"


def as_part(value: object) -> object:
    """A class or function as a reference. Any other value is returned as it is."""
    return attach(name_of(value), value) if callable(value) else value


def as_option(value: object) -> Json:
    """An option's value as JSON can hold it, with a reference in place of each object."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Reference):
        return attach(OBJECT_PREFIX + value.removeprefix(OBJECT_PREFIX), value.target)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: as_option(item) for key, item in value.items()}
    if type(value) is list:
        return [as_option(item) for item in value]
    if type(value) is tuple:
        return tuple(as_option(item) for item in value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return attach(OBJECT_PREFIX + name_of(value), value)


def resolve(name: str) -> object:
    """The object that `package.module:name` stands for."""
    if isinstance(name, Reference):
        return name.target
    module, _, path = name.partition(":")
    try:
        return reduce(getattr, path.split("."), import_module(module))
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        if module == "__main__" or "<" in path or "(" in path:
            raise InputError(
                f"cannot import {name!r}: it was given as an object, by a script or a notebook. Go on from "
                "that script. A class or function at the top level of a module works from anywhere"
            ) from error
        raise InputError(f"cannot import {name!r}: {error}") from error


def resolve_option(value: Json) -> object:
    """An option's value, with each reference replaced by its object."""
    if isinstance(value, Reference):
        return value.target
    if isinstance(value, str) and value.startswith(OBJECT_PREFIX) and value.count(":") == 2:
        return resolve(value.removeprefix(OBJECT_PREFIX))
    if isinstance(value, dict):
        return {key: resolve_option(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(resolve_option(item) for item in value)
    return value
