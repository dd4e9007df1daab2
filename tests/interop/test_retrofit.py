import flax.linen as nn
import numpy as np
import pytest

import jaxgate
from jaxgate import InputError, create_model
from jaxgate.interop import retrofit
from tests.helpers import forward, normal, random_variables

X = normal(3, 8, 8, 3)


class Own(nn.Module):
    """Flax's automatic names shift when only some norms are swapped."""

    norms: tuple = (nn.BatchNorm,) * 3
    attention: bool = False
    classes: int = 5

    @nn.compact
    def __call__(self, x, *, train):
        for norm in self.norms:
            x = nn.relu(norm(not train)(nn.Conv(4, (1, 1))(x)))
        x = jaxgate.SelfAttention()(x) if self.attention else x
        return nn.Dense(self.classes)(x.mean((1, 2)))


TRAINED = random_variables(Own(), X, train=False)


def test_a_users_model_keeps_its_outputs_in_both_modes():
    gated = Own((jaxgate.IEBN, nn.BatchNorm, jaxgate.IEBN), attention=True)
    variables = retrofit(gated, TRAINED, X)
    for train in (False, True):
        expected = forward(Own(), TRAINED, X, train=train)
        np.testing.assert_allclose(forward(gated, variables, X, train=train), expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"frozen_gate": True}, {"gate_position": "both", "gate_bias_init": 0.0}])
def test_a_resnet_keeps_its_outputs(options):
    plain = create_model("resnet8", width=2)
    gated = create_model("resnet8", width=2, norm="iebn", **options)
    trained = random_variables(plain, X, train=False)
    actual = forward(gated, retrofit(gated, trained, X), X, train=False)
    np.testing.assert_allclose(actual, forward(plain, trained, X, train=False), atol=1e-5)


def test_a_new_head_must_be_asked_for():
    with pytest.raises(InputError, match=r"Dense_0/\w+ has shape"):
        retrofit(Own(classes=2), TRAINED, X)
    params = retrofit(Own(classes=2), TRAINED, X, fresh=["Dense_0"])["params"]
    assert params["Dense_0"]["bias"].shape == (2,)
    np.testing.assert_array_equal(params["Conv_0"]["kernel"], TRAINED["params"]["Conv_0"]["kernel"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "cbam"}, "weighted"),
        ({"norm": "iebn", "gate_scale_init": 1.0}, "cannot be undone"),
        ({"norm": "group", "norm_groups": 2}, "no place for"),
    ],
)
def test_a_change_that_would_alter_outputs_is_refused(options, message):
    trained = random_variables(create_model("resnet8", width=2), X, train=False)
    with pytest.raises(InputError, match=message):
        retrofit(create_model("resnet8", width=2, **options), trained, X)
