"""Trains a transformation network for each norm and seed, and compares their losses and pictures."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from examples.style_transfer.perceptual import load_features, make_objective
from examples.style_transfer.transformer import NORMS, Transformer
from jaxgate.data import images
from jaxgate.data.formats.folders import image_files
from jaxgate.probes.pictures import Cell, Column, draw_grid
from jaxgate.stats.paired import mean_interval
from jaxgate.training import init_state, make_train_step


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.style_transfer", description=__doc__)
    parser.add_argument("--network", required=True, help="an imported ResNet's run, or a VGG-16 weights file")
    parser.add_argument("--content", required=True, type=Path, help="a folder of photographs to train on")
    parser.add_argument("--style", required=True, type=Path, help="the style image")
    parser.add_argument("--show", required=True, type=Path, nargs="+", help="held-out photographs")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--norms", nargs="+", choices=NORMS, default=NORMS)
    parser.add_argument("--style-weight", type=float, default=1.0)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    numbers = {
        "seeds": 3,
        "steps": 20000,
        "batch-size": 4,
        "size": 256,
        "show-size": 256,
        "width": 32,
        "blocks": 5,
    }
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args(argv)
    if arguments.size % 4 or arguments.show_size % 4:
        parser.error("--size and --show-size must be multiples of 4")
    if not arguments.content.is_dir() or not image_files(arguments.content):
        parser.error(f"{arguments.content} is not a folder of images")
    return arguments


def read(path: Path, size: int) -> np.ndarray:
    return images.fit(images.decode(path, str(path), 3), (size, size, 3)) / np.float32(255)


def batches(arguments: argparse.Namespace, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Random crops. They depend on the seed alone, so every norm sees the same ones."""
    files, random = image_files(arguments.content), np.random.RandomState(seed)
    for _ in range(arguments.steps):
        chosen = [files[index] for index in random.randint(len(files), size=arguments.batch_size)]
        shape = (arguments.size, arguments.size, 3)
        crops = [
            images.random_resized_crop(images.decode(file, str(file), 3), shape, random) for file in chosen
        ]
        yield {"image": np.stack(crops) / np.float32(255)}


def train_norm(
    norm: str, objective: Any, held_out: np.ndarray, arguments: argparse.Namespace
) -> Iterator[Any]:
    """For each seed, the stylised held-out images and their losses."""
    model = Transformer(norm, arguments.width, arguments.blocks)
    optimizer = optax.adam(optax.cosine_decay_schedule(arguments.learning_rate, arguments.steps))
    start = jax.jit(lambda seed: init_state(model, optimizer, (arguments.size, arguments.size, 3), seed))
    step = jax.jit(make_train_step(model, optimizer, objective=objective), donate_argnums=0)

    @jax.jit
    def evaluate(variables: Any, photographs: jax.Array) -> Any:
        stylised = model.apply(variables, photographs, train=False)
        return stylised, objective(stylised, {"image": photographs})

    for seed in range(arguments.seeds):
        state = start(seed)
        for batch in batches(arguments, seed):
            state, _ = step(state, batch)
        yield jax.device_get(evaluate(state.variables, held_out))


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    arguments = parse(argv)
    style = read(arguments.style, arguments.show_size)
    held_out = np.stack([read(path, arguments.show_size) for path in arguments.show])
    objective = make_objective(load_features(arguments.network), style, arguments.style_weight)

    def column(title: str, pictures: Any) -> Column:
        return Column(title, [Cell(None, picture) for picture in pictures])

    columns, losses = [column("content", held_out), column("style", [style] * len(held_out))], {}
    print("| Norm | Content loss | Style loss |\n|---|---|---|")
    for norm in arguments.norms:
        pictures, scores = zip(*train_norm(norm, objective, held_out, arguments), strict=True)
        columns.append(column(norm, pictures[0]))
        losses[norm] = {name: [float(score[name]) for score in scores] for name in ("content", "style")}
        summaries = map(mean_interval, losses[norm].values())
        cells = [f"{mean:.3f}" + (f" ± {half:.3f}" if half else "") for mean, _, half in summaries]
        print(f"| {norm} | {' | '.join(cells)} |", flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "stylised.png").write_bytes(draw_grid(columns))
    (arguments.out / "losses.json").write_text(json.dumps(losses, indent=1))
    return losses


if __name__ == "__main__":
    main()
