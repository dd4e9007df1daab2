"""Resolves a config, once, into the objects that training is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, partial
from types import FunctionType

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array
from pydantic import BaseModel

from jaxgate._io.storage import digest
from jaxgate.config import Config
from jaxgate.config.code import Code
from jaxgate.config.components import Component, Settings, Slot, code_of
from jaxgate.data import Preprocessing
from jaxgate.data.augment import Augment, BatchAugment, Images, Targets, cutout, mixup
from jaxgate.devices.sweep import Arithmetic
from jaxgate.errors import InputError
from jaxgate.models.registry import compute_type, resolve_model
from jaxgate.runs.scoring import Scorer
from jaxgate.training.optimizers import BUNDLED_KEYS, OptimizerRecipe
from jaxgate.training.step import Loss, cross_entropy

AUGMENT: Slot[tuple[Images, Targets]] = Slot("augment", "augment_options", {"mixup": mixup, "cutout": cutout})
LOSS: Slot[Array] = Slot("loss", "loss_options", {"cross_entropy": cross_entropy})


def _spelled_out(value: object) -> object:
    """What a value is made of. A function or a class from outside the libraries stands only for itself."""
    if isinstance(value, str | int | float | None | BaseModel | jnp.dtype):
        return repr(value)
    if isinstance(value, tuple | list):
        return [_spelled_out(item) for item in value]
    if isinstance(value, Mapping):
        return {repr(key): _spelled_out(item) for key, item in value.items()}
    if isinstance(value, partial):
        return _spelled_out([value.func, value.args, value.keywords])
    if is_dataclass(value) and not isinstance(value, type):
        return _spelled_out(
            [type(value), *(getattr(value, each.name) for each in fields(value) if each.compare)]
        )
    if isinstance(value, FunctionType) and value.__module__.partition(".")[0] in ("jax", "flax", "jaxgate"):
        held = [cell.cell_contents for cell in value.__closure__ or () if cell.cell_contents is not value]
        return _spelled_out([value.__code__, value.__defaults__, value.__kwdefaults__, held])
    return id(value)


@dataclass(frozen=True)
class Recipe:
    """All that is compiled into a run's programs. The seeds, the rate and the weight decay are not."""

    model: nn.Module
    optimizer: OptimizerRecipe
    augment: Augment  # crops, flips and normalises each image
    batch_augment: BatchAugment | None  # then changes the batch and its targets, as mixup does
    loss: Loss
    label_smoothing: float
    epochs: int
    batch_size: int  # its labelled images
    scorer: Scorer  # it also holds the run's arithmetic, and its choice of kernels

    @property
    def arithmetic(self) -> Arithmetic:
        """The precision and the determinism."""
        return self.scorer.arithmetic

    @cached_property
    def identity(self) -> str:
        """Within a process, it is the same for recipes that are made alike, however their configs spell it.

        It does not see inside a part of the user's.
        """
        return digest(_spelled_out(self))


@dataclass(frozen=True)
class ResolvedConfig:
    """What a `Config` comes to."""

    recipe: Recipe
    code: Code  # of the parts that hold code of the user's
    is_bundled: bool  # whether every part is jaxgate's own, with plain values for its options
    unused_keys: list[str]


def _check_result(
    part: Component[object], arguments: Callable[[], tuple[Array, ...]], expected: object, promise: str
) -> None:
    """Traces a loss or an augmentation, so that a mistake in it is reported before anything is written."""
    try:
        result = jax.eval_shape(lambda: part.bind()(*arguments()))
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"{part.key}: {part.name!r} cannot run: {error}") from error
    found = jax.tree.map(jnp.shape, tuple(result) if isinstance(result, list) else result)
    if found != expected:
        raise InputError(f"{part.key}: {part.name!r} must return {promise}, of shape {expected}; got {found}")


def _on_first_rows(
    augment: BatchAugment, rows: int, key: Array, images: Images, targets: Targets
) -> tuple[Images, Targets]:
    """Images from `data.mix_source` end each batch. They have no target to mix, so they are left out."""
    new_images, new_targets = augment(key, images[:rows], targets[:rows])
    return images.at[:rows].set(new_images), targets.at[:rows].set(new_targets)


def _switched_off(config: Config) -> list[str]:
    """Settings that belong to a feature which is not switched on."""
    features = (
        ("probes", config.probes.noise, ("noise_batch_sizes", "noise_draws", "noise_examples")),
        ("pretrained", config.pretrained.run, ("seed", "keep_head")),
        ("data", config.data.stream, ("stream_processes",)),
        ("data", config.data.flip, ("alternate_flips",)),
        ("data", config.data.mix_ratio, ("mix_source",)),
        ("data", config.data.augment not in (None, "none"), ("augment_options",)),
    )
    return [
        f"{section}.{key}"
        for section, is_on, keys in features
        if not is_on
        for key in Settings(getattr(config, section), section).changed(keys)
    ]


def resolve_config(config: Config, preprocessing: Preprocessing) -> ResolvedConfig:
    """Fills every slot of a config."""
    train, classes = config.train, len(preprocessing.class_names)
    images_shape = (train.batch_size, *preprocessing.image_shape)
    targets_shape = (train.batch_size, classes)

    model = resolve_model(config.model, classes, compute_type(train.dtype))
    optimizer_settings = Settings(config.optimizer, "optimizer")
    optimizer, optimizer_part = OptimizerRecipe.from_settings(optimizer_settings)
    loss = LOSS.fill(Settings(train, "train"))
    components: list[Component[object]] = [*model.components, optimizer_part, loss]
    augment = None
    if config.data.augment not in (None, "none"):
        augment = AUGMENT.fill(Settings(config.data, "data"))
        components.append(augment)

    def logits_and_targets() -> tuple[Array, ...]:
        return jnp.zeros(targets_shape), jnp.zeros(targets_shape)

    def key_images_and_targets() -> tuple[Array, ...]:
        return jax.random.key(0), jnp.zeros(images_shape), jnp.zeros(targets_shape)

    if not loss.bundled:
        _check_result(loss, logits_and_targets, (train.batch_size,), "one loss for each example")
    batch_augment: BatchAugment | None = None
    if augment is not None:
        _check_result(augment, key_images_and_targets, (images_shape, targets_shape), "(images, targets)")
        batch_augment = augment.bind()
        if config.foreign_per_batch:
            batch_augment = partial(_on_first_rows, batch_augment, train.batch_size)

    flips_at_random = config.data.flip and not config.data.alternate_flips  # else the feed decides
    recipe = Recipe(
        model=model.module,
        optimizer=optimizer,
        augment=Augment(preprocessing, config.data.crop_padding, flips_at_random),
        batch_augment=batch_augment,
        loss=loss.bind() if loss.options else loss.factory,
        label_smoothing=train.label_smoothing,
        epochs=train.epochs,
        batch_size=train.batch_size,
        scorer=Scorer.of(model.module, preprocessing, train),
    )
    unused_keys = [
        *model.unused_keys,
        *optimizer_settings.unused(even_at_default=BUNDLED_KEYS),
        *_switched_off(config),
    ]
    options = jax.tree.leaves([dict(part.table_options) for part in components])
    is_bundled = all(part.bundled for part in components) and all(
        isinstance(x, str | int | float) for x in options
    )
    return ResolvedConfig(recipe, code_of(components), is_bundled, unused_keys)
