"""Checks settings against a schema, and turns the first problem into one clear message."""

from collections.abc import Iterable, Mapping
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from jaxgate._types import Json
from jaxgate.config.tables import flatten
from jaxgate.errors import InputError, suggestion

Schema = TypeVar("Schema", bound=BaseModel)


def known_keys(schema: type[BaseModel]) -> list[str]:
    """Every dotted key of `schema`, sections included."""
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in known_keys(kind)]
    return keys


def _last_word(key: str) -> str:
    return key.rpartition(".")[2]


def _describe_unknown_key(key: str, value: Json, known: list[str], prefix: str) -> str:
    keys_below = list(flatten(value)) if isinstance(value, Mapping) else []
    if keys_below:
        key = f"{key}.{keys_below[0]}"
    in_other_sections = [other for other in known if _last_word(other) == _last_word(key)]
    hint = suggestion(prefix + key, [prefix + other for other in in_other_sections or known])
    return f"unknown key {prefix + key!r}. {hint}"


def _describe(problem: ErrorDetails, known: list[str], prefix: str) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        return _describe_unknown_key(key, value, known, prefix)
    message = problem["msg"].removeprefix("Value error, ")
    if not key:
        return message
    given = "" if isinstance(value, Mapping) else f" (got {value!r:.80})"
    return f"{prefix}{key}: {message}{given}"


def validate(
    schema: type[Schema], document: Mapping[str, Json], prefix: str = "", also_known: Iterable[str] = ()
) -> Schema:
    """Builds `schema` from nested tables.

    Args:
      schema: such as `Config`.
      document: the settings.
      prefix: what goes before each key in a message, such as "model.".
      also_known: further keys to offer for a mistyped one.

    Raises:
      InputError: with the first problem. An unknown key goes first, since it often causes the others.
    """
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        known = [*known_keys(schema), *also_known]
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(_describe(first, known, prefix)) from None
