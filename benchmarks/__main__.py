"""Runs the benchmarks, and prints Markdown tables."""

import argparse
import os
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks import workers
from benchmarks.networks import NETWORKS
from jaxgate._io.machine import has_accelerator_plugin, visible_gpus

ALL = ("jaxgate", "flax", "torch")
WITH_FALLBACK = (*ALL, "no C++")
OTHER_TORCH_MODES = tuple(workers.TORCH_MODES)[1:] if workers.has_bfloat16() else ("torch.compile",)
CPU_GROUPS = {
    "screen": {
        "screen": ("jaxgate", "torch", *OTHER_TORCH_MODES),
        "screen_self": ("jaxgate",),
        "screen_mha": ("jaxgate",),
    },
    "own_model": {"bn": ("jaxgate", *workers.OWN_MODEL)},
    "convolution": {
        "bn": (*ALL, *OTHER_TORCH_MODES, "no C++"),
        "iebn": (*ALL, *OTHER_TORCH_MODES),
        "quotient": (*ALL, *OTHER_TORCH_MODES),
    },
    "overhead": dict.fromkeys(("bn", "iebn", "bn_projection", "quotient"), ("jaxgate",)),
    "attention": {"self": WITH_FALLBACK, "mha": WITH_FALLBACK},
    "sweep": {"sweep": ("jaxgate", "flax", "seed per core"), "single": ("jaxgate",)},
}
ACCELERATOR_GROUPS = {
    "screen": CPU_GROUPS["screen"] | {"screen": ("jaxgate", "jaxgate bf16", *workers.TORCH_MODES)},
    "convolution": dict.fromkeys(
        ("bn", "iebn", "quotient"), ("jaxgate", "jaxgate bf16", "flax", *workers.TORCH_MODES)
    ),
    "overhead": CPU_GROUPS["overhead"],
    "attention": dict.fromkeys(("self", "mha"), (*ALL, "jaxgate bf16", "torch bf16")),
    "sweep": {"sweep": ("jaxgate", "jaxgate vmap", "flax"), "single": ("jaxgate",)},
}
ON_ACCELERATOR = has_accelerator_plugin() and os.environ.get("JAX_PLATFORMS") != "cpu"
GROUPS = ACCELERATOR_GROUPS if ON_ACCELERATOR else CPU_GROUPS
# Rates on the left are divided by rates on the right, round by round.
PAIRS = {
    "screen": (("screen", "screen_self"), ("screen", "screen_mha")),
    "overhead": (("bn", "iebn"), ("bn_projection", "quotient")),
    "sweep": (("sweep", "single"),),
}


def spread(values: Any, spec: str) -> str:
    low, median, high = np.percentile(values, (25, 50, 75))
    return f"{median:{spec}} ({low:{spec}} to {high:{spec}})"


def time_group(
    group: dict[str, tuple[str, ...]], weights: dict[str, Any], rounds: int, window: float = 0.8
) -> dict[Any, Any]:
    results: dict[Any, Any] = {}
    with ExitStack() as stack:
        processes = {
            (name, kind): stack.enter_context(workers.new_process()) for name in group for kind in group[name]
        }
        for (name, kind), process in processes.items():
            losses, compile_seconds = process.submit(workers.prepare, kind, name, weights[name]).result()
            results[name, kind] = {"losses": losses, "compile": compile_seconds, "rates": []}
            # Later losses depend on the gradients too. The tolerance allows for a GPU's TF32.
            tolerance = 3e-2 if "bf16" in kind else 2e-3  # bfloat16 has 8 bits
            np.testing.assert_allclose(
                losses, results[name, "jaxgate"]["losses"], rtol=tolerance, err_msg=f"{name} {kind}"
            )
        for turn in range(rounds):
            for key in list(processes)[:: -1 if turn % 2 else 1]:
                images = NETWORKS[key[0]].batch_size * NETWORKS[key[0]].seeds
                results[key]["rates"].append(
                    images / processes[key].submit(workers.seconds_per_step, window).result()
                )
        for key, process in processes.items():
            results[key]["peak"] = process.submit(workers.peak_gigabytes).result()
    return results


