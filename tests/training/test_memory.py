"""On a CPU, memory grows neither with the steps that are queued nor by a second copy of the data."""

import platform
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest

from jaxgate.config import MeshConfig
from jaxgate.data import Dataset, Split, load_dataset
from jaxgate.devices.mesh import choose_layout
from jaxgate.training.feeds import TrainingFeed
from tests.helpers import prepared, tiny

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about a CPU's memory")

QUEUED_STEPS = """
import resource
from jaxgate.devices.runtime import keep_freed_memory
keep_freed_memory()
import jax, jax.numpy as jnp

step = jax.jit(lambda x: jnp.sin(x[:, None] * x).cumsum(0).mean(0))
x = jnp.ones(3000)
scratch = step.lower(x).compile().memory_analysis().temp_size_in_bytes
step(x).block_until_ready()
faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(12):
    x = step(x)
queued = not x.is_ready()
x.block_until_ready()
faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
print(queued, faults * resource.getpagesize() / scratch)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc's")
@pytest.mark.slow
def test_steps_run_in_line_and_reuse_their_scratch_memory():
    queued, fresh_blocks = subprocess.check_output([sys.executable, "-c", QUEUED_STEPS], text=True).split()
    assert queued == "False"
    assert float(fresh_blocks) < 3  # 12 if none is kept. glibc may pass over a kept one now and then


def test_an_array_has_arrived_when_it_is_handed_to_a_step():
    layout = choose_layout(MeshConfig(seed=1, data=1), 1, 16)
    unaligned = np.ones(2**26, np.uint8)[1:]  # so that it must be copied
    assert layout.put(unaligned.shape, unaligned.__getitem__).is_ready()


def test_the_feed_reads_the_images_where_they_are():
    config = tiny()
    small = load_dataset(config.data)
    images = np.zeros((50_000, *small.preprocessing.image_shape), np.uint8)
    dataset = Dataset(Split.whole(images, np.zeros(len(images))), None, None, small.preprocessing)
    run = prepared(config)
    layout = run.layout
    tracemalloc.start()
    try:
        next(TrainingFeed(dataset, run.batching, layout).batches([0] * layout.lanes, range(1)))
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 2
    finally:
        tracemalloc.stop()
