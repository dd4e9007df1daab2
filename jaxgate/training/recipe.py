"""Resolves a config, once, into the objects that training is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgate.config import Config
from jaxgate.config.code import Code, fingerprint
from jaxgate.config.components import Component, Settings, Slot, code_of
from jaxgate.data import Preprocessing
from jaxgate.data.augment import Augment, BatchAugment, Images, Targets, cutout, mixup
from jaxgate.devices.sweep import Arithmetic
from jaxgate.errors import InputError
from jaxgate.models.registry import compute_type, resolve_model
from jaxgate.training.optimizers import BUNDLED_KEYS, OptimizerRecipe
from jaxgate.training.step import Loss, cross_entropy

AUGMENT: Slot[tuple[Images, Targets]] = Slot("augment", "augment_options", {"mixup": mixup, "cutout": cutout})
LOSS: Slot[Array] = Slot("loss", "loss_options", {"cross_entropy": cross_entropy})


@dataclass(frozen=True)
class Recipe:
    """All that is compiled into a run's step. The seeds and the learning rate are not."""

    model: nn.Module
    optimizer: OptimizerRecipe
    augment: Augment
    batch_augment: BatchAugment | None
    loss: Loss
    label_smoothing: float
    epochs: int
    batch_size: int
    eval_batch_size: int
    score_with_mirror: bool
    fast_paths: bool
    arithmetic: Arithmetic

    @property
    def preprocessing(self) -> Preprocessing:
        """The images' shape and normalisation, and the classes."""
        return self.augment.preprocessing

    @cached_property
    def identity(self) -> str:
        """A hash that is the same for two recipes that train alike, however their configs spell it."""
        return fingerprint(self, "recipe").identity


@dataclass(frozen=True)
class ResolvedConfig:
    """What a `Config` comes to."""

    recipe: Recipe
    components: list[Component[object]]
    code: Code
    unused_keys: list[str]


def _shape_of(value: object) -> object:
    return jax.tree.map(jnp.shape, value)


def _check_result(
    part: Component[object], arguments: Callable[[], tuple[Array, ...]], expected: object, promise: str
) -> None:
    """Traces a loss or an augmentation, so that a mistake in it is reported before anything is written."""
    try:
        result = jax.eval_shape(lambda: part.bind()(*arguments()))
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"{part.key}: {part.name!r} cannot run: {error}") from error
    found = _shape_of(tuple(result) if isinstance(result, list) else result)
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
    code = code_of(components)

    def logits_and_targets() -> tuple[Array, ...]:
        return jnp.zeros(targets_shape), jnp.zeros(targets_shape)

    def key_images_and_targets() -> tuple[Array, ...]:
        return jax.random.key(0), jnp.zeros(images_shape), jnp.zeros(targets_shape)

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
        loss=loss.bind(),
        label_smoothing=train.label_smoothing,
        epochs=train.epochs,
        batch_size=train.batch_size,
        eval_batch_size=train.eval_batch_size or train.batch_size,
        score_with_mirror=train.score_with_mirror,
        fast_paths=train.fast_paths,
        arithmetic=Arithmetic.of(train),
    )
    unused_keys = [
        *model.unused_keys,
        *optimizer_settings.unused(even_at_default=BUNDLED_KEYS),
        *_switched_off(config),
    ]
    return ResolvedConfig(recipe, components, code, unused_keys)
