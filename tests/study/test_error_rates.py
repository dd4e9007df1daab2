"""Small, seeded runs of `benchmarks/error_rates.py`, which goes through `run_study` and `judge_scores`."""

import pytest
from scipy.stats import binom

from benchmarks.error_rates import GAIN, measure

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("scene", "studies"),
    [
        ("noisy", 100),
        ("near", 100),
        ("one_look", 60),
        ("tasks", 100),
        ("guards", 200),
        ("unpaired_few_noisy", 600),
    ],
)
def test_false_verdicts_stay_within_5_percent(scene, studies):
    assert measure(scene, 0, studies)["differs"] <= binom.isf(0.02, studies, 0.05) / studies


def test_a_gain_is_found_in_few_trials():
    found = measure("gentle", GAIN, 60)
    assert found["better"] >= 0.9 and found["trials"] <= 40
