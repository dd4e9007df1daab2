"""Checks a run's step: that the device and sharding keep its result, and how fast it and its input are."""

import re
import time
from contextlib import closing
from dataclasses import replace
from typing import TypedDict

import jax
import numpy as np

from jaxgate._types import PyTree, Variables
from jaxgate.config import Config, MeshConfig, OptimizerConfig
from jaxgate.data import Dataset
from jaxgate.devices import hosts, sweep
from jaxgate.devices.mesh import Layout, most_sharded_layout
from jaxgate.doctor.machine import Check
from jaxgate.training.feeds import TrainingFeed
from jaxgate.training.layouts import decide_layout, describe, widest_vmap
from jaxgate.training.preparing import PreparedRun, prepare_run
from jaxgate.training.program import empty_totals
from jaxgate.training.step import TrainState
from jaxgate.training.timing import Candidate, usable_bytes

# Rounding moves most networks' gradients by far less than this, but a very deep one's by several times more.
_HARMLESS_GAP = 0.01
_MARGIN_OVER_ROUNDING = 3
_GAP_OF_A_FAULT = 0.5  # the least that a missing or doubled sum over devices gives
_COMPARED = ("params", "batch_stats")
_IMAGES_FOR_THE_CPU = 16
_SECONDS_FOR_LAYOUTS = 40  # no further layout is begun after this
_GAIN_WORTH_ADVICE = 1.15  # a brief timing is not more exact than this
_SECONDS_OF_INPUT = 2.0
_BATCHES_OF_INPUT = (8, 200)  # the fewest and the most


def _exposing_the_gradient(config: Config, **train: object) -> Config:
    """Under these settings, a step changes the parameters by exactly their gradient, computed exactly."""
    plain_descent = OptimizerConfig(learning_rate=1.0, momentum=0.0, weight_decay=0.0, schedule="constant")
    exact = config.train.model_copy(update={"dtype": "float32", "matmul_precision": "highest", **train})
    return config.model_copy(update={"optimizer": plain_descent, "train": exact, "mesh": MeshConfig()})


def _rounded_differently(params: PyTree) -> PyTree:
    """Moves each value up or down by about its last bit."""
    random, last_bit = np.random.default_rng(0), np.finfo(np.float32).eps

    def nudge(values: np.ndarray) -> np.ndarray:
        return (values * (1 + last_bit * random.choice([-1, 1], values.shape))).astype(values.dtype)

    return jax.tree.map(nudge, params)


def _change_in_one_step(candidate: Candidate, start: TrainState) -> Variables:
    """What the step adds to the parameters, and to the running statistics."""
    layout = candidate.layout
    carry = sweep.place([(start, empty_totals())], layout)
    end, _ = candidate.run.program.step(layout)(carry, candidate.batch())
    before, after = start.variables, sweep.fetch(end.variables, layout, count=1)[0]
    return {name: jax.tree.map(np.subtract, after[name], before[name]) for name in _COMPARED if name in after}


def _relative_gap(found: Variables, expected: Variables) -> float:
    """The distance between two changes as a share of the expected one, in the collection where it is most."""
    gaps = []
    for name in expected:
        one, other = (np.concatenate(jax.tree.leaves(tree[name]), axis=None) for tree in (found, expected))
        gaps.append(np.linalg.norm(one - other) / max(float(np.linalg.norm(other)), 1e-12))
    return float(np.max(gaps))  # unlike Python's max, this passes a NaN on


def count_all_gathers(program: jax.stages.Compiled) -> int:
    """The places where a compiled program copies every device's part of an array to all the others."""
    return len(re.findall(r" all-gather(?:-start)?\(", program.as_text() or ""))


