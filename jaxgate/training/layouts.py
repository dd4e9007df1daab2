"""Settles how a run is spread over the devices, says why, and keeps the choice with the run.

`devices/mesh.py` makes a plan from the numbers of seeds, devices and images. On an accelerator, this module
then asks the compiler whether the plan fits in memory, and times `vmap` against taking turns.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import jax
from etils import epath

from jaxgate._types import Json
from jaxgate.config import MeshConfig
from jaxgate.devices import hosts
from jaxgate.devices.mesh import FEWEST_IMAGES_PER_DEVICE, Layout, choose_layout, possible_shapes
from jaxgate.runs.claims import record_layout
from jaxgate.runs.reading import read_description, read_ended_seeds
from jaxgate.runs.shapes import LayoutRecord
from jaxgate.training.preparing import PreparedRun
from jaxgate.training.timing import Candidate, usable_bytes

_MAX_SEEDS_PER_DEVICE = 32


class Choice(NamedTuple):
    """A layout, and the sentences that say why it was chosen."""

    layout: Layout
    reasons: list[str]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def describe(layout: Layout, seeds: int, batch_size: int) -> str:
    """Such as "3 seeds at a time, on 6 of 8 GPU devices with 64 images of a batch each"."""
    used, devices = layout.mesh.size, _counted(jax.device_count(), f"{layout.platform.upper()} device")
    text = f"{_counted(min(seeds, layout.lanes), 'seed')} at a time, on "
    text += devices if used == jax.device_count() else f"{used} of {devices}"
    if not layout.keeps_batch_whole:
        text += f" with {batch_size // layout.data_shards} images of a batch each"
    if layout.seeds_per_device > 1:
        text += f", {layout.seeds_per_device} to a device under vmap"
    return text


def _why_this_mesh(run: PreparedRun) -> list[str]:
    layout, seeds = run.layout, len(run.seeds)
    if jax.device_count() == 1:
        return []
    if run.mesh.seed or run.mesh.data:
        return ["The config sets the mesh."]
    reasons = ["Seeds get devices first."] if seeds > 1 else []
    devices_of_use = min(seeds, layout.rows) * layout.data_shards
    if devices_of_use < jax.device_count():
        if layout.turns(seeds) > 1:
            reasons.append(f"On all the devices they would still take {layout.turns(seeds)} turns.")
        reasons.append(f"A batch is shared only in equal parts of {FEWEST_IMAGES_PER_DEVICE} images or more.")
        reasons.append("More seeds could use the spare devices.")
    elif not layout.keeps_batch_whole:
        reasons.append("The devices left over share each batch.")
    return reasons


def _sharded_until_it_fits(run: PreparedRun, limit: float) -> Candidate:
    """The plan, or if a seed needs too much memory there, the least sharding at which it fits."""
    candidate, images = Candidate(run, run.layout), run.batching.images
    shapes = possible_shapes(jax.device_count(), images, run.mesh, use_all=jax.process_count() > 1)
    for shards in sorted({shape.shards for shape in shapes if shape.shards > run.layout.data_shards}):
        if candidate.device_bytes <= limit:
            break
        mesh = run.mesh.model_copy(update={"data": shards})
        candidate = Candidate(run, choose_layout(mesh, len(run.seeds), images))
    return candidate


def even_group(seeds: int, at_most: int) -> int:
    """The size of the fewest, and then the most even, groups that hold the seeds.

    >>> even_group(10, at_most=8)
    5
    """
    return math.ceil(seeds / math.ceil(seeds / at_most))


def widest_vmap(taking_turns: Candidate, limit: float) -> Candidate | None:
    """The same mesh with as many seeds on each device as fit in `limit` bytes. None if two do not."""
    run, layout = taking_turns.run, taking_turns.layout
    seeds_per_row = layout.turns(len(run.seeds))
    at_most = int(min(_MAX_SEEDS_PER_DEVICE, seeds_per_row, limit / taking_turns.device_bytes))
    while at_most > 1:
        width = even_group(seeds_per_row, at_most)
        candidate = Candidate(run, replace(layout, seeds_per_device=width))
        if candidate.device_bytes <= limit:
            return candidate
        at_most = width // 2
    return None


def _vmap_or_turns(taking_turns: Candidate, limit: float) -> Choice:
    if taking_turns.run.program.recipe.arithmetic.deterministic:
        return Choice(taking_turns.layout, ["Seeds take turns, since a timed choice would not repeat."])
    vmapped = widest_vmap(taking_turns, limit)
    if vmapped is None:
        return Choice(taking_turns.layout, ["Seeds take turns, since two do not fit in a device's memory."])
    speedup = taking_turns.seconds_for_all_seeds / vmapped.seconds_for_all_seeds
    faster = vmapped if speedup > 1 else taking_turns
    return Choice(faster.layout, [f"Timed here, vmap ran at {speedup:.2f} times the rate of taking turns."])


def measure_layout(run: PreparedRun) -> Choice:
    """Corrects the plan by what the compiler and the clock say, wherever the config leaves that open."""
    limit, reasons = usable_bytes(), _why_this_mesh(run)
    candidate = _sharded_until_it_fits(run, limit)
    if candidate.layout != run.layout:
        reasons = ["With less sharding, a seed would not fit in a device's memory."]
    if run.mesh.seeds_per_device or len(run.seeds) <= candidate.layout.lanes:
        return Choice(candidate.layout, reasons)
    layout, more_reasons = _vmap_or_turns(candidate, limit)
    return Choice(layout, reasons + more_reasons)


def decide_layout(run: PreparedRun) -> Choice:
    """The layout for a run that has none on record. A CPU's needs no measuring."""
    if not run.layout.on_cpu:
        return measure_layout(run)
    reasons = _why_this_mesh(run)
    if len(run.seeds) > run.layout.lanes and not run.mesh.seeds_per_device:
        reasons.append("Seeds take turns, since vmap is slower on a CPU.")
    return Choice(run.layout, reasons)


def settle_layout(run: PreparedRun, folder: epath.Path) -> tuple[PreparedRun, str]:
    """Takes the layout that the run had before on such devices, or else decides on one and records it.

    Returns the run with its whole `mesh` filled in, and a sentence or two about it. A new layout is for the
    unfinished seeds alone, since each spare lane trains a copy.
    """
    situation: dict[str, Json] = {
        "platform": jax.devices()[0].platform,
        "device_kind": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "seeds": len(run.seeds),
        "asked": run.mesh.model_dump(),
    }

    def look_up() -> tuple[list[int], list[LayoutRecord]]:
        ended = read_ended_seeds(folder, run.seeds, run.batching.batch_size)
        # A seed that has ended trains again if its checkpoints are damaged.
        unfinished = [seed for seed in run.seeds if seed not in ended] or list(run.seeds)
        return unfinished, read_description(folder).get("layouts", [])

    unfinished, records = hosts.on_primary(look_up)
    record = next((each for each in records if situation.items() <= each.items()), None)
    if record is None:
        layout, reasons = decide_layout(replace(run, seeds=tuple(unfinished)))
        mesh = {"seed": layout.rows, "data": layout.data_shards}
        decided = {"mesh": mesh, "seeds_per_device": layout.seeds_per_device, "reason": " ".join(reasons)}
        record = cast(LayoutRecord, situation | decided)
        hosts.on_primary(partial(record_layout, folder, record))
    settled = replace(run, mesh=MeshConfig(**record["mesh"], seeds_per_device=record["seeds_per_device"]))
    summary = describe(settled.layout, len(unfinished), run.batching.images)
    return settled, f"Layout: {summary}. {record['reason']}".strip()
