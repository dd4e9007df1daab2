"""Whole studies in seeded simulation: 3 candidates, one baseline, and a look every 6 seeds up to 30."""

import math

import numpy as np
import pytest

from jaxgate.stats import StoppingRule

RULE = StoppingRule(seeds=6, max_seeds=30, margin=0.002)
PAIRS = [(candidate, "baseline") for candidate in "abc"]
SPREAD = 0.00132


def simulate(noise, difference, rule=RULE):
    """Each study's outcomes. `noise` is [studies, 4 arms, seeds]."""
    studies = []
    for baseline, *candidates in noise:
        scores = dict(zip("abc", np.array(candidates) + difference, strict=True))
        studies.append(rule.judge(scores | {"baseline": baseline}, PAIRS))
    return studies


def share_with_a_difference(studies):
    return np.mean([any(outcome.word in ("better", "worse") for outcome in study) for study in studies])


def share_that_ended(word, studies):
    return np.mean([outcome.word == word for study in studies for outcome in study])


@pytest.fixture(scope="module")
def real_noise(fixtures):
    table = np.genfromtxt(fixtures / "data" / "speedrun-accuracies.csv", delimiter=",", names=True)
    return np.random.default_rng(0).choice(table["accuracy_with_tta"], (2000, 4, 30))


def test_real_noise_with_no_difference(real_noise):
    studies = simulate(real_noise, 0.0)
    assert share_with_a_difference(studies) <= 0.05
    assert share_that_ended("equivalent", studies) >= 0.98


def test_real_noise_with_a_difference_of_the_margin(real_noise):
    assert share_that_ended("equivalent", simulate(real_noise[:1000], 0.002)) <= 0.01


def test_real_noise_with_a_difference_of_twice_the_margin(real_noise):
    studies = simulate(real_noise[:1000], 0.004)
    assert share_that_ended("better", studies) == 1
    assert np.mean([max(outcome.seeds for outcome in study) for study in studies]) <= 13


@pytest.mark.parametrize("margin", [0.002, 1e-9], ids=["usual margin", "never equivalent"])
@pytest.mark.parametrize("freedom", [1e9, 3], ids=["normal", "heavy-tailed"])
def test_false_verdicts_stay_within_5_percent(freedom, margin):
    count = 1000
    noise = 0.94 + SPREAD * np.random.default_rng(1).standard_t(freedom, (count, 4, 30))
    studies = simulate(noise, 0.0, StoppingRule(6, 30, margin))
    simulation_error = math.sqrt(0.05 * 0.95 / count)
    assert share_with_a_difference(studies) <= 0.05 + 2 * simulation_error
