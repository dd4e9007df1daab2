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


def _describe(problem: ErrorDetails, known: list[str], prefix: str) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        if isinstance(value, Mapping):
            key = next(iter(flatten(value, f"{key}.")), key)
        in_other_sections = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
        hint = suggestion(prefix + key, [prefix + other for other in in_other_sections or known])
        return f"unknown key {prefix + key!r}. {hint}"
    message = problem["msg"].removeprefix("Value error, ")
    given = "" if isinstance(value, Mapping) else f" (got {value!r:.80})"
    return f"{prefix}{key}: {message}{given}" if key else message


def validate(
    schema: type[Schema], document: Mapping[str, Json], prefix: str = "", also_known: Iterable[str] = ()
) -> Schema:
    """Builds `schema`. An InputError starts keys with `prefix`, and may offer `also_known`."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        known = [*known_keys(schema), *also_known]
        # An unknown key goes first, since it often causes the other problems.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(_describe(first, known, prefix)) from None