def _compare(name: str, tried: Candidate, reference: Candidate, words: str, advice: str) -> Check:
    """Takes one step in both. They must agree, up to what rounding does to this network."""
    run = reference.run
    (start,) = run.program.initial_states(run.seeds[:1], run.learning_rate)
    if run.starter is not None:
        start = start.with_variables(run.starter(start.variables))
    expected = _change_in_one_step(reference, start)
    gap = _relative_gap(_change_in_one_step(tried, start), expected)
    summary, facts = f"{words} by {gap:.1e} of its size.", {"gap": gap if np.isfinite(gap) else None}
    allowed = _HARMLESS_GAP
    if gap > allowed:
        nudged = start.replace(params=_rounded_differently(start.params))
        by_rounding = _relative_gap(_change_in_one_step(reference, nudged), expected)
        summary += f" Rounding alone moves this network's step by {by_rounding:.1e}."
        allowed = _MARGIN_OVER_ROUNDING * by_rounding
    if not gap <= allowed:
        advice += ", and report this with the output of 'jaxgate doctor --json'."
        return Check(name, "failed", summary, [advice], facts)
    if allowed >= _GAP_OF_A_FAULT:
        advice = "That could hide a fault. Run 'jaxgate doctor' with no config too."
        return Check(name, "skipped", summary, [advice], facts)
    return Check(name, "ok", summary, facts=facts)


def _on(device: jax.Device, run: PreparedRun) -> Candidate:
    return Candidate(run, Layout.on(np.array([[device]])))


def check_arithmetic(config: Config, dataset: Dataset) -> Check:
    """Takes one step on this process's first device, and one in XLA's plain forms on the CPU."""
    device = jax.local_devices()[0]
    if device.platform == "cpu" and not config.train.fast_paths:
        return Check(
            "arithmetic", "skipped", "This run takes the CPU's plain forms, which are the reference."
        )
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        advice = "Add cpu to JAX_PLATFORMS, as in cuda,cpu."
        return Check("arithmetic", "skipped", "JAX has no CPU device to compare with.", [advice])
    batch = config.train.batch_size
    if not config.foreign_per_batch:  # their share might not divide another batch
        batch = min(batch, config.model.stats_group_size or _IMAGES_FOR_THE_CPU)
    tried = prepare_run(_exposing_the_gradient(config, batch_size=batch), dataset)
    plain = prepare_run(_exposing_the_gradient(config, batch_size=batch, fast_paths=False), dataset)
    where = (
        "in the fast forms" if device.platform == "cpu" else f"on the {device.device_kind}, in full float32,"
    )
    words = f"A step {where} differs from a plain one on the CPU"
    return _compare("arithmetic", _on(device, tried), _on(cpu, plain), words, "Try train.fast_paths=false")


def check_sharding(config: Config, dataset: Dataset) -> Check:
    """Takes one step of the config's network on as many devices as can share its batch, and on one."""
    widest = most_sharded_layout(config.images_per_batch)
    if widest.keeps_batch_whole:
        return Check("sharding", "skipped", "No two devices here can share a batch.")
    run = prepare_run(_exposing_the_gradient(config), dataset)
    sharded = Candidate(run, widest)
    alone = _on(jax.local_devices()[0], run)
    if sharded.compiled is None or alone.device_bytes > usable_bytes():
        return Check("sharding", "skipped", "The whole batch does not fit on one device, to compare with.")

    words = f"A step on {widest.data_shards} devices differs from a step on one"
    check = _compare("sharding", sharded, alone, words, "Set mesh.data=1")
    gathers = count_all_gathers(sharded.compiled)
    check.facts.update(devices=widest.data_shards, all_gathers=gathers)
    if gathers and check.status == "ok":
        advice = (
            f"The step gathers the whole batch in {gathers} places, as mixup and some layers make it do, so "
            "the devices may repeat each other's work. Compare its speed with mesh.data=1."
        )
        return replace(check, status="warning", advice=[advice])
    return check


class _Timing(TypedDict):
    description: str
    settings: str
    images_per_second: float
    device_bytes: float


