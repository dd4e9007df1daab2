"""The kinds of value that a setting can have."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from jaxgate._types import Json
from jaxgate.config.references import Reference, as_option, as_part

MAX_SEEDS = 10_000
MAX_COUNT = 10**18  # fits a 64-bit integer
MAX_BATCH = 100_000_000


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def at_most(limit: int) -> AfterValidator:
    """A size's upper limit, beyond what any machine could run. The trainer checks the sizes together."""

    def check(value: float | None) -> float | None:
        if value is not None and value > limit:
            raise ValueError(f"the limit is {limit:,}")
        return value

    return AfterValidator(check)


Number = Annotated[float, BeforeValidator(_refuse_boolean)]
Integer = Annotated[int, BeforeValidator(_refuse_boolean)]
Count = Annotated[Integer, Field(ge=1), at_most(MAX_COUNT)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Activation = Literal["none", "relu", "quotient"]
SplitName = Literal["train", "validation", "test"]
Interpolation = Literal["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"]


def none_by_name(value: object) -> object:
    """TOML has no null, and a config must be able to undo a number that its base sets."""
    return None if value == "none" else value


OptionalCount = Annotated[Count | None, BeforeValidator(none_by_name)]
_SEED_COUNT = TypeAdapter(Annotated[Count, at_most(MAX_SEEDS)])


def _expand_count(seeds: object) -> object:
    if isinstance(seeds, list | tuple):
        return seeds
    try:
        return tuple(range(_SEED_COUNT.validate_python(seeds)))
    except ValueError:
        raise ValueError(f"expected a count from 1 to {MAX_SEEDS}, or a list such as [0, 1, 2]") from None


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError("expected at least one seed, and no seed twice")
    return seeds


Seeds = Annotated[tuple[Seed, ...], BeforeValidator(_expand_count), AfterValidator(_distinct)]


def _name_or_object(value: object, as_text: ValidatorFunctionWrapHandler) -> str:
    if isinstance(value, tuple) and hasattr(value, "update"):
        raise ValueError("expected the function that makes an optimizer, such as optax.adam, not its result")
    part = as_part(value)
    return part if isinstance(part, Reference) else as_text(part)


PartName = Annotated[str, WrapValidator(_name_or_object)]
"""A bundled name, `package.module:name`, or from Python the class or function itself."""

Options = Annotated[dict[str, Json], AfterValidator(as_option)]
"""Keywords for a part's factory."""


class Section(BaseModel):
    """A table of settings. It cannot be changed, and it refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def __hash__(self) -> int:
        # A table of options has no hash, so sections that differ only there share one.
        return hash(tuple(value for value in vars(self).values() if not isinstance(value, dict)))
