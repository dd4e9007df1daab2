"""`jaxgate explain`."""

import io
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from jaxgate import probes
from jaxgate._io.console import output
from jaxgate._io.storage import as_path, file_name, write_file
from jaxgate.cli.inference import as_input, find_images
from jaxgate.devices import runtime
from jaxgate.errors import InputError, suggestion
from jaxgate.probes.pictures import Cell, Column, draw_grid
from jaxgate.training import StoredRun, open_run

MAX_IMAGES = 32

Pictures = dict[str, list[Column]]


def _labels(runs: list[StoredRun]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    for depth in range(1, 4):
        labels = ["/".join(run.folder.parts[-depth:]) for run in runs]
        if len(set(labels)) == len(labels) and not any(label.startswith("final") for label in labels):
            return labels
    return [f"{index} {label}" for index, label in enumerate(labels, 1)]


def _explain_run(run: StoredRun, label: str, pixels: np.ndarray, arguments: Namespace) -> Pictures:
    model, variables, names = run.model, run.variables(arguments.seed), run.preprocessing.class_names
    images = run.preprocessing.normalise(pixels)
    chances = np.asarray(run.probabilities(variables, pixels))
    classes = chances.argmax(-1)
    if arguments.class_name is not None:
        if arguments.class_name not in names:
            raise InputError(
                f"{label} has no class {arguments.class_name!r}. {suggestion(arguments.class_name, names)}"
            )
        classes[:] = names.index(arguments.class_name)
    pixel = tuple(arguments.pixel or (pixels.shape[1] // 2, pixels.shape[2] // 2))

    def column(title: str, maps: Any, **style: Any) -> Column:
        return Column(f"{label}\n{title}", [Cell(one, **style) for one in maps])

    cams = probes.grad_cam(model, variables, images, arguments.layer, classes)
    captions = [f"{names[chosen]} {row[chosen]:.0%}" for row, chosen in zip(chances, classes, strict=True)]
    cells = [Cell(*parts, limits=(0, 1)) for parts in zip(cams, pixels, captions, strict=True)]
    pictures: Pictures = {"gradcam": [Column(label, cells)], "attention": [], "gates": [], "branches": []}
    mark = ((pixel[0] + 0.5) / pixels.shape[1], (pixel[1] + 0.5) / pixels.shape[2])
    for layer, maps in probes.attention_maps(model, variables, images, pixel).items():
        pictures["attention"].append(column(layer, maps.mean(1), mark=mark))
    for layer, gates in probes.cbam_gates(model, variables, images).items():
        pictures["gates"] += [column(f"{layer} {kind.split('_')[0]}", gate) for kind, gate in gates.items()]
    for layer, maps in probes.branch_maps(model, variables, images).items():
        pictures["branches"].append(column(layer, maps.mean(-1)))
    return pictures


def explain(arguments: Namespace) -> None:
    runs = [open_run(path) for path in arguments.paths if (as_path(path) / "run.json").exists()]
    others = [path for path in arguments.paths if not (as_path(path) / "run.json").exists()]
    if not runs or not others:
        raise InputError("explain needs at least one run (a folder with run.json) and at least one image")
    files = find_images(others)
    if len(files) > MAX_IMAGES:
        raise InputError(f"explain draws at most {MAX_IMAGES} images at a time; got {len(files)}")
    runtime.cache_compilations()
    inputs = [as_input(run, files)[np.arange(len(files))] for run in runs]
    by_run = [_explain_run(*each, arguments) for each in zip(runs, _labels(runs), inputs, strict=True)]

    out = as_path(arguments.out)
    originals = Column(
        "input", [Cell(None, image, Path(f).name) for image, f in zip(inputs[0], files, strict=True)]
    )
    arrays: dict[str, Any] = {}
    for kind in by_run[0]:
        if columns := [column for pictures in by_run for column in pictures[kind]]:
            write_file(out / f"{kind}.png", draw_grid([originals, *columns]))
            arrays |= {
                f"{kind}.{file_name(c.title)}": np.array([cell.values for cell in c.cells]) for c in columns
            }
            output.print(f"Wrote {arguments.out.rstrip('/')}/{kind}.png")
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)
    write_file(out / "maps.npz", packed.getvalue())
