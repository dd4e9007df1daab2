"""Checks jaxgate on an NVIDIA GPU, in parts of under 8 minutes. Each part writes OUT/PART.json.

It runs from a source tree, on generated images, and needs no network, no TFDS and no pytest. With
--rehearse, the CPU stands in for the GPU at smaller sizes, which checks this script and measures nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
SECONDS_FOR_A_PART = 465
# With this optimizer, a step changes the parameters by exactly their gradient.
PLAIN_DESCENT = {"learning_rate": 1.0, "momentum": 0.0, "weight_decay": 0.0, "schedule": "constant"}
# Without a residual path, attention has a gradient from the first step on.
NETWORKS = {
    "screennet": {"name": "screennet"},
    "iebn": {"norm": "iebn"},
    "quotient": {"block": "quotient"},
    "self": {"attention": "self", "attention_residual": "none", "attention_scaled": True},
    "mha": {"attention": "mha", "attention_residual": "none", "num_heads": 2},
    "cbam": {"attention": "cbam", "attention_residual": "none"},
}
Figures = dict[str, Any]
"""What a check measured. "ok" is False if a figure is out of bounds."""


def generated_images(folder: Path, size: int, count: int) -> str:
    """Ten classes, each a colour under noise, so that a network can learn them."""
    random, arrays = np.random.default_rng(0), {}
    colours = random.uniform(48, 208, (10, 1, 1, 3))
    for split, length in (("train", count), ("val", 50), ("test", 100)):
        labels = np.arange(length) % 10
        images = colours[labels] + random.normal(0, 24, (length, size, size, 3))
        arrays |= {f"x_{split}": images.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    np.savez(folder / "images.npz", **arrays)
    return str(folder / "images.npz")


def candidate(config: Any, platform: str | None = None, seeds: int = 1) -> Any:
    import jax

    from jaxgate.data import load_dataset
    from jaxgate.devices.mesh import Layout
    from jaxgate.training.preparing import prepare_run
    from jaxgate.training.timing import Candidate

    run = prepare_run(config, load_dataset(config.data))
    return Candidate(run, Layout.on(np.array([[jax.devices(platform)[0]]]), seeds))


def small_step(folder: Path, network: str, platform: str | None = None, seeds: int = 1, **train: Any) -> Any:
    from jaxgate.config import load_config

    data = {"source": generated_images(folder, 8, 40), "crop_padding": 1, "flip": True}
    model, train = {"name": "resnet8", **NETWORKS[network]}, {"batch_size": 16, **train}
    config = load_config({"data": data, "model": model, "train": train, "optimizer": PLAIN_DESCENT})
    return candidate(config, platform, seeds)


def gradients(step: Any, states: list[Any], layers: str = "") -> np.ndarray:
    """Each state's gradient in the layers whose names begin so, a lane's worth at a time."""
    import jax

    from jaxgate.devices import sweep
    from jaxgate.training.program import empty_totals

    layout, after = step.layout, []
    for first in range(0, len(states), layout.lanes):
        carry = sweep.place(
            [(state, empty_totals()) for state in states[first : first + layout.lanes]], layout
        )
        stepped, _ = step.run.program.step(layout)(carry, step.batch())
        after += sweep.fetch(stepped.params, layout, layout.lanes)
    changes = [jax.tree.map(np.subtract, old.params, new) for old, new in zip(states, after, strict=True)]
    chosen = [change[name] for change in changes for name in sorted(change) if name.startswith(layers)]
    return np.concatenate(jax.tree.leaves(chosen), axis=None)


def gap(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def check_gradient(network: str, folder: Path) -> Figures:
    """In full float32, alone and under `vmap`, against the CPU's plain forms.

    Now and then rounding moves an input of a ReLU across 0, and that seed's gradient by up to a percent. So
    each lane takes three seeds, and is judged by their median.
    """
    reference = small_step(folder, network, "cpu", fast_paths=False)
    states = reference.run.program.initial_states(range(6), 1.0)
    expected, gaps = np.split(gradients(reference, states), 6), {}
    for name, seeds in (("gaps", 1), ("gaps_under_vmap", 2)):
        found = gradients(small_step(folder, network, seeds=seeds, matmul_precision="highest"), states)
        gaps[name] = list(map(gap, np.split(found, 6), expected))
    by_lane = np.reshape(list(gaps.values()), (2, 3, 2))
    return {"ok": bool(np.median(by_lane, 1).max() < 1e-4 and by_lane.max() < 0.03)} | gaps


def check_default_precision(folder: Path) -> Figures:
    reference = small_step(folder, "iebn", "cpu", fast_paths=False)
    states = reference.run.program.initial_states([0], 1.0)
    found = gap(gradients(small_step(folder, "iebn"), states), gradients(reference, states))
    return {"ok": found < 0.1, "gap": found}


def check_initial_weights(folder: Path) -> Figures:
    import jax

    def weights() -> np.ndarray:
        (state,) = small_step(folder, "iebn").run.program.initial_states([3], 1.0)
        return np.concatenate(jax.tree.leaves(state.params), axis=None)

    found = gap(weights(), jax.default_device(jax.devices("cpu")[0])(weights)())
    return {"ok": found < 1e-6, "gap": found}


def check_fused_attention(network: str, seeds: int, folder: Path) -> Figures:
    """Rounding to half precision moves a gradient a lot, so the plain form shows how much to allow."""
    import jax

    reference = small_step(folder, network, "cpu", fast_paths=False)
    states = reference.run.program.initial_states(range(seeds), 1.0)
    expected = gradients(reference, states, "attention")
    steps = [
        small_step(folder, network, None, seeds, dtype="bfloat16", fast_paths=on) for on in (True, False)
    ]
    fast, plain = (gap(gradients(step, states, "attention"), expected) for step in steps)
    uses_cudnn = "__cudnn$fmha" in steps[0].compiled.as_text()
    has_cudnn = float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8
    ok = uses_cudnn == has_cudnn and fast < 2 * plain < 1
    return {"ok": ok, "uses_cudnn": uses_cudnn, "gap": fast, "gap_of_the_plain_form": plain}


def jaxgate(*arguments: object, **variables: str) -> str:
    """Runs a command that must succeed, with these environment variables added. Returns its output."""
    command = [sys.executable, "-m", "jaxgate", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout


def small_run(folder: Path) -> tuple[str, ...]:
    return f"data.source={generated_images(folder, 8, 320)}", "model.width=8", "train.epochs=3"


def check_doctor(folder: Path) -> Figures:
    return json.loads(jaxgate("doctor", *small_run(folder), "--json", "--out", folder))


def check_repeats(settings: tuple[str, ...], folder: Path) -> Figures:
    """Two deterministic runs that compile apart give the same bits."""
    import chex

    from scripts.check_kills import outcome_of

    arguments = ("train", "digits", *small_run(folder), *settings, "train.deterministic=true")
    for name in ("first", "second"):
        jaxgate(*arguments, "--out", folder / name, JAX_COMPILATION_CACHE_DIR=str(folder / f"{name}_cache"))
    (first, first_lines), (second, second_lines) = (outcome_of(folder / name) for name in ("first", "second"))
    chex.assert_trees_all_equal(first, second)
    return {"ok": first_lines == second_lines}


def check_kill(folder: Path) -> Figures:
    """A killed run resumes to the bits of an unbroken one, which then scores the same on the CPU."""
    from scripts.check_kills import SETTINGS, check_kills

    exact = ("train.deterministic=true", "train.matmul_precision=highest")
    during_a_save = check_kills(folder, 1, (*SETTINGS, *small_run(folder), *exact))
    scores = [
        json.loads(jaxgate("eval", folder / "unbroken", "--json", **variables))["seeds"][0]
        for variables in ({}, {"JAX_PLATFORMS": "cpu"})
    ]
    losses, accuracies = ([score[key] for score in scores] for key in ("test_loss", "test_accuracy"))
    ok = bool(np.isclose(*losses, rtol=1e-4)) and accuracies[0] == accuracies[1] > 0.3
    return {"ok": ok, "kills_during_a_save": during_a_save, "losses": losses, "accuracies": accuracies}


def check_shared_study(folder: Path) -> Figures:
    import jax

    arguments = ("study", "quickstart", *small_run(folder), 'only=["bn", "iebn"]', "workers=2", "seeds=3")
    jaxgate(*arguments, "max_seeds=3", "--out", folder / "study")
    runs = [json.loads(file.read_text()) for file in (folder / "study").rglob("run.json")]
    platforms = sorted({layout["platform"] for run in runs for layout in run["layouts"]})
    has_report = (folder / "study" / "report.html").exists()
    return {"ok": platforms == [jax.default_backend()] and has_report, "platforms": platforms}


def time_screening(dtype: str, seeds: int, batch: int, folder: Path) -> Figures:
    """The step of `cifar10_screen`, with its seeds under one `vmap`."""
    from jaxgate.config import load_config

    changes = {
        "data.source": generated_images(folder, 32, 256),
        "train.dtype": dtype,
        "train.batch_size": batch,
    }
    step = candidate(load_config("cifar10_screen", changes), seeds=seeds)
    started = time.perf_counter()
    gigabytes = step.device_bytes / 1e9
    figures = {"compile_seconds": time.perf_counter() - started, "device_gigabytes": gigabytes}
    return figures | {"images_per_second": seeds * batch / step.seconds_per_step}


def time_beside_torch(precision: str, rounds: int, folder: Path) -> Figures:
    """The same network and SGD in both, from the same weights. They must give the same losses."""
    import jax

    from benchmarks import workers
    from benchmarks.__main__ import time_group

    if jax.default_backend() == "gpu" and not workers.in_new_process(workers.torch_has_a_gpu):
        raise RuntimeError("PyTorch finds no GPU, and would be timed on the CPU")
    kinds = tuple(dict.fromkeys(("jaxgate", f"jaxgate{precision}", f"torch.compile{precision}")))
    results = time_group({"screen": kinds}, workers.in_new_process(workers.make_weights, ["screen"]), rounds)
    return {"images_per_second": {kind: float(np.median(results["screen", kind]["rates"])) for kind in kinds}}


def parts(rehearse: bool) -> dict[str, dict[str, Callable[[Path], Figures]]]:
    seed_counts, batch, rounds = ((1, 2), 8, 1) if rehearse else ((1, 8, 32), 128, 7)
    muon = ("model.norm=iebn", "model.attention=cbam", "optimizer.name=muon", "optimizer.learning_rate=0.02")
    vmapped = ("model.attention=self", "train.dtype=bfloat16", "seeds=2", "mesh.seeds_per_device=2")
    return {
        "arithmetic": {
            **{name: partial(check_gradient, name) for name in NETWORKS},
            "default precision": check_default_precision,
            "initial weights": check_initial_weights,
        },
        "attention": {
            "self": partial(check_fused_attention, "self", 1),
            "mha under vmap": partial(check_fused_attention, "mha", 2),
            "repeats in bfloat16 under vmap": partial(check_repeats, vmapped),
        },
        "commands": {
            "doctor": check_doctor,
            "kill": check_kill,
            "repeats with muon": partial(check_repeats, muon),
            "workers that share the device": check_shared_study,
        },
        **{
            dtype: {
                **{f"{seeds} seeds": partial(time_screening, dtype, seeds, batch) for seeds in seed_counts},
                "beside torch.compile": partial(time_beside_torch, suffix, rounds),
            }
            for dtype, suffix in (("float32", ""), ("bfloat16", " bf16"))
        },
    }


def run_checks(part: str, file: Path, rehearse: bool) -> None:
    """Writes the file again after each check, so that a crash or the time limit loses only that one."""
    import jax

    checks = parts(rehearse)[part]
    results: Figures = {name: {"ok": False, "error": "it did not finish"} for name in checks}
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "rehearsal": rehearse}
    for name, check in checks.items():
        file.write_text(json.dumps(report | {"checks": results}, indent=2))
        started = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as folder:
                results[name] = {"ok": True} | check(Path(folder))
        except Exception:
            results[name] = {"ok": False, "error": traceback.format_exc()}
        results[name]["seconds"] = round(time.perf_counter() - started, 1)
        print(f"{part}, {name}: {'ok' if results[name]['ok'] else 'FAILED'}", flush=True)
    file.write_text(json.dumps(report | {"checks": results}, indent=2))
    sys.exit(not all(result["ok"] for result in results.values()))


def run_part(part: str, out: Path, rehearse: bool, seconds: float) -> bool:
    """Runs the part in a process group of its own, which is ended at the time limit."""
    variables = {
        "JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the checks start processes, which share the GPU
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
    }
    file = out / f"{part}.json"
    file.write_text(json.dumps({"error": "the part did not start; see its output"}))
    command = [sys.executable, __file__, part, "--inside", str(file), *["--rehearse"] * rehearse]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"{part}: stopped after {seconds:.0f} s")
            return False
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.check_gpu", description=__doc__)
    parser.add_argument(
        "parts", nargs="+", choices=parts(False), metavar="PART", help=", ".join(parts(False))
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--seconds", type=float, default=SECONDS_FOR_A_PART, help="the limit for each part")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        run_checks(arguments.parts[0], arguments.inside, arguments.rehearse)
    arguments.out.mkdir(parents=True, exist_ok=True)
    passed = [
        run_part(part, arguments.out, arguments.rehearse, arguments.seconds) for part in arguments.parts
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
