import json
import sys
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import jaxgate
from jaxgate.config.files import load_config
from jaxgate.interop import read_weights
from jaxgate.models import count_parameters
from jaxgate.training import open_run, train
from tests.helpers import final_variables, forward, pixels, relative_error, write_folders


@pytest.fixture(scope="module")
def reference(fixtures):
    return fixtures / "reference"


@pytest.fixture(scope="module")
def weights(reference):
    stored = np.load(reference / "quotient14.npz")
    return {key.removeprefix("weights/"): stored[key] for key in stored if key.startswith("weights/")}


def test_safetensors_in_and_out(cli, tmp_path, reference, weights):
    safetensors.numpy.save_file(weights, tmp_path / "in.safetensors")
    (tmp_path / "names.txt").write_bytes("\r\n".join("abcdefghié").encode("utf-8-sig"))
    command = (
        "import",
        tmp_path / "in.safetensors",
        "--out",
        tmp_path / "run",
        "--classes",
        tmp_path / "names.txt",
    )
    cli(*command, "model.alpha=1.7")
    expected = np.load(reference / "quotient14.npz")
    model, variables = jaxgate.load_run(tmp_path / "run", seed=0)
    assert (
        relative_error(forward(model, variables, expected["images"], train=False), expected["eval_logits"])
        < 1e-4
    )
    assert "model.alpha was 1.7" in cli(*command, "model.alpha=1.5", status=2)
    assert "--data" in cli("eval", tmp_path / "run", status=2)

    cli("export", tmp_path / "run", "--out", tmp_path / "out.safetensors")
    with safetensors.safe_open(tmp_path / "out.safetensors", "numpy") as file:
        described = {key: json.loads(value) for key, value in file.metadata().items()}
        exported = traverse_util.unflatten_dict({key: file.get_tensor(key) for key in list(file.keys())}, "/")
    assert described["class_names"] == list("abcdefghié") and described["preprocessing"]["image_shape"] == [
        32,
        32,
        3,
    ]
    assert relative_error(exported, variables) == 0
    assert jaxgate.create_model(num_classes=10, **described["model"]).alpha == 1.7


class Payload:
    def __reduce__(self):
        return print, ("this must never run",)


@pytest.mark.parametrize("zipped", [False, True])
def test_torch_files_are_read_as_weights_only(cli, tmp_path, torch, zipped):
    save = partial(torch.save, _use_new_zipfile_serialization=zipped)
    whole = torch.arange(24.0).reshape(2, 3, 4)
    state = {"view": whole[1:, :, 1::2].transpose(1, 2), "count": torch.tensor(7), "half": whole.half()}
    save(
        {"epoch": 3, "state_dict": state | {"parameter": torch.nn.Parameter(whole, False)}},
        tmp_path / "a.pth",
    )
    read = read_weights(str(tmp_path / "a.pth"))[0]
    for name, expected in (state | {"parameter": whole}).items():
        np.testing.assert_array_equal(np.asarray(read[name]), expected.numpy(), strict=True)
    save({"state_dict": Payload()}, tmp_path / "code.pth")
    message = cli("import", tmp_path / "code.pth", "--out", tmp_path / "other", status=2)
    assert "holds a pickled" in message and "must never run" not in message


def test_a_legacy_file_needs_no_torch_and_is_refused_when_cut_short(cli, tmp_path, reference, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    source = reference / "resnet20-12fca82f.th"
    cli("import", source, "--out", tmp_path / "run")
    assert count_parameters(jaxgate.load_run(tmp_path / "run")[1]["params"]) == 269_722
    for length in (40, 5000, source.stat().st_size - 1):
        (tmp_path / "cut.th").write_bytes(source.read_bytes()[:length])
        assert "damaged" in cli("import", tmp_path / "cut.th", "--out", tmp_path / "other", status=2)


@pytest.mark.parametrize("name", ["absent.pth", "junk.safetensors", "junk.npz", "junk.txt"])
def test_bad_weight_files_are_named(cli, tmp_path, name):
    if name.startswith("junk"):
        (tmp_path / name).write_text("junk")
    assert name in cli("import", tmp_path / name, "--out", tmp_path / "run", status=2)


@pytest.mark.slow
def test_fine_tuning_starts_from_the_pretrained_network(cli, tmp_path, reference):
    cli("import", reference / "cbam8.npz", "data.image_size=4", "--out", tmp_path / "source")
    settings = {
        "pretrained.run": str(tmp_path / "source"),
        "data.source": str(write_folders(tmp_path / "pets", pixels(12), [0, 1] * 6)),
        "model.norm": "iebn",
        "train": {"epochs": 1, "batch_size": 4},
        "optimizer.learning_rate": 1e-12,
        "mesh.data": 1,
    }
    train(load_config(settings), tmp_path / "tuned")
    before, after = (final_variables(tmp_path / name)["params"] for name in ("source", "tuned"))
    np.testing.assert_allclose(after["stem_norm"]["scale"], 2 * before["stem_norm"]["scale"], rtol=1e-6)
    assert relative_error(after["attention1"], before["attention1"]) < 1e-6
    assert after["head"]["bias"].shape == (2,)
    assert open_run(tmp_path / "tuned").preprocessing.mean == open_run(tmp_path / "source").preprocessing.mean
