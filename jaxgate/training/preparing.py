"""Turns a config into a run that is ready to start. Nothing is compiled or written here."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import cast

import flax.linen as nn
import numpy as np
import optax

from jaxgate._io.storage import digest
from jaxgate._types import Variables
from jaxgate.config import CheckpointConfig, Config, MeshConfig, ProbeConfig
from jaxgate.data import Dataset, Split
from jaxgate.devices.mesh import Layout, choose_layout
from jaxgate.devices.sweep import Arithmetic
from jaxgate.errors import InputError, require
from jaxgate.models import ScreenNet, build_model, whiten
from jaxgate.probes import batch_noise, gate_statistics
from jaxgate.runs.claims import RunIdentity
from jaxgate.runs.shapes import NoiseRecord
from jaxgate.training import pretrained
from jaxgate.training.feeds import Batching
from jaxgate.training.program import Program, program_for
from jaxgate.training.recipe import resolve_config

_GATE_IMAGES = 128
_NOISE_POOL = 1024
_PIXELS_TO_WHITEN = 2**20


@dataclass(frozen=True)
class RunProbes:
    """The measurements that a config switches on. They see training and validation images only."""

    config: ProbeConfig
    model: nn.Module
    dataset: Dataset
    arithmetic: Arithmetic  # a coarser precision than the run's would add noise of its own

    def _sample(self, split: Split, count: int) -> tuple[np.ndarray, np.ndarray]:
        indices = np.random.RandomState(0).permutation(len(split))[:count]
        return self.dataset.preprocessing.normalise(split.images(indices)), split.labels[indices]

    def gates(self, variables: Variables) -> dict[str, dict[str, float]] | None:
        """By layer, the statistics of its gate. None if that probe is off."""
        if not self.config.gates:
            return None
        images, _ = self._sample(self.dataset.validation or self.dataset.train, _GATE_IMAGES)
        with self.arithmetic.precision():
            return cast("dict[str, dict[str, float]]", gate_statistics(self.model, variables, images))

    def noise(self, variables: Variables) -> list[NoiseRecord] | None:
        """The batch noise of each norm layer at each batch size. None if that probe is off."""
        config = self.config
        if not config.noise:
            return None
        pool_size = max(_NOISE_POOL, 4 * max(config.noise_batch_sizes))
        images, labels = self._sample(self.dataset.train, pool_size)
        with self.arithmetic.precision():
            return batch_noise(
                self.model,
                variables,
                images,
                labels,
                batch_sizes=config.noise_batch_sizes,
                draws=config.noise_draws,
                examples=config.noise_examples,
            )


@dataclass(frozen=True)
class PreparedRun:
    """All that the training loop needs. It reads no config."""

    identity: RunIdentity  # what the run's folder records, and checks when it resumes
    seeds: tuple[int, ...]
    learning_rate: float  # the schedule's peak
    schedule: optax.Schedule  # for the record
    dataset: Dataset
    batching: Batching
    program: Program
    mesh: MeshConfig
    starter: pretrained.Starter | None
    probes: RunProbes
    checkpoint: CheckpointConfig
    tensorboard: bool
    given_keys: list[str]  # the settings that the config sets
    unused_keys: list[str]  # those of them that have no effect

    @cached_property
    def layout(self) -> Layout:
        """How the run is spread over the devices. `layouts.settle_layout` may fill in more of `mesh`."""
        return choose_layout(self.mesh, len(self.seeds), self.batching.images)

    def check_devices(self) -> None:
        """Raises InputError if the mesh that the config asks for does not fit the devices."""
        _ = self.layout

    @property
    def effect(self) -> str:
        """A hash that is the same for two runs whose seeds would give the same results."""
        keeps_head = self.starter is not None and self.identity.config.pretrained.keep_head
        recipe, inputs = self.program.recipe, self.identity.inputs
        numbers = [self.learning_rate, recipe.optimizer.weight_decay]
        return digest([recipe.identity, numbers, astuple(self.batching), inputs, keeps_head])


def _check_needs(config: Config, dataset: Dataset) -> None:
    if config.data.stream:
        require("grain", "stream", "data.stream")
    if config.log.tensorboard:
        require("tensorboardX", "tensorboard", "log.tensorboard")
    probes = config.probes
    if probes.noise and max(*probes.noise_batch_sizes, probes.noise_examples) > len(dataset.train):
        raise InputError(f"the noise probe needs more than the {len(dataset.train)} training images")
    if dataset.foreign is not None and config.foreign_per_batch * config.optimizer.accumulate > len(
        dataset.foreign
    ):
        raise InputError(f"data.mix_ratio asks for more than the {len(dataset.foreign)} images of mix_source")


def _whitener(dataset: Dataset) -> pretrained.Starter:
    height, width, _ = dataset.preprocessing.image_shape
    count = max(16, _PIXELS_TO_WHITEN // (height * width))
    return lambda variables: whiten(variables, dataset.preprocessing.normalise(dataset.train.sample(count)))


def prepare_run(config: Config, dataset: Dataset) -> PreparedRun:
    """Resolves a config, after `pretrained.inherit`, against its data. What would fail later fails here."""
    _check_needs(config, dataset)
    resolved = resolve_config(config, dataset.preprocessing)
    program = program_for(resolved, len(dataset.train))
    starter = pretrained.make_starter(config.pretrained, program.model, dataset.preprocessing)
    if starter is None and isinstance(program.model, ScreenNet):
        starter = _whitener(dataset)
    inputs = {**dataset.describe(), **pretrained.identify(config.pretrained)}
    rate, data = config.optimizer.learning_rate, config.data
    given = config.model_dump(exclude_unset=True, exclude={"description", "seeds"})
    probed = program.model
    if config.model.stats_group_size:  # the noise probe sets the size of the statistics' batch itself
        probed = build_model(config.model.model_copy(update={"stats_group_size": None}), dataset.num_classes)
    return PreparedRun(
        identity=RunIdentity(config, dataset.preprocessing, inputs, resolved.code, program.parameters),
        seeds=config.seeds,
        learning_rate=rate,
        schedule=resolved.recipe.optimizer.schedule(rate, program.steps_per_epoch, config.train.epochs),
        dataset=dataset,
        batching=Batching(
            batch_size=config.train.batch_size,
            foreign=config.foreign_per_batch,
            stream=data.stream,
            random_resized_crop=data.random_resized_crop,
            alternate_flips=data.flip and data.alternate_flips,
            stream_processes=data.stream_processes,
            accumulate=config.optimizer.accumulate,
        ),
        program=program,
        mesh=config.mesh,
        starter=starter,
        probes=RunProbes(config.probes, probed, dataset, program.recipe.arithmetic),
        checkpoint=config.checkpoint,
        tensorboard=config.log.tensorboard,
        given_keys=[f"{section}.{key}" for section, values in given.items() for key in values],
        unused_keys=resolved.unused_keys,
    )
