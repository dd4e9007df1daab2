"""Describes jaxgate's public surface as JSON. Run it on a release to make that release's snapshot."""

import contextlib
import importlib
import inspect
import io
import json
import re
from typing import get_origin, is_typeddict

from pydantic import BaseModel

PACKAGES = ("", ".data", ".interop", ".layers", ".models", ".probes", ".study", ".testing", ".training")
# What the manual, the examples and the scripts import beyond the packages' `__all__`.
ALSO_PUBLIC = {
    ".cli": "main",
    ".config": "Config DataConfig ModelConfig OptimizerConfig TrainConfig MeshConfig",
    ".config_files": "load_config load_document bundled_configs",
    ".data.augment": "Augment",
    ".data.folders": "image_files",
    ".data.images": "decode fit",
    ".errors": "InputError RunError Interrupted",
    ".probes.pictures": "Cell Column draw_grid",
    ".runtime": "keep_freed_memory cache_compilations",
    ".storage": "read_record",
    ".study.plan": "StudyFile",
    ".study.statistics": "mean_interval",
    ".training.hosts": "initialize",
    ".training.optimizers": "make_schedule",
    ".training.step": "make_eval_step score",
}
COMMANDS = ("train", "study", "report", "eval", "predict", "explain", "import", "export", "list")


def plain(value):
    """A default as text, without the addresses and reprs that differ between processes."""
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, int | float | str | tuple | None) else "an object"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, plain(each.default)] for each in found]


def defaults(schema):
    return {name: plain(field.default) for name, field in schema.model_fields.items()}


def describe(value):
    if isinstance(value, type) and issubclass(value, BaseModel):
        return {"keys": defaults(value)}
    if isinstance(value, type) and issubclass(value, BaseException):
        return {"members": dict.fromkeys(base.__name__ for base in value.__mro__)}
    if is_typeddict(value) or get_origin(value):
        return {"members": dict.fromkeys(getattr(value, "__annotations__", ()))}
    if not callable(value):
        return {"members": dict.fromkeys(value)}
    members = {}
    for owner in getattr(value, "__mro__", ()):
        for name, member in vars(owner).items() if owner.__module__.startswith("jaxgate") else ():
            if name == "__call__" or not name.startswith("_"):
                members.setdefault(name, parameters(member) if inspect.isfunction(member) else None)
    return {"parameters": parameters(value), "members": members}


def flags(command):
    from jaxgate.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"\[?(--[a-z-]+)", text.getvalue().partition("\n\n")[0])))


def surface():
    from jaxgate.config import Config

    names = {}
    for path in (*PACKAGES, *ALSO_PUBLIC):
        module = importlib.import_module(f"jaxgate{path}")
        for name in ALSO_PUBLIC[path].split() if path in ALSO_PUBLIC else module.__all__:
            names[f"jaxgate{path}:{name}"] = describe(getattr(module, name))
    return {
        "names": names,
        "flags": {command: flags(command) for command in COMMANDS},
        "config": Config().model_dump(mode="json"),
    }


if __name__ == "__main__":
    sections = [
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        + "\n}"
        for title, entries in surface().items()
    ]
    print("{" + ",\n".join(sections) + "}")
