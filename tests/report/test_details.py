"""The report of trials that keep a prediction for each test example."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from jaxgate.report import analyse_record
from jaxgate.stats import seeds_and_examples_interval
from tests.report.studies import make_record, read_csv, read_page, report

SEEDS, CLASSES = 6, 20
LABELS = np.repeat(np.arange(CLASSES), np.arange(5, 5 + CLASSES))
METRICS = ("accuracy", "top5_accuracy", "balanced_accuracy", "loss")


def by_image(predictions, metric):
    correct = predictions["predicted"] == LABELS
    return {"loss": predictions["losses"], "top5_accuracy": predictions["in_top5"]}.get(metric, correct) * 1.0


@pytest.fixture
def kept():
    random, kept = np.random.default_rng(0), {}
    for name, mean_skill in (("old", 0.0), ("new", 1.0)):
        skill = random.normal(mean_skill, 1, len(LABELS))
        for seed in range(SEEDS):
            margins = skill + random.normal(size=len(LABELS))
            predicted = np.where(margins > 0, LABELS, -1)
            kept[name, seed] = {
                "labels": LABELS,
                "predicted": predicted,
                "in_top5": margins > -1,
                "losses": np.exp(-margins),
            }
    return kept


def stored(folder, kept, metric, looks=None):
    def score(predictions):
        recalls = np.bincount(LABELS, by_image(predictions, metric)) / np.bincount(LABELS)
        return float((recalls if metric == "balanced_accuracy" else by_image(predictions, metric)).mean())

    scores = {arm: [score(kept[arm, seed]) for seed in range(SEEDS)] for arm in ("old", "new")}
    record = make_record(scores, looks, metric, "minimize" if metric == "loss" else "maximize", margin=0.005)
    for arm in record["arms"]:
        arm["setup"] = {"class_names": [f"c{label}" for label in range(CLASSES)]}
        for trial in arm["scores"]:
            trial["predictions"] = f"{arm['name']}{trial['seed']}.npz"
            np.savez(folder / trial["predictions"], **kept[arm["name"], trial["seed"]])
    return record


@pytest.mark.parametrize("metric", METRICS)
def test_each_metric_has_an_interval_over_seeds_and_images(kept, tmp_path, metric):
    (row,) = analyse_record(tmp_path, stored(tmp_path, kept, metric))["comparisons"]
    differences = [by_image(kept["new", s], metric) - by_image(kept["old", s], metric) for s in range(SEEDS)]
    expected = seeds_and_examples_interval(differences, LABELS if metric == "balanced_accuracy" else None)
    assert row["verdict"] == "better" and (row["images_low"], row["images_high"]) == pytest.approx(expected)
    assert row["images_low"] < row["low"] and row["high"] < row["images_high"]


def test_the_interval_over_images_holds_a_sequential_one(kept, tmp_path):
    (row,) = report(tmp_path, stored(tmp_path, kept, "accuracy", [3, 6]))["comparisons"]
    assert row["images_low"] < row["low"] and row["high"] < row["images_high"]
    assert "over seeds and test images" in read_page(tmp_path)[1]


def test_a_seed_without_predictions_leaves_that_interval_out(kept, tmp_path):
    record = stored(tmp_path, kept, "accuracy")
    (tmp_path / "new3.npz").write_text("damaged")
    (row,) = analyse_record(tmp_path, record)["comparisons"]
    assert row["images_low"] is None and row["low"] is not None


@pytest.mark.usefixtures("with_figures")
def test_the_one_class_on_which_the_arms_differ_is_found(kept, tmp_path):
    random = np.random.default_rng(1)
    for (name, _), predictions in kept.items():
        chance = np.where((LABELS == 17) & (name == "new"), 0.1, 0.9)
        predictions["predicted"][:] = np.where(random.random(len(LABELS)) < chance, LABELS, -1)
    record = stored(tmp_path, kept, "accuracy")
    (tmp_path / "new5.npz").unlink()
    (row,) = report(tmp_path, record)["comparisons"]

    (found,) = (entry for entry in row["classes"] if entry["differs"])
    new, old = (
        [np.mean(kept[arm, s]["predicted"][LABELS == 17] == 17) for s in range(5)] for arm in ("new", "old")
    )
    expected = ttest_rel(new, old)
    assert (found["name"], found["examples"], found["seeds"]) == ("c17", 22, 5)
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected.confidence_interval()))
    assert found["p_holm"] == pytest.approx(CLASSES * expected.pvalue)
    assert "new and old differ on 1 of the 20 classes: c17." in read_page(tmp_path)[1]
    assert len(read_csv(tmp_path / "classes.csv")) == CLASSES and (tmp_path / "figures/classes.pdf").exists()

    for file in tmp_path.glob("*.npz"):
        file.unlink()
    assert report(tmp_path, record)["comparisons"][0]["classes"] == []
    assert not list(tmp_path.rglob("classes.*"))
