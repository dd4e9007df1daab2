import json
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from etils import epath
from scipy.special import log_softmax
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score

import jaxgate
from jaxgate.config import MeshConfig
from jaxgate.data import load_dataset
from jaxgate.devices import sweep
from jaxgate.devices.mesh import choose_layout
from jaxgate.runs.reading import read_predictions
from jaxgate.runs.scoring import Evaluation, Scorer
from jaxgate.training import open_run, train
from jaxgate.training.feeds import TrainingFeed
from jaxgate.training.program import Program, empty_totals
from tests.helpers import final_variables, forward, metric_lines, pixels, prepared, tiny, write_folders


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(tiny({"seeds": [4, 2, 9]}), folder)


def test_results_count_every_test_image_with_the_chosen_variables(run):
    folder, results = run
    assert results == json.loads((folder / "results.json").read_text()) and results["format"] == 1
    dataset = load_dataset(tiny().data)
    for seed in results["seeds"]:
        model, variables = jaxgate.load_run(folder, seed=seed["seed"])
        images = dataset.preprocessing.normalise(dataset.test.images())
        logits = np.asarray(forward(model, variables, images, train=False))
        assert seed["test_examples"] == 101
        assert seed["test_accuracy"] == pytest.approx((logits.argmax(-1) == dataset.test.labels).mean())
        assert seed["test_loss"] == pytest.approx(
            -log_softmax(logits, -1)[np.arange(101), dataset.test.labels].mean(), 1e-4
        )
        assert seed["test_accuracy"] > 0.3
        labels, predicted = dataset.test.labels, logits.argmax(-1)
        assert seed["test_top5_accuracy"] == pytest.approx(top_k_accuracy_score(labels, logits, k=5))
        assert seed["test_balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predicted))
        np.testing.assert_array_equal(read_predictions(epath.Path(folder), seed["seed"]).predicted, predicted)
    assert (
        json.loads((folder / "run.json").read_text())["environments"][0]["versions"]["jax"] == jax.__version__
    )


def test_validation_chooses_the_checkpoint_and_the_test_set_is_read_once(tmp_path, monkeypatch):
    seen, accuracies = [], iter([0.5, 0.9, 0.7, 0.1])

    def evaluate(self, variables, split, layout):
        seen.append((len(split), variables[0]))
        score = dict.fromkeys(("accuracy", "top5_accuracy", "balanced_accuracy"), next(accuracies))
        return [Evaluation(score | {"loss": 1.0, "examples": len(split)}, None)]

    monkeypatch.setattr(Scorer, "evaluate", evaluate)
    for _ in range(2):
        (seed,) = train(tiny(), tmp_path)["seeds"]
    assert [size for size, _ in seen] == [20, 20, 20, 101] and seed["best_epoch"] == 2
    chex.assert_trees_all_equal(seen[1][1], seen[3][1], jax.device_get(jaxgate.load_run(tmp_path)[1]))


def test_a_seed_does_not_depend_on_its_neighbours(run, tmp_path):
    train(tiny({"seeds": [2, 7, 9], "mesh.seeds_per_device": 2}), tmp_path)
    for seed in (2, 9):
        chex.assert_trees_all_close(final_variables(tmp_path, seed), final_variables(run[0], seed), atol=1e-5)
    assert not np.allclose(*(final_variables(tmp_path, seed)["params"]["head"]["kernel"] for seed in (2, 7)))


def batches(config, seeds, steps, rows=1, shards=1):
    mesh = MeshConfig(seed=rows, data=shards, seeds_per_device=len(seeds))
    layout = choose_layout(mesh, len(seeds), 16)
    run = prepared(config)
    return jax.device_get(list(TrainingFeed(run.dataset, run.batching, layout).batches(seeds, steps)))


def test_batches_depend_on_the_seed_and_the_step_alone():
    alone = batches(tiny(), [5], range(25))
    other_arm = tiny({"model.name": "resnet8", "optimizer.name": "adam"})
    for step, batch in enumerate(batches(other_arm, [1, 5], range(9, 25)), 9):
        np.testing.assert_array_equal(batch["image"][1], alone[step]["image"][0])
        assert not np.array_equal(batch["image"][0], batch["image"][1])
    assert len(np.unique(np.concatenate([batch["image"][0] for batch in alone[:11]]), axis=0)) == 176
    assert not np.array_equal(alone[0]["label"], alone[11]["label"])


@pytest.mark.parametrize("mesh", [(1, 1), (2, 4)])
def test_an_accelerators_copy_of_the_data_gives_the_same_batches(mesh, tmp_path, monkeypatch):
    source = str(write_folders(tmp_path, pixels(10, 12), [0, 1] * 5))
    config, fed = tiny({"data.mix_source": source, "data.mix_ratio": 0.25}), []
    for copied in (False, True):
        monkeypatch.setattr("jaxgate.training.feeds._worth_a_copy", lambda *_, copied=copied: copied)
        fed.append(batches(config, [1, 5], range(9, 14), *mesh))
    chex.assert_trees_all_equal(*fed, strict=True)


def test_foreign_images_join_the_batch_and_carry_no_loss(tmp_path):
    source = str(write_folders(tmp_path / "other", pixels(10, 12), [0, 1] * 5))
    config = tiny({"data.mix_source": source, "data.mix_ratio": 0.25, "train.epochs": 1})
    (mixed,), (plain,) = batches(config, [0], range(1)), batches(tiny(), [0], range(1))
    np.testing.assert_array_equal(mixed["label"][0], [*plain["label"][0], -1, -1, -1, -1])
    assert train(config, tmp_path / "run")["seeds"][0]["status"] == "finished"


def test_a_diverged_seed_is_reported_and_the_others_finish(run, tmp_path, monkeypatch, caplog):
    initial_states = Program.initial_states

    def poison(self, seeds, *rest):
        states = zip(seeds, initial_states(self, seeds, *rest), strict=True)
        return [state.replace(rate_scale=np.float32(1e30)) if seed == 7 else state for seed, state in states]

    monkeypatch.setattr(Program, "initial_states", poison)
    sound, broken = train(tiny({"seeds": [2, 7], "mesh.seeds_per_device": 2}), tmp_path)["seeds"]
    assert (broken["status"], broken["test_accuracy"]) == ("diverged", None) and 2 <= broken[
        "diverged_at_step"
    ] <= 3
    assert sound["status"] == "finished" and "Seed 7 diverged" in caplog.text
    chex.assert_trees_all_close(final_variables(tmp_path, 2), final_variables(run[0], 2), atol=1e-5)
    assert "NaN" not in (tmp_path / "results.json").read_text()


def test_on_metrics_gets_each_line_and_its_fault_costs_no_training(run, tmp_path):
    lines, config = [], tiny({"seeds": [4, 2, 9]})

    def track(line):
        lines.append(line | {"seconds": None})
        line.clear()
        if len(lines) == 2:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        train(config, tmp_path, on_metrics=track)
    train(config, tmp_path, on_metrics=track)
    assert sorted(lines, key=lambda line: line["seed"]) == metric_lines(tmp_path) == metric_lines(run[0])


@pytest.mark.parametrize("source", ["digits", None])
def test_the_record_names_the_data_that_was_given(tmp_path, source):
    dataset = replace(load_dataset(tiny().data), source=source)
    train(tiny({"data.source": "tfds:cifar10"}), tmp_path, dataset)
    assert open_run(tmp_path).config.data.source == (source or "(arrays given in Python)")


def test_a_model_without_batch_stats_or_validation_with_tensorboard(tmp_path):
    changes = {"model.options.batch_norm": False, "data.validation_fraction": 0, "log.tensorboard": True}
    assert train(tiny(changes), tmp_path)["seeds"][0]["best_epoch"] == 3
    assert list(jaxgate.load_run(tmp_path)[1]) == ["params"]
    assert any(b"train_loss" in file.read_bytes() for file in (tmp_path / "tensorboard" / "seed_0").iterdir())


@pytest.mark.slow
def test_a_frozen_gate_keeps_its_parameters_in_bfloat16_under_adamw(tmp_path):
    model = {"name": "resnet8", "width": 2, "norm": "iebn", "frozen_gate": True}
    optimizer = {"name": "adamw", "weight_decay": 0.5, "learning_rate": 0.01}
    train(
        tiny({"model": model, "optimizer": optimizer, "train": {"dtype": "bfloat16", "epochs": 1}}), tmp_path
    )
    norm = final_variables(tmp_path)["params"]["stem_norm"]
    assert (
        (norm["gate_bias"] == -1).all() and (norm["scale"] != 1).all() and norm["scale"].dtype == np.float32
    )
    assert open_run(tmp_path).model.dtype is jax.numpy.bfloat16


def test_alternating_flips_show_each_image_from_both_sides_in_two_epochs():
    config = tiny({"data": {"flip": True, "alternate_flips": True, "train_limit": 178}})  # 160 to train on
    sides = {}
    for batch in batches(config, [3], range(30)):
        for image, mirrored in zip(batch["image"][0], batch["mirrored"][0], strict=True):
            sides.setdefault(image.tobytes(), []).append(bool(mirrored))
    assert len(sides) == 160 and {tuple(seen) for seen in sides.values()} == {
        (True, False, True),
        (False, True, False),
    }


def test_the_step_mirrors_the_images_that_the_feed_marks():
    run = prepared(tiny({"data": {"flip": True, "alternate_flips": True}}))
    (state,), (batch,) = (
        run.program.initial_states([0], 0.05),
        batches(run.identity.config, [0], range(1)),
    )
    images, marked = batch["image"], batch["mirrored"]
    by_hand = {
        "image": np.where(marked[..., None, None, None], images[:, :, :, ::-1], images),
        "mirrored": marked & False,
    }

    def loss(batch):
        return run.program.step(run.layout)(sweep.place([(state, empty_totals())], run.layout), batch)[1][
            "loss"
        ]

    assert loss(batch) == loss(batch | by_hand) != loss(batch | {"mirrored": ~marked})


def test_scoring_with_the_mirror_image_averages_the_logits(run):
    stored, dataset = open_run(run[0]), load_dataset(tiny().data)
    variables, images = (
        jax.device_get(stored.variables()),
        dataset.preprocessing.normalise(dataset.test.images()),
    )
    logits = sum(forward(stored.model, variables, x, train=False) for x in (images, images[:, :, ::-1])) / 2
    scorer = Scorer(stored.model, dataset.preprocessing, 16, fast_paths=False, with_mirror=True)
    (found,) = scorer.evaluate([variables], dataset.test, prepared(tiny()).layout)
    expected = -log_softmax(logits, -1)[np.arange(101), dataset.test.labels]
    np.testing.assert_allclose(found.predictions.losses, expected, atol=1e-5)
