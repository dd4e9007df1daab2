"""What `train`, `study`, `eval` and `predict` say about data, and what they do with it."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxgate.cli import main
from jaxgate.training import open_run
from tests.data.reading import with_classes, write_tree
from tests.helpers import checked, write_config

SETTINGS = {
    "train": {"epochs": 1, "batch_size": 8, "fast_paths": False},
    "data": {"train_limit": None, "test_limit": None},
}


def train(folder, *overrides):
    config = write_config(folder / "config.json", SETTINGS)
    arguments = ["train", str(config), f"data.source={folder / 'photos'}", "--out", str(folder / "run")]
    assert main([*arguments, *overrides]) == 0
    return arguments


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that takes two splits for its classes, as the first release did."""
    folder = tmp_path_factory.mktemp("trained")
    write_tree(folder / "photos", with_classes({"training_set": 12, "test_set": 8}))
    return folder, train(folder, 'data.splits.train="."')


def test_eval_knows_the_runs_data_wherever_it_lies(cli, trained, tmp_path, monkeypatch):
    folder, _ = trained
    (stored,) = json.loads((folder / "run/results.json").read_text())["seeds"]
    shutil.copytree(folder / "photos", tmp_path / "copy")
    monkeypatch.chdir(folder)
    for source in ("photos", tmp_path / "copy"):
        scored = cli("eval", "run", "--data", source, "--json", as_json=True)
        assert scored["seeds"][0]["test_loss"] == pytest.approx(stored["test_loss"], abs=1e-6)
        assert scored["data"]["is_runs_test_split"] and scored["data"]["training_images"] == 0
    said = cli("eval", "run")
    assert "Scoring 8 images" in said and "held out of" in said and "Warning" not in said
    assert "scored images are also training images" in cli("eval", "run", "data.split_seed=1")


@pytest.mark.parametrize(("suffix", "said"), [("bmp", "also training images"), ("jpg", "near copies")])
def test_eval_warns_of_a_subset_in_another_format_when_the_data_is_gone(cli, trained, tmp_path, suffix, said):
    folder, _ = trained
    (tmp_path / "test_set").mkdir()
    for file in (folder / "photos/test_set/cat").iterdir():
        Image.open(file).save(tmp_path / "test_set" / f"new{file.stem}.{suffix}", quality=90)
    fresh = write_tree(tmp_path / ".fresh", {"test_set": 4}, seed=1)
    away = (folder / "photos").rename(folder / "away")
    try:
        assert said in cli("eval", folder / "run", "--data", tmp_path)
        assert "Warning" not in cli("eval", folder / "run", "--data", fresh)
    finally:
        away.rename(folder / "photos")


def test_a_run_of_the_first_release_opens_and_says_why_it_cannot_resume(cli, trained, tmp_path):
    folder, arguments = trained
    run = shutil.copytree(folder / "run", tmp_path / "run")
    (run / "records/training_images.npz").unlink()
    description = json.loads((run / "run.json").read_text())
    assert (
        description["inputs"]["train"]["fingerprint"] == "4b6c4c91d6bd34fa"
    )  # as that release read these folders
    del description["config"]["data"]["splits"], description["preprocessing"]["value_range"]
    (run / "run.json").write_text(json.dumps(description))

    said = cli(*arguments[:-1], run, status=2)
    assert "took the classes to be test_set, training_set, and they are cat, dog" in said
    assert "cannot resume" in said
    said = cli("eval", run)
    assert "the run's own test split" in said and "took the folders of its data's splits for classes" in said


def test_predict_and_explain_read_raw_files_on_the_runs_scale(cli, tmp_path, capsys):
    values = np.random.RandomState(0).uniform(-300, 600, (40, 8, 8, 3)).astype(np.float32)
    values[0] = np.linspace(0, 1, 192).reshape(8, 8, 3)  # alone, it would be taken to run from black to white
    for index, image in enumerate(values):
        (tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(tmp_path / "photos" / "ab"[index % 2] / f"{index}.tif", image, photometric="rgb")
    train(tmp_path)
    said = capsys.readouterr().err
    assert said.count("Data: ") == 1 and "the validation split has only 3 images" in said

    stored, file = open_run(tmp_path / "run"), tmp_path / "photos/a/0.tif"
    expected = stored.probabilities(stored.variables(), (values[:1] - values.min()) / np.ptp(values))
    (row,) = cli("predict", tmp_path / "run", file, "--json", as_json=True)
    assert row["probability"] == pytest.approx(float(expected.max()), abs=1e-5)
    assert "gradcam.png" in cli("explain", tmp_path / "run", file, "--out", tmp_path / "pictures")
    photo = write_tree(tmp_path / "photo", {".": 1})
    assert "trained on values of another scale" in cli("predict", tmp_path / "run", photo)


def test_a_study_describes_its_data_once(tmp_path, caplog):
    write_tree(tmp_path / "photos", with_classes({"seg_train": 12, "seg_test": 4, "extra": 1}))
    arms = {"a": {}, "b": {"data": {"flip": True}}, "c": {"data": {"std": [0.5]}}}
    base = write_config(tmp_path / "base.json", SETTINGS)
    with caplog.at_level("INFO", "jaxgate"):
        warnings = checked({"base": str(base), "arms": arms, "data.source": str(tmp_path / "photos")})
    assert caplog.text.count("Data: ") == caplog.text.count("Taking the folder seg_test") == 1
    assert sum("not using the folder extra" in warning for warning in warnings) == 1
