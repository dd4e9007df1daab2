"""What configs, checkpoints and lists of classes say about some weights."""

import json

import pytest

from jaxgate import InputError
from jaxgate.interop.checkpoint_files import Checkpoint
from jaxgate.interop.published import from_checkpoint, from_config
from jaxgate.interop.weight_files import locate, locate_class_names, read_class_names

TIMM = {"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 224, 224], "crop_pct": 0.95}}
TRANSFORMERS = {"model_type": "resnet", "depths": [3, 4, 6, 3]}


@pytest.mark.parametrize(
    ("architecture", "depth"),
    [("resnet26", 26), ("wide_resnet50_2", 50), ("resnext101_32x8d.fb_wsl", 101), ("gluon_resnet34_v1b", 34)],
)
def test_plain_architectures_are_taken(architecture, depth):
    config = TIMM | {"architecture": architecture, "model_args": {"drop_rate": 0.1, "act_layer": "ReLU"}}
    assert from_config(config, None, "config.json").depth == depth


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (TIMM | {"architecture": "resnetaa50"}, "anti-aliased"),
        ({"architecture": "resnetblur18"}, "anti-aliased"),
        (TIMM | {"architecture": "resnet50_gn"}, "resnet50_gn"),
        (TIMM | {"global_pool": "max"}, "global_pool"),
        (TIMM | {"model_args": {"act_layer": "silu"}}, "act_layer"),
        (TIMM | {"model_args": {"output_stride": 8}}, "output_stride"),
        (TIMM | {"model_args": {"aa_layer": "blur"}}, "aa_layer"),
        (TIMM | {"pretrained_cfg": {"input_size": 224}}, "wrong kind"),
        (TIMM | {"pretrained_cfg": {"std": [0, 1, 1]}}, r"data\.std"),
        (TRANSFORMERS | {"hidden_act": "gelu"}, "hidden_act"),
        (TRANSFORMERS | {"downsample_in_bottleneck": "false"}, "true or false"),
    ],
)
def test_a_config_of_another_network_is_refused(config, cause):
    with pytest.raises(InputError, match=rf"config\.json .*{cause}"):
        from_config(config, None, "config.json")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"arch": "resnetblur50"}, "anti-aliased"),
        ({"hyper_parameters": {"model_name": "resnetaa50.a1h_in1k"}}, "anti-aliased"),
        ({"config": {"model": {"name": "resnetblur18"}}}, "anti-aliased"),
        ({"opt": {"timm_backbone": "hf-hub:timm/resnetaa50.a1h_in1k"}}, "anti-aliased"),
        ({"args": {"model": "resnet50", "gp": "avgmax"}}, "global_pool"),
        ({"args": {"model": "resnet50", "gp": None, "bn_eps": 1e-3}}, "bn_eps"),
        ({"args": {"model": "resnet50", "model_kwargs": {"act_layer": "gelu"}}}, "act_layer"),
    ],
)
def test_a_checkpoint_of_another_network_is_refused(entries, cause):
    with pytest.raises(InputError, match=cause):
        from_checkpoint(entries)


def test_a_checkpoint_gives_its_own_settings():
    arguments = {"img_size": 160, "mean": [0.5] * 3, "std": None, "interpolation": "", "crop_pct": None}
    assert from_checkpoint({"args": arguments}).data == {"mean": [0.5] * 3, "image_size": 160}
    assert from_checkpoint({"args": {"interpolation": 2, "input_size": 64}}).data == {}
    meta = {"cfg": "backbone=dict(depth=50, style='caffe')", "dataset_meta": {"classes": ("b", "a")}}
    published = from_checkpoint({"meta": meta})
    assert published.strides == {"strides_in": "conv1x1"} and published.class_names == ["b", "a"]


@pytest.mark.parametrize("other", [224, [224, 224]])
def test_another_scripts_input_size_does_not_hide_its_image_size(other):
    published = from_checkpoint({"args": {"img_size": 224, "input_size": other, "interpolation": "bicubic"}})
    assert published.data["image_size"] == 224 and published.unmatched is None


def test_a_step_that_the_processor_skips_says_nothing():
    oblong = {"height": 8, "width": 16}
    for processor in ({"size": 8, "crop_size": oblong}, {"size": oblong, "do_resize": False}):
        published = from_config({"model_type": "resnet"}, processor, "config.json")
        assert published.unmatched is None and "stretch" not in published.data


def test_the_arguments_of_torchvision_give_its_crop():
    arguments = {"interpolation": "bilinear", "val_resize_size": 200, "val_crop_size": 180, "classes": ["b"]}
    published = from_checkpoint({"args": arguments})
    assert published.data == {"interpolation": "bilinear", "crop_fraction": 0.9, "image_size": 180}
    assert published.class_names == ["b"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"teacher_model": "resnetblur50"},
        {"model_dir": "runs/resnetblur50"},
        {"note": "next, try resnetaa50"},
        {"model": "resnet_aachen"},
    ],
)
def test_only_the_networks_own_name_makes_it_anti_aliased(arguments):
    assert from_checkpoint({"args": arguments}).data == {}


