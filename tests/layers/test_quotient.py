import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import QuotientBlock, quotient_activation
from tests.helpers import forward, normal, random_variables

X = np.abs(normal(4, 5, 5, 4)) + 0.1


@given(st.floats(1.001, 10))
def test_the_activation_rises_from_zero_through_one_to_alpha(alpha):
    values = np.asarray(quotient_activation(np.array([-1e4, -1, 0, 1, 1e4], np.float32), alpha))
    np.testing.assert_allclose(values[::2], [0, 1, alpha], atol=1e-5)
    assert (np.diff(values) > 0).all()


@pytest.mark.parametrize("alpha", [1, 0.5, -2, math.nan, math.inf])
def test_alpha_must_exceed_one(alpha):
    with pytest.raises(ValueError, match="greater than 1"):
        quotient_activation(X, alpha)


def test_the_twin_adds_what_the_block_multiplies_by():
    variables = random_variables(QuotientBlock(4), X, train=True)
    ratio = forward(QuotientBlock(4), variables, X, train=True) / X
    assert 0 < ratio.min() < 1 < ratio.max() < 1.8
    np.testing.assert_allclose(
        forward(QuotientBlock(4, combine="add"), variables, X, train=True), X + ratio, atol=1e-5
    )


def test_the_shortcuts_activation_can_be_removed():
    variables = random_variables(QuotientBlock(8, 2), X, train=True)
    assert forward(QuotientBlock(8, 2), variables, X, train=True).min() > 0
    assert forward(QuotientBlock(8, 2, shortcut_activation="none"), variables, X, train=True).min() < 0
