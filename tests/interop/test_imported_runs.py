"""Whole imports: the run's logits and settings, exports read back, and the start of fine-tuning."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from jaxgate import InputError, create_model
from jaxgate.config import PretrainedConfig, load_config
from jaxgate.interop import from_torch, write_safetensors
from jaxgate.models import check_model, count_parameters
from jaxgate.runs import import_run, load_export, open_run
from jaxgate.training.pretrained import inherit, make_starter
from tests.helpers import Tiny, forward, normal, pixels, random_variables, relative_error
from tests.interop.networks import as_transformers, backbone, head, resnet, torch_logits, under

IMAGES = normal(2, 33, 33, 3)
WEIGHTS = resnet()
NAMES = ("owl", "ant", "elk")


def download(folder, weights, config=None):
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    preparation = {"input_size": [3, 8, 8], "test_input_size": [3, 12, 12], "interpolation": "bilinear"}
    config = {"architecture": "resnet8", "label_names": NAMES, "pretrained_cfg": preparation}
    halves = {key: value.astype(jnp.bfloat16) for key, value in WEIGHTS.items()}
    return import_run(download(folder / "files", halves, config), folder / "run", ["data.mean=[0.25]"])


@pytest.mark.parametrize(
    ("stages", "bottleneck", "first", "in_1x1"),
    [((1, 2, 1), False, True, True), ((1, 1, 1, 1), True, False, True), ((2, 1), True, True, False)],
)
def test_each_stride_of_transformers(tmp_path, torch, stages, bottleneck, first, in_1x1):
    first_stride = 2 if first else 1
    weights = resnet(stages, 7, bottleneck, first_stride=first_stride)
    config = {"model_type": "resnet", "downsample_in_first_stage": first, "downsample_in_bottleneck": in_1x1}
    arrays = under("resnet.", as_transformers(weights)) | head(weights, "classifier.1")
    run = import_run(download(tmp_path / "files", arrays, config), tmp_path / "run")
    expected = torch_logits(torch, weights, IMAGES, first_stride, strided_conv=1 if in_1x1 else None)
    assert relative_error(forward(run.model, run.variables(), IMAGES, train=False), expected) < 1e-5


def test_the_four_stage_cifar_resnet(torch):
    weights = resnet((2, 2, 2, 2))
    model, variables = from_torch({key: torch.tensor(value) for key, value in weights.items()})
    expected = torch_logits(torch, weights, IMAGES)
    assert relative_error(forward(model, variables, IMAGES, train=False), expected) < 1e-5


def test_convolutions_may_have_biases(torch):
    convolutions = {key: kernel for key, kernel in WEIGHTS.items() if kernel.ndim == 4}
    biases = {key.replace("weight", "bias"): kernel[:, 0, 0, 0] for key, kernel in convolutions.items()}
    expected = torch_logits(torch, WEIGHTS | biases, IMAGES)
    assert relative_error(forward(*from_torch(WEIGHTS | biases), IMAGES, train=False), expected) < 1e-5
    assert relative_error(torch_logits(torch, WEIGHTS, IMAGES), expected) > 1e-2


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({key: value for key, value in WEIGHTS.items() if "running" not in key}, "ResNets with batch norm"),
        (WEIGHTS | {"conv1.weight": np.ones((4, 3, 3, 3))}, r"stages put out \[2, 4, 8\] channels"),
    ],
)
def test_another_kind_of_resnet_is_refused_by_its_cause(weights, cause):
    with pytest.raises(InputError, match=cause):
        from_torch(weights)


def test_one_logit_with_two_names_is_a_sigmoid(tmp_path, said):
    weights = resnet(classes=1)
    source = download(tmp_path / "files", weights)
    run = import_run(source, tmp_path / "two", class_names=["healthy", "ill"])
    assert "Warning" not in said.text and run.preprocessing.class_names == ("healthy", "ill")
    found = run.variables()["params"]["head"]
    features = normal(4, 8)
    probabilities = jax.nn.softmax(features @ found["kernel"] + found["bias"])
    expected = jax.nn.sigmoid(features @ weights["fc.weight"][0] + weights["fc.bias"])
    np.testing.assert_allclose(probabilities[:, 1], expected, atol=1e-6)
    assert import_run(source, tmp_path / "one").preprocessing.class_names == ("0",)
    assert "Warning: the head has one logit" in said.text


def test_the_small_stem_resnet18_has_its_usual_size():
    shapes = check_model(create_model("small_stem_resnet18"), (32, 32, 3))
    assert count_parameters(shapes["params"]) == 11_173_962
    with pytest.raises(InputError, match="depths 18, 34"):
        create_model("small_stem_resnet20")


def test_weights_that_diverged_are_refused():
    with pytest.raises(InputError, match=r"'bn1\.running_var' holds NaN or infinity"):
        from_torch(WEIGHTS | {"bn1.running_var": np.full(2, np.inf)})


def test_the_config_beside_the_weights_is_followed(imported):
    known = imported.preprocessing
    assert (known.image_shape, known.interpolation, known.class_names) == ((12, 12, 3), "bilinear", NAMES)
    assert known.mean == (0.25,)
    bias = imported.variables()["params"]["head"]["bias"]
    np.testing.assert_array_equal(
        bias, WEIGHTS["fc.bias"].astype(jnp.bfloat16).astype(np.float32), strict=True
    )


def test_guesses_are_said_and_names_may_repeat(cli, tmp_path):
    config = {"architecture": "resnet50", "label_names": ["a", "b"], "pretrained_cfg": {"crop_pct": 0.9}}
    source = download(tmp_path / "files", WEIGHTS, config)
    (tmp_path / "names.txt").write_text("crane\nkite\ncrane\n")
    message = cli(
        "import", source, "data.std=[1]", "--classes", tmp_path / "names.txt", "--out", tmp_path / "run"
    )
    assert "Assumed data.mean=[0.485,0.456,0.406] data.interpolation=bicubic data.image_size=32." in message
    assert "depth 50, and these weights have depth 8" in message and "ignored 2 class names" in message
    assert open_run(tmp_path / "run").preprocessing.class_names == ("crane", "kite", "crane")


def test_a_publishers_stretch_is_followed(cli, tmp_path):
    preparation = {
        "input_size": [3, 8, 8],
        "crop_pct": 0.5,
        "crop_mode": "squash",
        "interpolation": "nearest",
    }
    source = download(tmp_path / "files", WEIGHTS, {"pretrained_cfg": preparation})
    assert "stretched" in cli("import", source, "--out", tmp_path / "run")
    wide = pixels(1, size=48)[0, :16]
    Image.fromarray(wide).save(tmp_path / "wide.png")
    Image.fromarray(wide[4:12, 13:37:3]).save(tmp_path / "seen.png")
    first, second = (cli("predict", tmp_path / "run", tmp_path / name) for name in ("wide.png", "seen.png"))
    assert first.replace("wide.png", "seen.png").startswith(second)  # a note on the kernels may follow


@pytest.mark.parametrize(
    ("preparation", "cause"), [({"crop_mode": "border"}, "padded"), ({"input_size": [3, 16, 8]}, "16x8")]
)
def test_images_that_cannot_be_prepared_as_published_need_a_choice(cli, tmp_path, preparation, cause):
    source = download(tmp_path / "files", WEIGHTS, {"pretrained_cfg": preparation})
    assert cause in cli("import", source, "--out", tmp_path / "run", status=2)
    cli("import", source, "data.stretch=true", "--out", tmp_path / "run")
    assert open_run(tmp_path / "run").preprocessing.stretch


def test_a_backbone_says_that_it_has_no_head(cli, tmp_path, imported):
    source = download(tmp_path / "files", backbone(WEIGHTS))
    assert "no head" in cli("import", source, "--out", tmp_path / "run")
    Image.fromarray(pixels(1)[0]).save(tmp_path / "photo.png")
    assert "no head" in cli("predict", tmp_path / "run", tmp_path / "photo.png")
    model = create_model("resnet8", 3, width=2, shortcut="conv1x1")
    start = make_starter(PretrainedConfig(run=str(tmp_path / "run")), model, imported.preprocessing)({})
    assert "head" not in start["params"]
    np.testing.assert_array_equal(start["params"]["stem_norm"]["bias"], WEIGHTS["bn1.bias"])


def test_fine_tuning_inherits_and_a_kept_head_follows_the_names(imported):
    with pytest.raises(InputError, match=r"set pretrained\.run"):
        inherit(load_config("finetune"))
    with pytest.raises(InputError, match="use 'jaxgate import'"):
        inherit(load_config("finetune", ["pretrained.run=someone/resnet18"]))
    config = inherit(
        load_config("finetune", {"pretrained": {"run": str(imported.folder), "keep_head": True}})
    )
    assert (config.model.name, config.data.mean, config.data.interpolation) == (
        "resnet8",
        (0.25,),
        "bilinear",
    )
    alphabetical = imported.preprocessing.model_copy(update={"class_names": tuple(sorted(NAMES))})
    start = make_starter(config.pretrained, imported.model, alphabetical)({})
    for name, values in imported.variables()["params"]["head"].items():
        np.testing.assert_array_equal(start["params"]["head"][name], np.asarray(values)[..., [1, 2, 0]])


@pytest.mark.parametrize(
    ("names", "order", "message"),
    [
        (("Ant", "Elk", "Owl"), [1, 2, 0], "'Ant' is 'ant'"),
        (("ant", "bee", "owl"), [0, 1, 2], "by position, not by name: 'ant' is 'owl'"),
    ],
)
def test_a_kept_head_says_how_other_names_were_matched(imported, said, names, order, message):
    config = PretrainedConfig(run=str(imported.folder), keep_head=True)
    renamed = imported.preprocessing.model_copy(update={"class_names": names})
    start = make_starter(config, imported.model, renamed)({})
    bias = np.asarray(imported.variables()["params"]["head"]["bias"])
    np.testing.assert_array_equal(start["params"]["head"]["bias"], bias[order])
    assert message in said.text


def test_an_export_loads_and_imports_as_it_was(cli, tmp_path, imported):
    cli("export", imported.folder, "--out", tmp_path / "model.any")
    (tmp_path / "config.json").write_text("not the export's own")
    export = load_export(tmp_path / "model.any")
    cli("import", tmp_path / "model.any", "--out", tmp_path / "again")
    again = open_run(tmp_path / "again")
    assert export.preprocessing == again.preprocessing == imported.preprocessing
    assert export.config == again.config.model == imported.config.model
    np.testing.assert_equal(
        *jax.device_get(([export.variables, again.variables()], [imported.variables()] * 2))
    )
    assert "only data.*" in cli(
        "import", tmp_path / "model.any", "model.alpha=2", "--out", tmp_path / "x", status=2
    )


def write_export(path, model, variables=None, **changes):
    """A file with the fields of the first release's exports."""
    preprocessing = {"image_shape": [4, 6, 1], "mean": [0.5], "std": [0.5], "crop_fraction": 1.0}
    description = {"model": model, "preprocessing": preprocessing, "class_names": ["a", "b"], "seed": 0}
    write_safetensors(path, variables or {"params": {"x": np.ones(1)}}, description | changes)
    return path


def test_an_export_of_your_own_model_needs_trust(cli, tmp_path):
    variables = random_variables(Tiny(2), normal(1, 4, 6, 1), train=False)
    path = write_export(tmp_path / "own.safetensors", {"name": "tests.helpers:Tiny"}, variables)
    assert "--trust-code" in cli("import", path, "--out", tmp_path / "run", status=2)
    cli("import", path, "--trust-code", "--out", tmp_path / "run")
    run = open_run(tmp_path / "run")
    assert run.preprocessing.image_shape == (4, 6, 1) and relative_error(run.variables(), variables) == 0


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ({"name": "jaxgate.models:ResNet", "options": {"norm": ["python:a:b"]}}, {}, "call python:a:b"),
        ({"name": "resnet8", "attention": "a:b"}, {}, "call a:b"),
        ({"name": "resnet8"}, {"jaxgate_format": 99}, "upgrade jaxgate"),
        ({"name": "resnet8"}, {"class_names": None}, "class_names"),
        ({"name": "resnet8"}, {}, "does not fit"),
    ],
)
def test_an_unsound_export_is_refused(tmp_path, model, changes, cause):
    with pytest.raises(InputError, match=cause):
        load_export(write_export(tmp_path / "bad.safetensors", model, **changes))
