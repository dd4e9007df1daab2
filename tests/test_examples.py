import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples import own_devices, own_model
from examples.style_transfer import __main__ as style_transfer
from examples.style_transfer.transformer import NORMS, Transformer
from tests.helpers import normal, pixels, random_variables


def test_own_model():
    assert own_model.main() > 0.8


def test_own_devices():
    from_pmap, from_jit = own_devices.main()
    assert from_pmap == pytest.approx(from_jit, 1e-5)


def test_own_layer_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = "seeds=2 train.epochs=1 data.train_limit=80 model.width=2 mesh.seed=1 mesh.data=1"
    grids = [
        "tuning.grid.optimizer.learning_rate=[0.003, 0.01]",
        "arms.spatial_gate.grid.optimizer.learning_rate=[0.003]",
    ]
    monkeypatch.setattr(sys, "argv", ["example", *small.split(), *grids, "only=['resnet','spatial_gate']"])
    runpy.run_path(str(Path(own_model.__file__).with_name("own_layer_study.py")), run_name="__main__")
    assert (
        "resnet (its baseline)" in capsys.readouterr().out and Path("runs/spatial_gate/report.html").exists()
    )


def test_sklearn_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["example", "seeds=2", "max_seeds=4", "tuning.seeds=1", "tuning.widen=1"]
    )
    runpy.run_path(str(Path(own_model.__file__).with_name("sklearn_study.py")), run_name="__main__")
    assert "relu (its baseline)" in capsys.readouterr().out and Path("runs/tanh/report.html").exists()


@pytest.mark.parametrize("norm", NORMS)
def test_each_norm_builds_its_own_transformer(norm):
    variables = random_variables(Transformer(norm, 4, 1), normal(1, 8, 8, 3), train=False)
    found = (
        "batch_stats" in variables,
        "stem_se" in variables["params"],
        "gate_bias" in variables["params"]["stem_norm"],
    )
    assert found == (norm != "instance", norm == "bn_se", norm == "iebn")


def test_style_transfer_learns_under_a_vgg_shaped_network(tmp_path):
    weights = {}
    for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21):
        weights[f"features.{index}.weight"] = 0.25 * normal(4, 4 if index else 3, 3, 3, seed=index)
        weights[f"features.{index}.bias"] = np.full(4, 0.1, np.float32)
    np.savez(tmp_path / "vgg.npz", **weights)
    picture = tmp_path / "picture.png"
    Image.fromarray(pixels(1, 16)[0]).save(picture)
    command = f"--network {tmp_path}/vgg.npz --content {tmp_path} --style {picture} --show {picture}"
    small = f" --out {tmp_path}/out --norms instance --seeds 1 --size 16 --show-size 16 --width 2 --blocks 0"
    small += " --learning-rate 0.02 --steps"
    before, after = (
        style_transfer.main(f"{command}{small} {steps}".split())["instance"] for steps in (1, 40)
    )
    assert after["style"] < before["style"] and (tmp_path / "out" / "stylised.png").exists()
