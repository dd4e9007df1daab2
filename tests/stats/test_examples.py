import tracemalloc

import numpy as np
import pytest
from scipy.special import ndtr

from jaxgate import InputError
from jaxgate.stats import compare, examples, seeds_and_examples_interval

CLASS_SHARES = np.array([0.6, 0.3, 0.1])
CLASS_GAINS = np.array([0.0, 0.2, 0.5])


def simulate(random, metric, seeds, count=300):
    """Differences by seed and example, the classes to balance, and the true mean difference.

    A network's margin on an example has parts from the example, the arm on it, the seed, and noise.
    """
    classes = random.choice(3, count, p=CLASS_SHARES)
    difficulty = random.normal(size=count)

    def margins(gain):
        by_example = gain + difficulty + random.normal(0, 0.5, count)
        return by_example + random.normal(0, 0.05, (seeds, 1)) + random.normal(0, 0.5, (seeds, count))

    reference, candidate = margins(1.0), margins(1.0 + CLASS_GAINS[classes])
    variance = 1 + 0.5**2 + 0.05**2 + 0.5**2
    if metric == "loss":  # log-normal, so a few examples carry much of it
        by_class = np.exp(variance / 8) * (np.exp(-(1 + CLASS_GAINS) / 2) - np.exp(-1 / 2))
        return np.exp(-candidate / 2) - np.exp(-reference / 2), None, by_class @ CLASS_SHARES
    differences = (candidate > 0).astype(float) - (reference > 0)
    by_class = ndtr((1 + CLASS_GAINS) / np.sqrt(variance)) - ndtr(1 / np.sqrt(variance))
    if metric == "balanced":
        return differences, classes, by_class.mean()
    return differences, None, by_class @ CLASS_SHARES


@pytest.mark.parametrize("seeds", [3, 20])
@pytest.mark.parametrize("metric", ["accuracy", "balanced", "loss"])
def test_coverage(metric, seeds, monkeypatch):
    monkeypatch.setattr(examples, "_RESAMPLES", 100)  # for speed; the variance does not depend on it
    random, covered = np.random.default_rng(0), []
    for _ in range(250):
        differences, classes, truth = simulate(random, metric, seeds)
        if interval := seeds_and_examples_interval(differences, classes):
            covered.append(interval[0] <= truth <= interval[1])
    assert len(covered) > 240 and np.mean(covered) >= 0.92
    assert seeds == 3 or np.mean(covered) <= 0.985


def test_it_is_seeded_and_holds_the_interval_over_seeds_alone():
    differences, _, _ = simulate(np.random.default_rng(0), "accuracy", 5)
    low, high = seeds_and_examples_interval(differences)
    over_seeds = compare(np.zeros(5), differences.mean(axis=1))
    assert low < over_seeds.low and over_seeds.high < high
    assert seeds_and_examples_interval(differences) == (low, high)


def test_memory_does_not_grow_with_the_seeds():
    random = np.random.default_rng(0)
    shared = random.normal(size=50_000)
    tracemalloc.start()
    seeds_and_examples_interval(shared + random.normal(size=50_000) for _ in range(30))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6e6  # all 30 seeds at once are 12 MB


@pytest.mark.parametrize("differences", [[], [[1, 0]], [[1, 0], [0, 1]]])
def test_no_interval_is_invented(differences):
    assert seeds_and_examples_interval(differences) is None


@pytest.mark.parametrize("differences", [[[1, 0], [1]], [[1, np.nan], [1, 0]], [[], []]])
def test_ragged_or_missing_differences_are_refused(differences):
    with pytest.raises(InputError):
        seeds_and_examples_interval(differences)
