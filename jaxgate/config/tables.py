"""Settings as nested tables, before a schema has checked them: dotted keys, merging and overrides."""

import tomllib
from collections.abc import Iterable, Mapping

from jaxgate._types import Json
from jaxgate.config.references import as_option, as_part
from jaxgate.errors import InputError

MAX_DEPTH = 16
_KEYS_OF_PATHS = ("source", "mix_source", "run", "base")

Table = dict[str, Json]
Overrides = Iterable[str] | Mapping[str, Json]
"""Changes to a config: `["train.epochs=5"]` as on the command line, or `{"train.epochs": 5}`."""


def check_depth(value: Json, where: object, depth: int = 0) -> None:
    """Refuses a value that is nested deeper than `MAX_DEPTH`. `where` names it in the message."""
    if depth > MAX_DEPTH:
        raise InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, where, depth + 1)


def flatten(document: Mapping[str, Json], prefix: str = "") -> Table:
    """Nested tables as one table with dotted keys, each of which starts with `prefix`.

    >>> flatten({"train": {"epochs": 5}})
    {'train.epochs': 5}
    """
    flat: Table = {}
    for key, value in document.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merge(base: Mapping[str, Json], changes: Mapping[str, Json], keys_are_names: bool = False) -> Table:
    """A new table, with `changes` laid over `base` and a reference in place of each class and function.

    Keys of `changes` may be dotted, unless `keys_are_names`.

    >>> merge({"train": {"epochs": 1, "batch_size": 8}}, {"train.epochs": 5})
    {'train': {'epochs': 5, 'batch_size': 8}}
    """
    merged = dict(base)
    for key, value in changes.items():
        if "." in key and not keys_are_names:
            key, _, rest = key.partition(".")
            value, are_arms = {rest: value}, False
        else:
            are_arms = key == "arms"  # an arm's name may hold a dot
        if isinstance(value, Mapping):
            below = merged[key] if isinstance(merged.get(key), Mapping) else {}
            merged[key] = merge(below, value, keys_are_names=are_arms)
        else:
            merged[key] = as_part(value)
    return merged


def differences(old: Mapping[str, Json], new: Mapping[str, Json], ignore: tuple[str, ...] = ()) -> list[str]:
    """A phrase for each dotted key whose value differs. Keys with a prefix in `ignore` are left out."""
    old, new = flatten(old), flatten(new)
    return [
        f"{key} was {old.get(key)!r:.200} and is now {new.get(key)!r:.200}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not key.startswith(ignore)
    ]


def name_objects(table: Mapping[str, Json]) -> Table:
    """A copy that JSON can hold, with a reference in place of each object among the options and in grids."""
    named = {}
    for key, value in table.items():
        if key == "options" or key.endswith("_options"):
            named[key] = as_option(value)
        elif isinstance(value, Mapping):
            named[key] = name_objects(value)
        elif type(value) in (list, tuple):
            named[key] = type(value)(map(as_part, value))
        else:
            named[key] = value
    return named


def parse_override(text: str) -> tuple[str, Json]:
    """Reads `key=value`, where the value is TOML, `null` for None, or else a bare string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not all(key.split(".")):
        raise InputError(f"{text!r} is not an override; write key=value, such as train.epochs=5")
    if key.count(".") >= MAX_DEPTH:
        raise InputError(f"the override {key[:40]!r} is nested deeper than the limit of {MAX_DEPTH}")
    if value == "null":
        return key, None
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return key, value
    check_depth(parsed, f"the override {key!r}")
    names_a_path = key.rpartition(".")[2] in _KEYS_OF_PATHS
    if names_a_path and not isinstance(parsed, str | list):  # a folder may be called 2024
        return key, value
    return key, parsed