def test_timm_is_followed_to_its_test_size(said):
    more = {"test_input_size": [3, 288, 288], "test_crop_pct": 1.0, "interpolation": "bilinear"}
    preparation = TIMM["pretrained_cfg"] | more
    for config in (TIMM | {"pretrained_cfg": preparation}, {"architecture": "resnet18"} | preparation):
        data = from_config(config, None, "config.json").data
        assert data == {"image_size": 288, "crop_fraction": 1.0, "interpolation": "bilinear"}
    assert "trained it at 224 pixels and tests it at 288" in said.text


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (
            {"size": 224, "crop_pct": 0.9, "resample": 0},
            {"image_size": 224, "crop_fraction": 0.9, "interpolation": "nearest"},
        ),
        (
            {"size": {"shortest_edge": 384}, "crop_pct": 0.9},
            {"image_size": 384, "crop_fraction": 1, "stretch": True},
        ),
        (
            {"size": {"height": 40, "width": 40}, "do_center_crop": True, "crop_size": 30},
            {"image_size": 30, "crop_fraction": 0.75, "stretch": True},
        ),
        ({"size": 256, "do_center_crop": True, "crop_size": 192}, {"image_size": 192, "crop_fraction": 0.75}),
        ({"do_normalize": False, "image_mean": [0.4]}, {"mean": [0], "std": [1]}),
        ({"do_rescale": False, "image_mean": [127.5], "image_std": 51}, {"mean": [0.5], "std": [0.2]}),
    ],
)
def test_the_processor_of_transformers(processor, expected):
    assert from_config(TRANSFORMERS, processor, "config.json").data == expected


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (
            TRANSFORMERS | {"id2label": {str(n): f"c{n}" for n in (10, *range(10))}},
            [f"c{n}" for n in range(11)],
        ),
        (TRANSFORMERS | {"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}, None),
        (
            TIMM | {"label_names": ["n01", "cat"], "label_descriptions": {"n01": "tench", "cat": "A pet"}},
            ["tench", "cat"],
        ),
        ({"pretrained_cfg": {"label_names": {"1": "b", "0": "a"}}}, ["a", "b"]),
    ],
)
def test_class_names_in_a_config(config, names):
    assert from_config(config, None, "config.json").class_names == names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "crane\r\n\r\n  héron, grey \r\ncrane"),
        ("names.json", '["crane", "héron, grey", "crane"]'),
        ("index.JSON", '{"2": ["n3", "crane"], "0": ["n1", "crane"], "1": ["n2", "héron, grey"]}'),
        ("config.json", '{"id2label": {"0": "crane", "1": "héron, grey", "2": "crane"}}'),
    ],
)
def test_files_of_class_names(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert read_class_names(tmp_path / name) == ["crane", "héron, grey", "crane"]


@pytest.mark.parametrize("text", ['{"1": "a", "2": "b"}', '{"a": 0, "b": 0}', "[", "[" * 100_000, "3"])
def test_names_that_cannot_be_ordered_are_refused(tmp_path, text):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(InputError, match=r"names\.json"):
        read_class_names(tmp_path / "names.json")


def test_the_config_of_something_else_is_ignored_and_a_telling_name_is_not(tmp_path, said):
    (tmp_path / "resnetblur50-84f4748f.pth").touch()
    (tmp_path / "config.json").write_text('{"architecture": "MyNet", "model_type": "bert", "lr": 0.1}')
    with pytest.raises(InputError, match=r"anti-aliased.*rename"):
        locate(str(tmp_path)).published(Checkpoint({}))
    (tmp_path / "last.ckpt").touch()
    assert locate(str(tmp_path / "last.ckpt")).published(Checkpoint({})).data == {}
    assert "ignored" in said.text
    with pytest.raises(InputError, match=r"name one: last\.ckpt, resnetblur50"):
        locate(str(tmp_path))


def test_a_repository_may_have_only_a_pytorch_file(tmp_path, monkeypatch):
    def download(name, file):
        return str((tmp_path / file).resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    (tmp_path / "config.json").write_text(json.dumps(TRANSFORMERS))
    with pytest.raises(InputError, match="cannot fetch someone/resnet"):
        locate("someone/resnet")
    (tmp_path / "pytorch_model.bin").touch()
    assert locate("hf-hub:someone/resnet").weights.name == "pytorch_model.bin"
    (tmp_path / "preprocessor_config.json").write_text('{"size": 64}')
    assert locate("someone/resnet").published(Checkpoint({})).data == {"image_size": 64}


def test_class_names_may_come_from_a_repository(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: f"cache/{name}/{file}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lists").mkdir()
    assert locate_class_names("someone/resnet").as_posix() == "cache/someone/resnet/config.json"
    for mistyped_file in ("lists/names", "list/names.txt"):
        assert locate_class_names(mistyped_file).as_posix() == mistyped_file
