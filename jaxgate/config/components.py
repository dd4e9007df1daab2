"""One mechanism for every part that a user can replace.

A *slot* is a place for a part, such as the norm or the optimizer. A config fills it with a bundled name,
with `package.module:name`, or with the object itself. The result is a *component*: a factory and its options.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Generic, Self, TypeVar

from pydantic import BaseModel

from jaxgate._types import Json
from jaxgate.config.code import Code, fingerprint
from jaxgate.config.references import resolve, resolve_option
from jaxgate.errors import InputError, suggestion

Made = TypeVar("Made", covariant=True)


class Settings:
    """One section of a config, which remembers the keys that something has taken from it.

    A key that was changed from its default, and that nothing took, has no effect.
    """

    def __init__(self, section: BaseModel, name: str) -> None:
        self.name = name
        self._values = dict(section)
        self._defaults = dict(type(section).model_construct())
        self._taken: set[str] = set()
        # A stored config spells every key out, so a key's presence there says nothing.
        self._written = (
            section.model_fields_set if len(section.model_fields_set) < len(self._values) else set()
        )

    def take(self, key: str) -> Json:
        """The key's value, which the caller puts to use."""
        self._taken.add(key)
        return self._values[key]

    def peek(self, key: str) -> Json:
        """The key's value. Looking at it does not count as using it."""
        return self._values[key]

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` whose value is not the default."""
        return [key for key in keys if self._values[key] != self._defaults[key]]

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Raises InputError if any of `keys` is changed. `reason` ends the sentence "... has no meaning"."""
        changed = self.changed(keys)
        if changed:
            raise InputError(f"{self.name}.{changed[0]} has no meaning {reason}")

    def unused(self, even_at_default: Iterable[str] = ()) -> list[str]:
        """The changed keys that nothing has taken. Those in `even_at_default` need only be written."""
        asked_for = {*self.changed(self._values), *self._written.intersection(even_at_default)}
        return [f"{self.name}.{key}" for key in self._values if key in asked_for - self._taken]


def no_effect(key: str) -> str:
    """The sentence that warns of a setting that nothing uses."""
    return f"{key} has no effect: nothing that the other settings choose makes use of it."


def accepts(factory: Callable[..., object], keyword: str) -> bool:
    """Whether `factory` can be called with this keyword."""
    parameters = inspect.signature(factory).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


@dataclass(frozen=True)
class Component(Generic[Made]):
    """A part, ready to be made.

    An option gets its value from the first of these that has one: the config's table of options, the
    factory itself if it is a `partial`, a key of its own (`with_shorthands`), and jaxgate (`offered`).

    Attributes:
      key: the config key that named it, such as "model.attention".
      name: a bundled name, or `package.module:name`.
      factory: the class or function behind the name.
      options: the keywords that the factory is given.
      bundled: whether it is one of jaxgate's own.
      table_options: those of the options that came from the config's table of them.
    """

    key: str
    name: str
    factory: Callable[..., Made]
    options: Mapping[str, object]
    bundled: bool
    table_options: Mapping[str, object] = field(default_factory=dict)

    def bind(self) -> partial[Made]:
        """The factory with its options filled in."""
        return partial(self.factory, **self.options)

    def lacks(self, option: str) -> bool:
        """Whether the factory has this option, and nothing has given it a value yet."""
        already_bound = getattr(self.factory, "keywords", {})
        return accepts(self.factory, option) and option not in self.options and option not in already_bound

    def offered(self, **options: object) -> Self:
        """This component, with those of `options` that it lacks."""
        wanted = {name: value for name, value in options.items() if self.lacks(name)}
        return replace(self, options={**wanted, **self.options})

    def with_shorthands(self, settings: Settings, shorthands: Mapping[str, str]) -> Self:
        """This component, with what it lacks of the options that `shorthands` maps config keys to."""
        options = {
            option: settings.take(key)
            for key, option in shorthands.items()
            if self.lacks(option) and settings.peek(key) is not None
        }
        return self.offered(**options)


def code_of(components: Iterable[Component[object]]) -> Code:
    """Fingerprints the user's own factories, and the options that may be objects."""
    code = {}
    for component in components:
        if not component.bundled:
            code[component.key] = fingerprint(component.factory)
        for name, value in component.table_options.items():
            if not isinstance(value, str | int | float | None):
                key = f"{component.key}, option {name}"
                code[key] = fingerprint(value)
    return code


@dataclass(frozen=True)
class Slot(Generic[Made]):
    """A place for a part.

    Attributes:
      key: the key, within its section, that names the part.
      options_key: the key of its table of options.
      bundled: jaxgate's own parts, by name.
      supplied: keywords that jaxgate gives the factory itself, so that no option can.
    """

    key: str
    options_key: str
    bundled: Mapping[str, Callable[..., Made]]
    supplied: tuple[str, ...] = ()

    def fill(self, settings: Settings) -> Component[Made]:
        """The component that `settings` asks for."""
        key, name = f"{settings.name}.{self.key}", settings.take(self.key)
        bundled = ":" not in name
        if bundled and name not in self.bundled:
            raise InputError(
                f"unknown {key} {name!r}. {suggestion(name, self.bundled)} "
                "A part of your own is named as package.module:name."
            )
        factory = self.bundled[name] if bundled else resolve(name)
        if not callable(factory):
            raise InputError(f"{name!r} is not callable")
        if is_dataclass(factory) and hasattr(factory, "scope") and not isinstance(factory, type):
            raise InputError(
                f"{key} takes the class, not a layer made from it; put its fields in the options"
            )
        options = {option: resolve_option(value) for option, value in settings.take(self.options_key).items()}
        for option in options:
            self._check_option(option, factory, f"{settings.name}.{self.options_key}.{option}", name)
        return Component(key, name, factory, options, bundled, table_options=options)

    def _check_option(self, option: str, factory: Callable[..., object], key: str, name: str) -> None:
        if option in self.supplied:
            raise InputError(f"{key} cannot be set: jaxgate gives {name!r} its {option}")
        if not accepts(factory, option):
            known = inspect.signature(factory).parameters.keys() - {*self.supplied, "parent"}
            hint = suggestion(option, known) if known else "It has none."
            raise InputError(f"{key}: {name!r} has no option {option!r}. {hint}")
