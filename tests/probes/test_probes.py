from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image

import jaxgate
from jaxgate import InputError, probes
from tests.helpers import normal, pixels, random_variables

X = normal(4, 6, 6, 4)


class Pooled(nn.Module):
    layer: object = partial(nn.Conv, 4, (1, 1))
    gain: float = 1.0

    @nn.compact
    def __call__(self, x, *, train):
        x = jaxgate.layers.common.apply_layer(self.layer, x, name="layer", train=train)
        return nn.Dense(3, name="head")(
            jaxgate.layers.common.Tap(name="out")(self.gain * x).mean((1, 2)) / self.gain
        )


def build(layer, **fields):
    model = Pooled(partial(layer, **fields))
    return model, random_variables(model, X, train=False)


def test_grad_cam_has_its_closed_form_on_a_pooled_linear_head():
    model, variables = build(nn.Conv, features=4, kernel_size=(1, 1))
    p, classes = variables["params"], np.array([0, 2, 1, 2])
    maps = X @ p["layer"]["kernel"][0, 0] + p["layer"]["bias"]
    predicted = (maps.mean((1, 2)) @ p["head"]["kernel"] + p["head"]["bias"]).argmax(-1)
    for asked, used in ((classes, classes), (None, predicted)):
        expected = np.einsum("bhwc,cb->bhw", maps, p["head"]["kernel"][:, used]).clip(0)
        actual = probes.grad_cam(model, variables, X, classes=asked)
        np.testing.assert_allclose(actual, expected / expected.max((1, 2), keepdims=True), atol=1e-5)


def test_grad_cam_is_zero_on_an_all_negative_map():
    model, variables = build(nn.PReLU)
    variables["params"]["head"]["kernel"] = -np.ones((4, 3), np.float32)
    np.testing.assert_array_equal(probes.grad_cam(model, variables, np.abs(X), "layer"), np.zeros((4, 6, 6)))
    with pytest.raises(InputError, match="Did you mean 'layer'"):
        probes.grad_cam(model, variables, X, "layr")
    with pytest.raises(InputError, match="0 to 2"):
        probes.grad_cam(model, variables, X, classes=3)


POOL, LABELS = normal(2000, 2, 2, 4) + normal(2000, 1, 1, 4, seed=1), np.arange(2000) % 3


def noise(model, variables, **options):
    rows = probes.batch_noise(model, variables, POOL, LABELS, examples=4, **options)
    return np.array([[row["activation"], row["gradient"]] for row in rows])


def test_group_norm_has_no_batch_noise():
    np.testing.assert_array_equal(noise(*build(nn.GroupNorm, num_groups=2), batch_sizes=[4]), [[0, 0]])


def test_batch_norms_noise_falls_as_one_over_the_batch_size():
    sizes = [16, 64, 256]
    measured = noise(*build(nn.BatchNorm), batch_sizes=sizes, draws=32)
    np.testing.assert_allclose(np.polyfit(np.log(sizes), np.log(measured), 1)[0], -1, atol=0.2)


def test_a_constant_rescaling_does_not_count_as_less_noise():
    model, variables = build(nn.BatchNorm)
    plain, scaled = (
        noise(model.clone(gain=gain), variables, batch_sizes=[8], layers=["out"]) for gain in (1, 0.269)
    )
    assert plain.min() > 0
    np.testing.assert_allclose(scaled, plain, rtol=1e-3)


def test_gate_statistics():
    model, variables = build(jaxgate.IEBN)
    p = variables["params"]["layer"]
    gate = np.asarray(jax.nn.sigmoid(X.mean((1, 2)) * p["gate_scale"] + p["gate_bias"]))
    expected = {"instance_gate_mean": gate.mean(), "instance_gate_spread": gate.std(0).mean()}
    assert probes.gate_statistics(model, variables, X)["layer"] == pytest.approx(expected, 1e-4)
    frozen = probes.gate_statistics(*build(jaxgate.IEBN, frozen_gate=True), X)["layer"]
    assert frozen == {"instance_gate_mean": pytest.approx(0.26894, 1e-4), "instance_gate_spread": 0}


def test_quotient_maps_and_their_saturation():
    model, variables = build(jaxgate.QuotientBlock, features=4)
    variables["params"]["layer"]["norm2"] = {"scale": np.zeros(4), "bias": np.array([-9.0, 0, 0, 9])}
    assert probes.gate_statistics(model, variables, X) == {"layer": {"quotient_saturation": 0.5}}
    np.testing.assert_allclose(
        probes.branch_maps(model, variables, X)["layer"][0, 0, 0], [0, 1, 1, 1.8], atol=1e-3
    )


def test_an_attention_map_is_the_row_that_the_layer_used():
    model, variables = build(jaxgate.SelfAttention)
    p, weights = variables["params"]["layer"], probes.attention_maps(model, variables, X, (1, 4))["layer"]
    attended = np.einsum("bhw,bhwc->bc", weights[:, 0], X @ p["value"]["kernel"] + p["value"]["bias"])
    output = probes.layer_outputs(model, variables, X, ["layer"])["layer"]
    np.testing.assert_allclose(output[:, 1, 4], X[:, 1, 4] + p["residual_weight"] * attended, atol=1e-5)
    assert probes.gate_statistics(model, variables, X)["layer"] == {"attention_weight": p["residual_weight"]}


def test_cbams_gates_are_the_ones_that_it_applied():
    model, variables = build(jaxgate.CBAM)
    gates = probes.cbam_gates(model, variables, X)["layer"]
    expected = X + X * gates["channel_gate"][:, None, None] * gates["spatial_gate"][..., None]
    np.testing.assert_allclose(
        probes.layer_outputs(model, variables, X, ["layer"])["layer"], expected, atol=1e-5
    )


@pytest.mark.slow
def test_explain_draws_runs_side_by_side(cli, tmp_path, fixtures):
    for name in ("mha8", "cbam8"):
        cli("import", fixtures / "reference" / f"{name}.npz", "data.image_size=8", "--out", tmp_path / name)
    Image.fromarray(pixels(1, 20)[0]).save(tmp_path / "$a.png")
    command = "explain", tmp_path / "mha8", tmp_path / "cbam8", tmp_path / "$a.png", "--out", tmp_path / "out"
    cli(*command, "--layer", "stage2", "--class", "3")
    for name in ("gradcam", "attention", "gates", "branches"):
        with Image.open(tmp_path / "out" / f"{name}.png") as picture:
            assert np.asarray(picture).std() > 0
    assert np.load(tmp_path / "out" / "maps.npz")["gradcam.cbam8"].shape == (1, 4, 4)
    assert "Did you mean" in cli(*command, "--layer", "stag2", status=2)
