"""Between NNX and linen: moving weights, a linen layer as an NNX module, and an NNX model as a linen one."""

import inspect
from collections.abc import Callable, Mapping
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import meta, unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict
from flax.typing import PathParts, VariableDict
from jaxtyping import Array, Float

from jaxgate._types import PyTree, Variables
from jaxgate.errors import InputError
from jaxgate.layers.calls import Path, frozen_gate_paths
from jaxgate.layers.common import mode_arguments
from jaxgate.layers.moments import Features

COLLECTIONS = ("params", "batch_stats", "nnx_state")
_VARIABLE_TYPES: dict[str, type[nnx.Variable]] = {"params": nnx.Param, "batch_stats": nnx.BatchStat}


def to_linen_variables(model: nnx.Module) -> Variables:
    """Reads an NNX module's weights, in the form that linen's `apply` takes.

    Args:
      model: One of jaxgate's layers, or any other NNX module.

    Returns:
      Plain arrays, nested by attribute name. Each `nnx.Param` is in "params", each `nnx.BatchStat` in
      "batch_stats", and any other array in "nnx_state". Random streams are left out.

    Examples:
      >>> import jaxgate.nnx
      >>> variables = to_linen_variables(jaxgate.nnx.IEBN(3, rngs=nnx.Rngs(0)))
      >>> sorted(variables), variables["params"]["gate_bias"].tolist()
      (['batch_stats', 'params'], [-1.0, -1.0, -1.0])
    """
    return unflatten_dict({linen_path: value for linen_path, (_, value) in _arrays(model).items()})


def load_linen_variables(model: nnx.Module, variables: Mapping[str, PyTree]) -> None:
    """Overwrites an NNX module's weights with linen's. It is the inverse of `to_linen_variables`.

    Args:
      model: The module to change. It may come from `nnx.eval_shape`.
      variables: A value for each of its arrays. Collections such as "intermediates" are passed over.

    Raises:
      InputError: A value is missing, left over or of the wrong shape. The module is then unchanged.

    Examples:
      >>> import jax, jaxgate.nnx
      >>> variables = jaxgate.LayerScale(0.5).init(jax.random.key(0), jnp.ones((1, 2)))
      >>> layer = jaxgate.nnx.LayerScale(2, rngs=nnx.Rngs(0))
      >>> load_linen_variables(layer, variables)
      >>> layer.scale[...].tolist()
      [0.5, 0.5]
    """
    collections = {name: unfreeze(variables[name]) for name in COLLECTIONS if name in variables}
    given = flatten_dict(nn.unbox(collections))
    present = _arrays(model)
    if present and not collections:
        raise InputError('the variables must be in their collections, as in {"params": params}')
    if left_over := given.keys() - present.keys():
        raise InputError(f"the NNX module has no place for {'/'.join(min(left_over))}")
    if missing := present.keys() - given.keys():
        raise InputError(f"the variables have no {'/'.join(min(missing))}")

    new_values = {}
    for linen_path, (nnx_path, old) in present.items():
        new = jnp.asarray(given[linen_path])
        needed = getattr(old, "shape", ())  # a counter may be a plain number
        if new.shape != needed:
            raise InputError(f"{'/'.join(linen_path)} has shape {new.shape}; the NNX module needs {needed}")
        new_values[nnx_path] = new
    nnx.update(model, unflatten_dict(new_values))


def _arrays(model: nnx.Module) -> dict[Path, tuple[PathParts, Array]]:
    """Each array with its place in the module. Linen's names are text, where NNX numbers a list's entries."""
    found = {}
    for path, leaf in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState))):
        value = leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        if value is not None:
            kinds = (name for name, kind in _VARIABLE_TYPES.items() if isinstance(leaf, kind))
            found[(next(kinds, "nnx_state"), *map(str, path))] = (path, value)
    return found


class _FixedParts(nnx.Module):
    """Refuses to have a part replaced by a layer, which linen would never call."""

    def __setattr__(self, name: str, value: object) -> None:
        is_part = isinstance(vars(self).get(name), Weights)
        if is_part and not isinstance(value, Weights):
            raise TypeError(
                f"{name} only holds variables, and cannot be replaced by a {type(value).__name__}. "
                "Assign to its arrays instead."
            )
        super().__setattr__(name, value)


class Weights(_FixedParts):
    """The variables of one part of a layer, such as the `kernel` and `bias` of attention's `query`."""


class _ConstructorSignature:
    """Shows `help` and `inspect.signature` a class's real arguments. Flax's metaclass would hide them."""

    def __get__(self, instance: object, owner: type["Layer"]) -> inspect.Signature | None:
        return _signature(owner) if instance is None else None