def print_group(part: str, results: dict[Any, Any], peak_rate: float, flops: dict[str, float]) -> None:
    print("\n| Network | Code | Images/s | jaxgate's lead | Compile s | Peak GB | Of matmul rate |")
    print("|---" * 7 + "|")
    for (name, kind), row in results.items():
        lead = (
            ""
            if kind == "jaxgate"
            else spread(np.divide(results[name, "jaxgate"]["rates"], row["rates"]), ".2f")
        )
        share = np.median(row["rates"]) * flops[name] / peak_rate
        cells = (name, kind, spread(row["rates"], ".0f"), lead, f"{row['compile']:.0f}", f"{row['peak']:.2f}")
        print(f"| {' | '.join(cells)} | {share:.0%} |")
    for name in dict.fromkeys(name for name, kind in results if kind == "torch.compile"):
        modes = {
            kind: results[name, kind]["rates"] for kind in workers.TORCH_MODES if (name, kind) in results
        }
        best = max(modes, key=lambda kind: np.median(modes[kind]))
        lead = np.divide(results[name, "jaxgate"]["rates"], modes[best])
        print(f"\njaxgate's lead over the best PyTorch on {name}, which is {best}: {spread(lead, '.2f')}")
    for left, right in PAIRS.get(part, ()):
        ratios = np.divide(results[left, "jaxgate"]["rates"], results[right, "jaxgate"]["rates"])
        print(f"\njaxgate's rate, {left} over {right}: {spread(ratios, '.2f')}", flush=True)


def print_scaling(rounds: int) -> None:
    from benchmarks.whole_runs import scaled_run

    base, *larger = sizes = ((1, 1280), (10, 1280), (1, 12800))
    seconds, peaks = {size: np.zeros(rounds) for size in sizes}, {}
    # One short run would sample one moment of the machine's drift. Ten of them span the long runs.
    turns = [*[base] * 3, larger[0], *[base] * 4, larger[1], *[base] * 3]
    with ExitStack() as stack:
        processes = {size: stack.enter_context(workers.new_process()) for size in sizes}
        for index in range(rounds):
            for size in turns:
                taken, peaks[size] = processes[size].submit(scaled_run, *size).result()
                seconds[size][index] += taken / turns.count(size)
    print("\n| Seeds | Images | Seconds | Times the first | Peak GB |\n|---|---|---|---|---|")
    for size in sizes:
        cells = (f"{np.median(seconds[size]):.1f}", spread(seconds[size] / seconds[base], ".1f"))
        print(f"| {size[0]} | {size[1]} | {' | '.join(cells)} | {peaks[size]:.2f} |", flush=True)


def main() -> None:
    # Not at the top: each worker imports this module, and PyTorch's must not load JAX.
    from benchmarks.whole_runs import loop_share, streamed_run

    parts = [*GROUPS, "loop", "scaling", "streaming"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=15)
    rivals = ["flax", *workers.TORCH_MODES, *workers.VARIANTS, *workers.ACCELERATOR_MODES]
    parser.add_argument("--without", nargs="+", choices=rivals, default=[], help="rows to leave out")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share one GPU
    if ON_ACCELERATOR:
        if gpus := visible_gpus():
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus[0]  # jaxgate would use them all, and its rivals one
        times_torch = not set(workers.TORCH_MODES) <= set(arguments.without)
        if times_torch and not workers.in_new_process(workers.torch_has_a_gpu):
            parser.error("PyTorch finds no GPU, and would be timed on the CPU; leave it out with --without")

    names = [name for part in arguments.only for name in GROUPS.get(part, ["bn"])]
    weights = workers.in_new_process(workers.make_weights, names)
    device, peak_rate, flops = workers.in_new_process(workers.describe_machine, names)
    print(
        f"{device}, {os.cpu_count()} cores, {peak_rate / 1e9:.0f} GFLOP/s. Medians (quartiles).", flush=True
    )
    for part in arguments.only:
        if part in GROUPS:
            # A gap of a few percent shows through the machine's drift only in many short turns.
            turns = (8 * arguments.rounds, 0.1) if part == "overhead" else (arguments.rounds,)
            group = {
                name: tuple(kind for kind in kinds if kind not in arguments.without)
                for name, kinds in GROUPS[part].items()
            }
            print_group(part, time_group(group, weights, *turns), peak_rate, flops)
        elif part == "scaling":
            print_scaling(max(1, arguments.rounds // 5))
        elif part == "streaming":
            for images in (1000, 10_000):
                print(
                    f"Streaming {images} images: peak {workers.in_new_process(streamed_run, images):.2f} GB"
                )
        else:
            shares = workers.in_new_process(loop_share, weights["bn"], max(1, arguments.rounds // 3))
            print(f"\nThe whole loop against the bare step: {spread(shares, '.0%')}", flush=True)


if __name__ == "__main__":
    main()
