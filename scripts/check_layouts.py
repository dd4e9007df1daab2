"""Compiles the training step of each kind of network in each layout, and checks that no work is repeated.

It needs no accelerator: virtual CPU devices go through the same partitioner.
"""

import argparse
import os
import sys
from typing import NamedTuple
from unittest.mock import patch

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # nothing is run

from jaxgate._kernels import attention
from jaxgate._types import Json
from jaxgate.config import load_config
from jaxgate.data import load_dataset
from jaxgate.doctor.steps import count_all_gathers
from jaxgate.training.preparing import prepare_run
from jaxgate.training.timing import Candidate

LARGEST_EXCESS = 0.15
NETWORKS: dict[str, dict[str, Json]] = {
    "resnet, IEBN, self-attention": {"name": "resnet8", "norm": "iebn", "attention": "self"},
    "quotient, multi-head": {"name": "resnet8", "block": "quotient", "attention": "mha"},
    "bottleneck, CBAM, ghost BN": {
        "name": "resnet11",
        "block": "bottleneck",
        "attention": "cbam",
        "stats_group_size": 8,
    },
    "resnext": {"name": "resnext11", "groups": 2, "group_width": 4, "width": 8},
    "preresnet, SE": {"name": "preresnet11", "attention": "se"},
    "densenet, gated group norm": {"name": "densenet16", "norm": "gated_group"},
    "ImageNet resnet": {"name": "resnet18", "width": 8},
}
# Each is (mesh.seed, mesh.data, mesh.seeds_per_device).
LAYOUTS = ((4, 1, 1), (1, 4, 1), (2, 2, 2), (8, 1, 2), (1, 8, 2), (2, 4, 1))


class Work(NamedTuple):
    all_gathers: int
    operations_per_image: float  # on one device, over the images that are its own


def work_of(network: dict[str, Json], layout: tuple[int, int, int], image_size: int | None = None) -> Work:
    """Compiles the step, with the plain forms of the layers that an accelerator would get."""
    rows, shards, seeds_per_device = layout
    config = load_config(
        {
            "seeds": rows * seeds_per_device,
            "model": network,
            "data": {"crop_padding": 1, "flip": True, "image_size": image_size},
            "train": {"fast_paths": False},
            "mesh": {"seed": rows, "data": shards, "seeds_per_device": seeds_per_device},
        }
    )
    run = prepare_run(config, load_dataset(config.data))
    # A CPU attends in a loop over the images, and XLA would count the work of only one of its turns.
    with patch.object(attention, "by_image", attention.by_query_block):
        step = Candidate(run, run.layout).compiled
    own_images = seeds_per_device * config.train.batch_size / shards
    return Work(count_all_gathers(step), step.cost_analysis()["flops"] / own_images)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "networks", nargs="*", metavar="WORD", help="only the networks with one in their names"
    )
    words, faults = parser.parse_args().networks or [""], 0
    for name, network in NETWORKS.items():
        if not any(word in name for word in words):
            continue
        size = 64 if "ImageNet" in name else None
        alone = work_of(network, (1, 1, 1), size)
        for layout in LAYOUTS:
            work = work_of(network, layout, size)
            excess = work.operations_per_image / alone.operations_per_image - 1
            faults += bool(work.all_gathers or abs(excess) > LARGEST_EXCESS)
            print(f"{name:30} {layout}  {work.all_gathers} all-gathers, {excess:+.1%} operations", flush=True)
    print(f"{faults} layouts repeat work.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