class Layer(_FixedParts):
    """An NNX module whose attributes are the fields and the variables of a linen layer, under their names.

    It is built as `Layer(channels, *fields, rngs=rngs, **fields)`.

    Attributes:
      linen_class: The linen layer.
      channels_name: The name of the first argument.
      axis_field: The field that says which axis holds the channels, if that need not be the last.
      own_defaults: Defaults that differ from linen's, and those of keywords that linen lacks.
      renamed: The attribute that holds a field, where a part of the layer already has the field's name.
    """

    linen_class: ClassVar[type[nn.Module]]
    channels_name: ClassVar[str] = "num_features"
    axis_field: ClassVar[str | None] = None
    own_defaults: ClassVar[Mapping[str, object]] = {}
    renamed: ClassVar[Mapping[str, str]] = {}

    __signature__ = _ConstructorSignature()

    def __init__(self, *args: object, rngs: nnx.Rngs, **kwargs: object) -> None:
        try:
            bound = _signature(type(self)).bind(*args, rngs=rngs, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}: {error}") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if name != "rngs":
                setting = tuple(value) if isinstance(value, list) else value  # NNX hashes its settings
                setattr(self, self.renamed.get(name, name), setting)

        variables = self._initial_variables(rngs.params())
        for (collection, *parts, name), value in flatten_dict(variables).items():
            if isinstance(value, nnx.bridge.NNXMeta):
                variable = value.to_nnx_variable()
            elif isinstance(value, meta.Partitioned):
                variable = _VARIABLE_TYPES[collection](**value.to_nnx_metadata())
            else:
                variable = _VARIABLE_TYPES[collection](value)
            setattr(self._part(parts), name, variable)

    def to_linen(self) -> nn.Module:
        """The linen layer with this one's settings. `to_linen_variables` gives the variables for it."""
        return self._linen()

    def frozen_gate_paths(self) -> list[Path]:
        """The attribute names that lead from this layer to each parameter of a frozen gate."""
        return frozen_gate_paths(lambda: self._initial_variables(jax.random.key(0)))

    def _linen(self) -> nn.Module:
        # A call must not go through `to_linen`: `nnx.tabulate` jits every public method that it meets.
        names = _linen_fields(self.linen_class)
        fields = {name: self._for_linen(name, getattr(self, self.renamed.get(name, name))) for name in names}
        return self.linen_class(**fields, parent=None)

    def _for_linen(self, field: str, value: PyTree) -> object:
        return linen_setting(field, value)

    def _initial_variables(self, key: Array) -> VariableDict:
        return self._linen().init(key, self._example())

    def _example(self, spatial_dims: int = 2) -> Array:
        """The smallest input, from which linen learns the variables' shapes."""
        channels = getattr(self, self.channels_name)
        if not isinstance(channels, int) or channels < 1:
            raise ValueError(f"{self.channels_name} must be a positive integer; got {channels!r}")
        return jnp.zeros((1, *(1,) * spatial_dims, channels))

    def _apply(self, x: Array, **call: PyTree) -> Array:
        """Calls the linen layer with this one's variables, and keeps the statistics that it updates."""
        channels = getattr(self, self.channels_name)
        axis = getattr(self, self.axis_field) if self.axis_field else -1
        if Features.of(x, axis).shape != (channels,):
            raise ValueError(
                f"this {type(self).__name__} has {self.channels_name}={channels}, on axis {axis}; "
                f"got an input of shape {x.shape}"
            )
        variables = to_linen_variables(self)
        y, updated = self._linen().apply(variables, x, mutable=["batch_stats"], **call)
        before = flatten_dict(variables)
        for path, value in flatten_dict(updated).items():
            if value is not before[path]:  # evaluation writes nothing, so it works inside any JAX transform
                _, *parts, name = path
                getattr(self._part(parts), name)[...] = jax.lax.stop_gradient(value)
        return y

    def _part(self, names: list[str]) -> nnx.Module:
        """The part that these attribute names lead to. It is made if it is not there yet."""
        part: nnx.Module = self
        for name in names:
            if not hasattr(part, name):
                setattr(part, name, Weights())
            part = getattr(part, name)
        return part


class LayerWithModes(Layer):
    """A layer with batch statistics. It starts in training, and obeys `train()`, `eval()` and `nnx.view`."""

    own_defaults: ClassVar[Mapping[str, object]] = {"use_running_average": False}
    use_running_average: bool | None

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Sets the mode, for `nnx.view`.

        Args:
          use_running_average: True uses the stored statistics, and False the batch's own.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _for_linen(self, field: str, value: PyTree) -> object:
        # Linen refuses a mode that is given twice, so it is given in each call alone.
        return None if field == "use_running_average" else super()._for_linen(field, value)

    def _is_evaluating(self, use_running_average: bool | None) -> bool:
        """The mode of one call, whose own argument comes before the attribute."""
        evaluating = self.use_running_average if use_running_average is None else use_running_average
        if evaluating is None:
            raise ValueError(f"{type(self).__name__} has no mode; call its train() or its eval() first")
        return evaluating


