"""Refuses a run whose sizes are each allowed, but together cannot fit.

Each estimate is a lower bound, so that nothing is refused that could run.
"""

import math
from typing import cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxgate._io.machine import check_fits, host_memory
from jaxgate.errors import InputError
from jaxgate.training.preparing import PreparedRun

MAX_STEPS = 2**31 - 1  # the step is a 32-bit integer
_FLOAT_BYTES = 4
_COPIES_OF_PARAMETERS = 2  # the values and their gradients
_SHARE_OF_MAPS_KEPT = 0.5  # the backward pass needs about three times the convolutions' outputs
# No network keeps more than this for each pixel, so a smaller batch need not be traced.
_MOST_BYTES_PER_PIXEL = 2**16


def device_memory() -> float:
    """The bytes that one device can hold at the very most."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit", math.inf)
    return host_memory()


def _feature_map_bytes(run: PreparedRun) -> list[float]:
    """For one image, the size of each convolution's output."""
    program = run.program
    images = jax.ShapeDtypeStruct((2, *run.dataset.preprocessing.image_shape), jnp.float32)
    traced = jax.make_jaxpr(lambda v, x: program.model.apply(v, x, train=False))(
        program.variable_shapes, images
    )
    convolutions = [step for step in traced.eqns if step.primitive.name == "conv_general_dilated"]
    outputs = [cast(ShapedArray, step.outvars[0].aval) for step in convolutions]
    return [math.prod(output.shape) * output.dtype.itemsize / 2 for output in outputs]


def check_length(run: PreparedRun) -> None:
    """Raises InputError if the run has more steps than can be counted."""
    steps = run.program.total_steps
    if steps > MAX_STEPS:
        raise InputError(f"train.epochs makes {steps:,} steps, and the limit is {MAX_STEPS:,}")
    optimizer = run.identity.config.optimizer
    last_milestone = max(optimizer.milestones, default=0) * run.program.steps_per_epoch
    if optimizer.schedule == "step" and last_milestone > MAX_STEPS:
        raise InputError(
            f"optimizer.milestones reach step {last_milestone:,.0f}, and the limit is {MAX_STEPS:,}"
        )


def check_memory(run: PreparedRun) -> None:
    """Raises InputError if the model, a training batch or a scored batch cannot fit on a device here."""
    program, layout, memory = run.program, run.layout, device_memory()
    weights = layout.seeds_per_device * program.parameters * _FLOAT_BYTES * _COPIES_OF_PARAMETERS
    model_keys = "model.width, model.groups, model.group_width or the depth"
    check_fits(f"a model of {program.parameters:,} parameters", weights, memory, model_keys)

    height, width, channels = run.dataset.preprocessing.image_shape
    trained, scored = run.batching.images, program.scorer.batch_size
    may_shard_further = not (layout.on_cpu or run.mesh.data)  # as `layouts.py` does if a seed does not fit
    share = layout.seeds_per_device / (jax.device_count() if may_shard_further else layout.data_shards)
    if max(trained, scored) * share * height * width * _MOST_BYTES_PER_PIXEL <= memory:
        return
    maps = _feature_map_bytes(run)
    image = height * width * channels * run.dataset.train.store.dtype.itemsize
    check_fits(
        f"training on {trained:,} images of {height}x{width} at once",
        weights + trained * share * (image + _SHARE_OF_MAPS_KEPT * sum(maps)),
        memory,
        "train.batch_size, data.image_size or the model's size",
    )
    check_fits(
        f"scoring {scored:,} images of {height}x{width} at once",
        scored * share * (image + max(maps, default=0)),
        memory,
        "train.eval_batch_size",
    )
