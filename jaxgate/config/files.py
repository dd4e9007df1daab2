"""Reads configs from files and from bundled names."""

import codecs
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path

from jaxgate._types import Json
from jaxgate.config.schema import Config
from jaxgate.config.tables import (
    MAX_DEPTH,
    Overrides,
    Table,
    check_depth,
    merge,
    name_objects,
    parse_override,
)
from jaxgate.config.validation import validate
from jaxgate.errors import InputError, suggestion

MAX_BYTES = 2**20

ConfigSource = str | Path | Mapping[str, Json]
"""A TOML or JSON file, a bundled name, or the settings themselves."""


def bundled_configs() -> dict[str, Path]:
    """The file of each recipe and study that comes with jaxgate, by name."""
    package = Path(__file__).parents[1]
    installed, in_a_clone = package / "configs", package.parent / "configs"
    folder = installed if installed.is_dir() else in_a_clone
    return {path.stem: path for path in sorted(folder.rglob("*.toml"))}


def _locate(name: str | Path, beside: Path) -> Path:
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path
    bundled = bundled_configs()
    stem = str(name).removesuffix(".toml")
    if stem in bundled:
        return bundled[stem]
    raise InputError(
        f"{str(name)!r} is neither a config file nor a bundled name. {suggestion(stem, bundled)}"
    )


def read_text(path: Path) -> str:
    """A small text file, whichever way an editor saved it."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(path: Path) -> Table:
    text = read_text(path)
    try:
        document = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH}") from None
    except ValueError as error:
        hint = ". Put a Windows path in single quotes" if "\\" in text else ""
        raise InputError(f"{path} cannot be parsed: {error}{hint}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a table of settings")
    check_depth(document, path)
    return document


def _load(source: Json, beside: Path, depth: int = 0, new_base: Table | None = None) -> Table:
    if depth > MAX_DEPTH:
        raise InputError(f"'base' forms a loop, or a chain longer than {MAX_DEPTH}, at {source}")
    if isinstance(source, Mapping):
        document = dict(source)
    elif isinstance(source, str | Path):
        path = _locate(source, beside)
        document, beside = _parse(path), path.parent
    elif source is None:
        return {}
    else:
        raise InputError(f"'base' must name a config; got {source!r}")
    base = document.pop("base", None)
    inherited = _load(base, beside, depth + 1)
    if new_base is not None:
        # A study that builds on another study keeps those arms, and the new recipe goes under both.
        keeps_arms = "arms" in inherited and "arms" not in new_base
        inherited = _load(base, beside, depth + 1, new_base) if keeps_arms else new_base
    return merge(inherited, document)


def load_document(source: ConfigSource, overrides: Overrides = ()) -> Table:
    """Unchecked settings: those of the source's `base`, then its own, then the overrides.

    An override of `base` takes the place of the source's.
    """
    pairs = list(overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides))
    bases = [_load(value, Path()) for key, value in pairs if key == "base"]
    document = _load(source, Path(), new_base=bases[-1] if bases else None)
    for key, value in pairs:
        if key != "base":
            for part in reversed(key.split(".")):
                value = {part: value}
            document = merge(document, value)
    return name_objects(document)


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Reads and checks the config of a run.

    Args:
      source: a TOML or JSON file, a bundled name, or a mapping.
      overrides: `["train.epochs=5"]` as on the command line, or `{"train.epochs": 5}`.

    Returns:
      The config, with defaults for the keys that were left out.

    Raises:
      InputError: for a file that cannot be read, an unknown key, or a value out of range.

    >>> load_config("digits", ["optimizer.learning_rate=1e-3"]).optimizer.learning_rate
    0.001
    """
    document = load_document(source, overrides)
    if "arms" in document:
        raise InputError("this config has arms, so it is a study: run it with 'jaxgate study'")
    return validate(Config, document)
