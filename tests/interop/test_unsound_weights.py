"""Weights that cannot be right are refused, and pruned ones import as PyTorch computes with them."""

import jax
import numpy as np
import pytest
from PIL import Image

from jaxgate import InputError, create_model
from jaxgate.interop import from_torch, read_weights, write_safetensors
from jaxgate.models import check_model
from jaxgate.runs import load_export
from tests.interop.networks import resnet

WEIGHTS = resnet()


def with_one(key, value, dtype=np.float32):
    array = WEIGHTS[key].astype(dtype)
    array.flat[1] = value
    return WEIGHTS | {key: array}


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (with_one("layer1.0.bn1.running_var", -1e-5), "bn1.running_var' holds the negative variance -1e-05"),
        (with_one("fc.bias", np.nan), "'fc.bias' holds NaN"),
        (with_one("bn1.running_mean", -np.inf), "holds NaN or infinity"),
        (with_one("conv1.weight", 1e300, np.float64), "holds NaN or infinity"),
        (with_one("conv1.weight", -1e30), "which overflows"),
        (with_one("conv1.weight", 1j, np.complex64), "no real numbers"),
        (with_one("conv1.weight", "1", str), "no real numbers"),
        (with_one("fc.weight", 127, np.int8), "quantised to int8"),
        (WEIGHTS | {"layer1.0.conv2.weight": np.ones((2, 0, 3, 3))}, "no real numbers"),
        (WEIGHTS | {"layer2.0.conv1.weight": np.ones((3, 2, 3, 3))}, "channels were pruned away"),
    ],
)
def test_values_that_cannot_be_right_are_refused(weights, cause):
    with pytest.raises(InputError, match=cause):
        from_torch(weights)


def test_a_dead_channel_may_have_no_variance():
    _, variables = from_torch(with_one("bn1.running_var", 0))
    assert variables["batch_stats"]["stem_norm"]["var"][1] == 0


def as_module(torch):
    root = torch.nn.Module()
    for key, array in WEIGHTS.items():
        *names, leaf = key.split(".")
        module = root
        for name in names:
            if not hasattr(module, name):
                module.add_module(name, torch.nn.Module())
            module = getattr(module, name)
        module.register_parameter(leaf, torch.nn.Parameter(torch.tensor(array)))
    return root


def import_saved(torch, state_dict, file):
    torch.save({"state_dict": state_dict}, file)
    return from_torch(read_weights(str(file))[0])[1]


def test_a_pruned_checkpoint_gives_the_weights_that_pytorch_computes_with(torch, tmp_path):
    from torch.nn.utils import prune

    network, expected = as_module(torch), dict(WEIGHTS)
    for key in WEIGHTS:
        name, _, leaf = key.rpartition(".")
        if leaf in ("weight", "bias"):
            pruned = prune.l1_unstructured(network.get_submodule(name), leaf, 0.5)
            expected[key] = getattr(pruned, leaf).detach().numpy()
    variables = import_saved(torch, network.state_dict(), tmp_path / "pruned.pt")
    jax.tree.map(np.testing.assert_array_equal, variables, from_torch(expected)[1])
    assert (variables["params"]["head"]["kernel"] == 0).mean() == 0.5


def test_a_mask_that_is_a_parametrization_is_applied_too():
    mask, others = WEIGHTS["fc.weight"] > 0, {key: WEIGHTS[key] for key in WEIGHTS if key != "fc.weight"}
    masked = {"original": WEIGHTS["fc.weight"], "0.mask": mask}
    _, variables = from_torch(others | {f"fc.parametrizations.weight.{key}": masked[key] for key in masked})
    np.testing.assert_array_equal(variables["params"]["head"]["kernel"].T, WEIGHTS["fc.weight"].clip(0))


@pytest.mark.parametrize("layer", ["layer1.0.conv1", "layer3.0.conv2", "fc"])
def test_weights_that_are_computed_or_sparse_get_a_true_refusal(torch, tmp_path, layer):
    for wrap in (torch.nn.utils.spectral_norm, torch.nn.utils.parametrizations.weight_norm):
        network = as_module(torch)
        wrap(network.get_submodule(layer))
        with pytest.raises(InputError, match=f"computes its weights from {layer}"):
            import_saved(torch, network.state_dict(), tmp_path / "net.pt")
    state_dict = as_module(torch).state_dict()
    state_dict[f"{layer}.weight"] = state_dict[f"{layer}.weight"].to_sparse()
    with pytest.raises(InputError, match=f"'{layer}.weight' as a sparse tensor"):
        import_saved(torch, state_dict, tmp_path / "net.pt")


@pytest.mark.parametrize(
    ("value", "std", "cause"), [(-1, 1, "negative variance"), (np.nan, 1, "holds NaN"), (1, 0, "std above 0")]
)
def test_an_export_is_checked_too(tmp_path, value, std, cause):
    shapes = check_model(create_model("resnet8", num_classes=2, width=2), (8, 8, 3))
    description = {
        "model": {"name": "resnet8", "width": 2},
        "preprocessing": {"image_shape": [8, 8, 3], "mean": [0.5], "std": [std]},
        "class_names": ["cat", "dog"],
    }
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, value, np.float32), shapes)
    write_safetensors(tmp_path / "net.safetensors", variables, description)
    with pytest.raises(InputError, match=cause):
        load_export(tmp_path / "net.safetensors")


def test_a_config_behind_a_broken_link_is_refused(tmp_path):
    np.savez(tmp_path / "net.npz", **WEIGHTS)
    (tmp_path / "config.json").symlink_to("../blobs/1f3a")
    with pytest.raises(InputError, match=r"config\.json is a link to"):
        read_weights(str(tmp_path / "net.npz"))


def test_predict_never_answers_nan(cli, tmp_path):
    """Each of these weights could be right, and together they overflow."""
    np.savez(tmp_path / "net.npz", **{key: 1e12 * w if "conv" in key else w for key, w in WEIGHTS.items()})
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")
    cli("import", tmp_path / "net.npz", "--out", tmp_path / "run")
    assert "puts out NaN for" in cli("predict", tmp_path / "run", tmp_path / "red.png", status=2)