def _time(candidate: Candidate) -> _Timing:
    run, layout = candidate.run, candidate.layout
    return _Timing(
        description=describe(layout, len(run.seeds), run.batching.images),
        settings=(
            f"mesh.seed={layout.rows} mesh.data={layout.data_shards} "
            f"mesh.seeds_per_device={layout.seeds_per_device}"
        ),
        images_per_second=len(run.seeds) * run.batching.images / candidate.seconds_for_all_seeds,
        device_bytes=candidate.device_bytes,
    )


def _line(timing: _Timing) -> str:
    rate, megabytes = timing["images_per_second"], timing["device_bytes"] / 1e6
    return f"{timing['description']}: {rate:,.0f} images/s, in {megabytes:,.1f} MB a device."


def _check_layouts(chosen: Candidate, reasons: list[str]) -> Check:
    started, limit = time.monotonic(), usable_bytes()
    timings = {chosen.layout: _time(chosen)}
    taking_turns = Candidate(chosen.run, Layout(chosen.layout.mesh, seeds_per_device=1))
    most_sharded = Candidate(chosen.run, most_sharded_layout(chosen.run.batching.images))
    for make in (lambda: taking_turns, lambda: widest_vmap(taking_turns, limit), lambda: most_sharded):
        other = make()  # only now, since finding the widest `vmap` takes compilations
        if other is not None and other.layout not in timings and other.device_bytes <= limit:
            timings[other.layout] = _time(other)
        if hosts.on_primary(lambda: time.monotonic() - started > _SECONDS_FOR_LAYOUTS):
            break

    own, *others = timings.values()
    about_own = " ".join([f"Chosen: {_line(own)}", *reasons])
    summary = "\n".join([about_own, *(f"Other: {_line(other)}" for other in others)])
    facts = {"chosen": own, "others": others}
    fastest = max(timings.values(), key=lambda timing: timing["images_per_second"])
    gain = fastest["images_per_second"] / own["images_per_second"]
    if gain < _GAIN_WORTH_ADVICE:
        return Check("layouts", "ok", summary, facts=facts)
    advice = [f"Try {fastest['settings']}, which ran {gain:.1f} times as fast."]
    return Check("layouts", "warning", summary, advice, facts)


def _check_input(chosen: Candidate) -> Check:
    """Makes batches with no training beside them, and compares their rate with the step's."""
    run, layout = chosen.run, chosen.layout
    feed = TrainingFeed(run.dataset, run.batching, layout)
    fewest, most = _BATCHES_OF_INPUT
    with closing(feed.batches(range(layout.lanes), range(1 + most))) as batches:
        jax.block_until_ready(next(batches))  # starts the decoders
        started, count = time.perf_counter(), 0
        for count, batch in enumerate(batches, start=1):
            jax.block_until_ready(batch)
            if count >= fewest and time.perf_counter() - started > _SECONDS_OF_INPUT:
                break
        own_seconds = (time.perf_counter() - started) / count
    seconds_per_batch = hosts.largest(own_seconds)

    images = layout.lanes * run.batching.images
    supplied, wanted = images / seconds_per_batch, images / chosen.seconds_per_step
    summary = f"The input gives {supplied:,.0f} images/s, and the step takes {wanted:,.0f}."
    facts = {"supplied_images_per_second": supplied, "wanted_images_per_second": wanted}
    if supplied < wanted and feed.advice_if_slow:
        return Check("input", "warning", summary, [feed.advice_if_slow], facts)
    return Check("input", "ok", summary, facts=facts)


def check_speed(run: PreparedRun) -> list[Check]:
    """Times the layout that the run would take against the others, and then its input."""
    choice = decide_layout(run)
    chosen = Candidate(run, choice.layout)
    if chosen.device_bytes > usable_bytes():
        advice = ["Lower train.batch_size or mesh.seeds_per_device, or set train.dtype=bfloat16."]
        return [Check("layouts", "failed", "The step does not fit in a device's memory.", advice)]
    return [_check_layouts(chosen, choice.reasons), _check_input(chosen)]
