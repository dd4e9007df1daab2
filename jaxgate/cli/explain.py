"""`jaxgate explain`."""

import io
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxgate import probes
from jaxgate._io.console import output
from jaxgate._io.storage import as_path, file_name, write_file
from jaxgate._kernels.dispatch import fast_paths
from jaxgate._types import PyTree
from jaxgate.cli._stored import as_input, find_images
from jaxgate.devices import runtime
from jaxgate.devices.sweep import Arithmetic
from jaxgate.errors import InputError, suggestion
from jaxgate.probes.pictures import Cell, Column, draw_grid
from jaxgate.runs import StoredRun, open_run
from jaxgate.runs.reading import is_run

MAX_IMAGES = 32

Pixels = Shaped[np.ndarray, "images height width channels"]
Pictures = dict[str, list[Column]]
"""By the name of the picture, its columns."""


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    parser.add_argument("paths", nargs="+", metavar="RUN... IMAGE", help="run folders, then images")
    parser.add_argument("--out", metavar="DIR", required=True)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--layer", help="for Grad-CAM (default: the last feature maps)")
    parser.add_argument("--class", dest="class_name", metavar="NAME", help="default: the predicted class")
    parser.add_argument("--pixel", nargs=2, type=int, metavar=("ROW", "COLUMN"), help="default: the centre")


def _labels(runs: list[StoredRun]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    for depth in range(1, 4):
        labels = ["/".join(run.folder.parts[-depth:]) for run in runs]
        if len(set(labels)) == len(labels) and not any(label.startswith("final") for label in labels):
            return labels
    return [f"{index} {label}" for index, label in enumerate(labels, 1)]


def _classes_to_explain(
    chances: Float[np.ndarray, "images classes"], names: tuple[str, ...], asked: str | None, label: str
) -> Int[np.ndarray, " images"]:
    if asked is None:
        return chances.argmax(-1)
    if asked not in names:
        raise InputError(f"{label} has no class {asked!r}. {suggestion(asked, names)}")
    return np.full(len(chances), names.index(asked))


def _for_display(pixels: Pixels) -> Pixels:
    """Deep images are floats, and pictures are drawn from bytes."""
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).clip(0, 255).astype(np.uint8)


def _explain_run(stored: StoredRun, label: str, pixels: Pixels, arguments: Namespace) -> Pictures:
    model, variables = stored.model, stored.variables(arguments.seed)
    names = stored.preprocessing.class_names
    images = stored.preprocessing.normalise(pixels)
    chances = np.asarray(stored.probabilities(variables, pixels))
    classes = _classes_to_explain(chances, names, arguments.class_name, label)
    _, height, width, _ = pixels.shape
    row, column = arguments.pixel or (height // 2, width // 2)

    def column_of(title: str, maps: Iterable[np.ndarray], mark: tuple[float, float] | None = None) -> Column:
        return Column(f"{label}\n{title}", [Cell(one, mark=mark) for one in maps])

    cams = probes.grad_cam(model, variables, images, arguments.layer, classes)
    captions = [f"{names[chosen]} {each[chosen]:.0%}" for each, chosen in zip(chances, classes, strict=True)]
    cells = [Cell(*parts, limits=(0, 1)) for parts in zip(cams, _for_display(pixels), captions, strict=True)]
    pictures: Pictures = {"gradcam": [Column(label, cells)], "attention": [], "gates": [], "branches": []}
    mark = ((row + 0.5) / height, (column + 0.5) / width)
    for layer, maps in probes.attention_maps(model, variables, images, (row, column)).items():
        pictures["attention"].append(column_of(layer, maps.mean(1), mark))
    for layer, gates in probes.cbam_gates(model, variables, images).items():
        for kind, gate in gates.items():
            pictures["gates"].append(column_of(f"{layer} {kind.removesuffix('_gate')}", np.asarray(gate)))
    for layer, maps in probes.branch_maps(model, variables, images).items():
        pictures["branches"].append(column_of(layer, maps.mean(-1)))
    return pictures


def _write_pictures(by_run: list[Pictures], originals: Column, out: str) -> None:
    arrays: dict[str, PyTree] = {}
    for kind in by_run[0]:
        columns = [column for pictures in by_run for column in pictures[kind]]
        if not columns:
            continue
        write_file(as_path(out) / f"{kind}.png", draw_grid([originals, *columns]))
        output.print(f"Wrote {out.rstrip('/')}/{kind}.png")
        for column in columns:
            arrays[f"{kind}.{file_name(column.title)}"] = np.array([cell.values for cell in column.cells])
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    write_file(as_path(out) / "maps.npz", packed.getvalue())


def run(arguments: Namespace) -> None:
    """Draws Grad-CAM, attention, gates and branches for each run and image."""
    runs = [open_run(path) for path in arguments.paths if is_run(as_path(path))]
    others = [path for path in arguments.paths if not is_run(as_path(path))]
    if not runs or not others:
        raise InputError("explain needs at least one run (a folder with run.json) and at least one image")
    files = find_images(others)
    if len(files) > MAX_IMAGES:
        raise InputError(f"explain draws at most {MAX_IMAGES} images at a time; got {len(files)}")
    runtime.cache_compilations()
    inputs = [as_input(stored, files).images() for stored in runs]
    by_run = []
    for stored, label, pixels in zip(runs, _labels(runs), inputs, strict=True):
        settings = stored.config.train
        with fast_paths(settings.fast_paths), Arithmetic.of(settings).precision():
            by_run.append(_explain_run(stored, label, pixels, arguments))
    originals = [
        Cell(None, image, Path(file).name) for image, file in zip(_for_display(inputs[0]), files, strict=True)
    ]
    _write_pictures(by_run, Column("input", originals), arguments.out)