def _linen_fields(linen_class: type[nn.Module]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(linen_class).parameters
    return {name: parameter for name, parameter in parameters.items() if name not in ("parent", "name")}


def _signature(layer: type[Layer]) -> inspect.Signature:
    """The channels, then linen's fields, then `rngs`."""
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    channels = inspect.Parameter(layer.channels_name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=int)
    fields = dict(_linen_fields(layer.linen_class))
    for name, default in layer.own_defaults.items():
        field = fields.get(name, inspect.Parameter(name, keyword_only, annotation=type(default)))
        fields[name] = field.replace(default=default)
    rngs = inspect.Parameter("rngs", keyword_only, annotation=nnx.Rngs)
    return inspect.Signature([channels, *fields.values(), rngs])


def linen_setting(field: str, value: PyTree) -> object:
    """A field's value as linen needs it. An initializer puts NNX's annotations in a box that linen knows."""
    is_initializer = callable(value) and "init" in field.split("_")
    if not is_initializer:
        return value

    def initialise(*arguments: object) -> PyTree:
        result = value(*arguments)
        if isinstance(result, nnx.VariableMetadata):
            return nnx.bridge.NNXMeta(nnx.Param, result.raw_value, dict(result.metadata))
        return result

    return initialise


class LinenModel(nn.Module):
    """Runs an NNX model as a linen module, whose variables are those of `to_linen_variables`.

    Each call builds the model, loads the variables into it, and calls its `train()` or its `eval()`. Under
    `jit`, the compiler drops the unused initial weights. Unlike `nnx.bridge.ToLinen`, it sets the mode, and
    its variables are plain arrays under names that are text, as checkpoints and exports need.

    Attributes:
      factory: `factory(rngs=rngs)` builds the model.

    Examples:
      >>> from functools import partial
      >>> model = LinenModel(partial(nnx.Linear, 3, 2))
      >>> variables = model.init(jax.random.key(0), jnp.ones((1, 3)), train=False)
      >>> variables["params"]["kernel"].shape
      (3, 2)
    """

    factory: Callable[..., nnx.Module]

    @nn.compact
    def __call__(self, x: Float[Array, "batch ..."], *, train: bool) -> Float[Array, "batch ..."]:
        """Applies the model. It is also given the mode and `rngs`, if its `__call__` has them by name."""
        has_key = self.has_rng("dropout") or self.has_rng("params")
        rngs = nnx.Rngs(self.make_rng("dropout") if has_key else jax.random.key(0))
        model = self._build(rngs)
        if self.is_initializing():
            self._store(jax.tree.map(jnp.asarray, to_linen_variables(model)))
        else:
            load_linen_variables(model, self.variables)

        set_mode = model.train if train else model.eval
        set_mode()
        arguments: dict[str, object] = {**mode_arguments(model.__call__, train)}
        if "rngs" in inspect.signature(model.__call__).parameters:
            arguments["rngs"] = rngs
        output = model(x, **arguments)
        if not self.is_initializing():
            stored, now = flatten_dict(self.variables), flatten_dict(to_linen_variables(model))
            # Variables that the call added, as `sow` does, are dropped.
            kept = [path for path in now if path in stored and self.is_mutable_collection(path[0])]
            self._store(unflatten_dict({path: now[path] for path in kept}))
        return output

    @nn.nowrap
    def frozen_gate_paths(self) -> list[Path]:
        """Where in "params" the model's frozen gates lie. Linen cannot see that by watching it run."""
        paths: list[Path] = []

        def find() -> None:
            for path, module in nnx.iter_modules(self._build(nnx.Rngs(0))):
                if isinstance(module, Layer):
                    paths.extend((*map(str, path), *inner) for inner in module.frozen_gate_paths())

        jax.eval_shape(find)  # no weights are made
        return paths

    @nn.nowrap
    def _build(self, rngs: nnx.Rngs) -> PyTree:
        with nnx.use_eager_sharding(False):  # an annotation would otherwise ask for a mesh
            model = self.factory(rngs=rngs)
        if not (isinstance(model, nnx.Module) and callable(model)):
            raise TypeError(f"a factory that takes rngs must make a callable nnx.Module; got {type(model)}")
        # NNX takes a traced array for a setting. Left so, a random one would be drawn anew at every step.
        for _, module in list(nnx.iter_modules(model)):
            for name, value in list(vars(module).items()):
                if isinstance(value, jax.Array):
                    setattr(module, name, nnx.data(value))
        return model

    @nn.nowrap
    def _store(self, variables: Variables) -> None:
        for collection, by_name in variables.items():
            for name, value in by_name.items():
                self.put_variable(collection, name, value)
