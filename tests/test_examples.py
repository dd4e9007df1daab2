import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples import language_model, own_devices, own_model
from examples.style_transfer import __main__ as style_transfer
from examples.style_transfer.transformer import NORMS, Transformer
from jaxgate import InputError
from jaxgate.testing import assert_causal
from tests.helpers import normal, pixels, random_variables


def test_own_model():
    assert own_model.main() > 0.8


def test_own_devices():
    from_pmap, from_jit = own_devices.main()
    assert from_pmap == pytest.approx(from_jit, 1e-5)


@pytest.mark.slow
def test_own_layer_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = "seeds=2 train.epochs=1 data.train_limit=80 model.width=2 mesh.seed=1 mesh.data=1 workers=1"
    grids = [
        "tuning.grid.optimizer.learning_rate=[0.003, 0.01]",
        "arms.spatial_gate.grid.optimizer.learning_rate=[0.003]",
        *("tuning.seeds=1", "tuning.race=0", "tuning.widen=0"),
    ]
    monkeypatch.setattr(sys, "argv", ["example", *small.split(), *grids, "only=['resnet','spatial_gate']"])
    runpy.run_path(str(Path(own_model.__file__).with_name("own_layer_study.py")), run_name="__main__")
    assert (
        "resnet (its baseline)" in capsys.readouterr().out and Path("runs/spatial_gate/report.html").exists()
    )


def test_sklearn_study(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys,
        "argv",
        ["example", "seeds=2", "max_seeds=4", "tuning.seeds=1", "tuning.race=1", "tuning.widen=1"],
    )
    runpy.run_path(str(Path(own_model.__file__).with_name("sklearn_study.py")), run_name="__main__")
    assert "relu (its baseline)" in capsys.readouterr().out and Path("runs/tanh/report.html").exists()


@pytest.mark.slow
def test_a_pytorch_script_goes_on_trial_as_the_manual_shows(cli, tmp_path, monkeypatch, torch):
    example = Path(own_model.__file__).with_name("torch_script")
    assert (example / "study.toml").read_text() in (example.parents[1] / "docs/scripts.md").read_text()
    monkeypatch.chdir(example)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    small = ["tuning=null", "lr=0.3", "dropout=0", "seeds=1", "max_seeds=null", "trial.timeout=null"]
    cli("study", "study.toml", *small, "--out", tmp_path)
    assert all(arm["mean"] > 0.8 for arm in json.loads((tmp_path / "results.json").read_text())["arms"])


def test_language_model_study_ends_in_a_report(tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text("Größe und Maß.\n" * 60, encoding="utf-8")
    small = "layers=0 width=8 context=4 steps=5 seeds=2 tuning.grid.learning_rate=[0.04]"
    arguments = [str(text), "--out", str(tmp_path / "out"), *small.split(), "only=['layer_norm','gated']"]
    language_model.main(arguments)
    assert "layer_norm (its baseline)" in capsys.readouterr().out and (tmp_path / "out/report.html").exists()

    text.write_text("Another text.\n" * 60, encoding="utf-8")
    with pytest.raises(SystemExit):
        language_model.main(arguments)
    assert "text_checksum" in capsys.readouterr().err


@pytest.mark.parametrize("norm", language_model.NORMS)
def test_the_language_model_cannot_see_the_next_character(norm):
    model = language_model.Transformer(alphabet_size=5, norm=norm, layers=1, width=4, heads=2)
    tokens = np.array([[0, 4, 2, 1]])
    assert_causal(model, random_variables(model, tokens), tokens)


def test_the_language_model_reads_text_as_editors_save_it(tmp_path):
    def read(content):
        (tmp_path / "text").write_bytes(content)
        return language_model.read_corpus(tmp_path / "text", context=4)

    text = "naïve\n" * 20
    clean = read(text.encode())
    assert clean.alphabet_size == 6 and [len(split) for split in clean.splits.values()] == [108, 6, 6]
    np.testing.assert_equal(read(text.replace("\n", "\r\n").encode("utf-8-sig")), clean)
    for content, message in ((text.encode("utf-16"), "as UTF-8"), (b"short", "5 characters.*needs 100")):
        with pytest.raises(InputError, match=message):
            read(content)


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
