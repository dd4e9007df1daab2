"""Reads configs from files, bundled names and `key=value` overrides."""

import codecs
import json
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from jaxgate.config.schema import Config
from jaxgate.errors import InputError, suggestion

MAX_BYTES = 2**20
MAX_DEPTH = 16

Schema = TypeVar("Schema", bound=BaseModel)
Overrides = Iterable[str] | Mapping[str, Any]


def bundled_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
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


def _check_depth(value: Any, where: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, where, depth + 1)


def _parse(path: Path) -> dict[str, Any]:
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
    _check_depth(document, path)
    return document


def flatten(document: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one table with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in document.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def _reference(factory: Any) -> str:
    """A class or function given from Python, under the name by which a stored run finds it again."""
    name = getattr(factory, "__qualname__", "<unnamed>")
    if not name.isidentifier():
        raise InputError(f"{factory!r} must be a class or function at the top level of a module")
    return f"{factory.__module__}:{name}"


def merge(
    base: Mapping[str, Any], changes: Mapping[str, Any], keys_are_names: bool = False
) -> dict[str, Any]:
    """A copy of `base` with `changes`, whose keys may be dotted, laid over it."""
    merged = dict(base)
    for key, value in changes.items():
        head, dot, rest = (key, "", "") if keys_are_names else key.partition(".")
        if dot or isinstance(value, Mapping):
            below = merged[head] if isinstance(merged.get(head), Mapping) else {}
            # An arm's name may hold a dot.
            value = merge(below, {rest: value} if dot else value, head == "arms" and not dot)
        merged[head] = _reference(value) if callable(value) else value
    return merged


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML, `null` for the default of None, or else a bare string."""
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
    _check_depth(parsed, f"the override {key!r}")
    names_a_path = key.rpartition(".")[2] in ("source", "mix_source", "run")  # a folder may be called 2024
    return key, value if names_a_path and not isinstance(parsed, str | list) else parsed


def _load(source: Any, beside: Path, depth: int) -> dict[str, Any]:
    if depth > MAX_DEPTH:
        raise InputError(f"'base' forms a loop, or a chain longer than {MAX_DEPTH}, at {source}")
    if isinstance(source, Mapping):
        document = dict(source)
    elif isinstance(source, str | Path):
        path = _locate(source, beside)
        document, beside = _parse(path), path.parent
    else:
        raise InputError(f"'base' must name a config; got {source!r}")
    base = document.pop("base", None)
    return merge({} if base is None else _load(base, beside, depth + 1), document)


def load_document(source: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> dict[str, Any]:
    """The settings in `source`, over those of its `base`, under the overrides. Not yet validated."""
    document = _load(source, Path(), 0)
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
    for key, value in pairs:
        for part in reversed(key.split(".")):
            value = {part: value}
        document = merge(document, value)
    return document


def known_keys(schema: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in known_keys(kind)]
    return keys


def _describe(problem: Any, known: list[str], prefix: str) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], Mapping) and flatten(problem["input"]):
            key = f"{key}.{next(iter(flatten(problem['input'])))}"
        misplaced = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = suggestion(prefix + key, [prefix + other for other in misplaced or known])
        return f"unknown key {prefix + key!r}. {hint}"
    message = problem["msg"].removeprefix("Value error, ")
    given = "" if isinstance(problem["input"], Mapping) else f" (got {problem['input']!r:.80})"
    return f"{prefix}{key}: {message}{given}" if key else message


def validate(
    schema: type[Schema], document: Mapping[str, Any], prefix: str = "", also_known: Iterable[str] = ()
) -> Schema:
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        known = [*known_keys(schema), *also_known]
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(_describe(problems[0], known, prefix)) from None


def load_config(source: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """A run's config from a TOML or JSON file, a bundled name or a mapping.

    >>> load_config("digits", ["optimizer.learning_rate=1e-3"]).optimizer.learning_rate
    0.001
    """
    document = load_document(source, overrides)
    if "arms" in document:
        raise InputError("this config has arms, so it is a study: run it with 'jaxgate study'")
    return validate(Config, document)
