import csv
import json
import shlex
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxgate import InputError
from jaxgate.config import DataConfig
from jaxgate.data import load_dataset
from jaxgate.errors import RunError
from jaxgate.report import write_report
from jaxgate.study import run_study
from tests.helpers import TINY, Tiny, checked, contents, write_config
from tests.training.test_faults import after_save

pytestmark = pytest.mark.slow
HOSTILE = "=1+1 <script>../$a_b|é%"
STUDY = TINY | {
    "seeds": 5,
    "tuning": {"grid": {"optimizer.learning_rate": [1e-4, 0.05]}, "widen": 0, "race": 1},
    "arms": {"plain": {}, HOSTILE: {"model.options.blind": True}, "same": {"control_of": HOSTILE}},
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, run_study(STUDY, folder)


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study[0], tmp_path / "copy")


def test_a_crippled_arm_is_worse_than_its_baseline_and_its_control(study):
    folder, results = study
    assert results == json.loads((folder / "results.json").read_text())
    assert [(c["reference"], c["kind"], c["verdict"]) for c in results["comparisons"]] == [
        ("plain", "baseline", "worse"),
        ("same", "control", "worse"),
    ]
    plain, _, same = results["arms"]
    assert [s["test_loss"] for s in plain["seeds"]] == [
        s["test_loss"] for s in same["seeds"]
    ]  # exactly paired
    assert plain["chosen"] == {"optimizer.learning_rate": 0.05} and plain["seconds_to_target"] > 0
    assert any(
        warning.startswith("plain") and "edge of its grid" in warning for warning in results["warnings"]
    )
    assert not set(results["seeds"]) & set(results["tuning_seeds"])


def test_test_labels_change_no_choice(tmp_path):
    digits, outcomes = load_dataset(DataConfig(validation_fraction=0)), []
    for shift in (0, 1):
        train, test, source = digits.train, digits.test, tmp_path / f"{shift}.npz"
        np.savez(
            source,
            x_train=train.images(),
            y_train=train.labels,
            x_test=test.images(),
            y_test=(test.labels + shift) % 10,
        )
        settings = {"data.source": str(source), "only": ["plain"], "seeds": 2}
        outcomes += run_study(STUDY, tmp_path / f"study{shift}", settings)["arms"]
    honest, scrambled = outcomes
    assert honest["mean"] > scrambled["mean"] + 0.2
    for choices in (
        lambda a: (a["trials"], a["chosen"], a["curves"]),
        lambda a: [s["best_epoch"] for s in a["seeds"]],
    ):
        assert choices(honest) == choices(scrambled)
    trials = [json.loads(path.read_text()) for path in (tmp_path / "study0").glob("arms/*/tuning/*/run.json")]
    assert len(trials) == 2 and all("test" not in trial["inputs"] for trial in trials)


def test_adding_seeds_and_arms_repeats_nothing(copy):
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("manifest.json")}
    results = run_study(STUDY, copy, ["seeds=6", "arms.added.baseline=plain"])
    assert all(path.stat().st_mtime_ns == time for path, time in before.items())
    assert [len(arm["seeds"]) for arm in results["arms"]] == [6] * 4


def test_a_changed_arm_is_refused_and_the_report_stands(study, copy):
    with pytest.raises(InputError, match=r"train\.epochs was 3"):
        run_study(STUDY, copy, ["arms.same.train.epochs=2"])
    assert write_report(copy) == study[1]


def test_diverged_seeds_are_shown_and_the_printed_command_reproduces(cli, tmp_path):
    arms = {"sound": {}, "wild": {"optimizer.learning_rate": 1e30}}
    config = write_config(tmp_path / "my study.json", {"arms": arms})
    output = cli("study", config, "--out", tmp_path / "out", "seeds=1")
    assert "1 of its 1 run failed or diverged" in output and "no interval" in output
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["arms"][1]["mean"] is None and results["arms"][1]["seeds"][0]["test_accuracy"] is None
    assert shlex.split(results["command"]) == ["jaxgate", "study", str(config), "seeds=1"]
    again = cli("study", tmp_path / "out" / "config.json", "--out", tmp_path / "out")
    assert again.partition("Report:")[0] == output.partition("Report:")[0]


def test_users_text_stays_text(study):
    folder, tags, text = study[0], [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    assert HOSTILE in text and not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:5] for tag, attributes in tags if tag == "img"] == ["data:"] * 4
    with (folder / "arms.csv").open(newline="", encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["plain", f"'{HOSTILE}", "same"]
    assert r"\textless{}script\textgreater{}../\$a\_b\textbar{}é\%" in (folder / "results.tex").read_text(
        "utf-8"
    ).replace(r"\penalty500{}", "")
    assert r"\<script\>../\$a\_b\|é%" in (folder / "results.md").read_text("utf-8")
    assert len(list((folder / "arms").iterdir())) == 3


def test_report_rebuilds_from_records_without_jax(study, copy):
    (copy / "report.html").unlink()
    code = "import sys; from jaxgate.cli import main; sys.exit(main() or 'jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", copy], check=True)
    assert (copy / "report.html").read_bytes() == (study[0] / "report.html").read_bytes()


def test_probes_reach_the_report(tmp_path):
    probes = {"gates": True, "noise": True, "noise_batch_sizes": [4], "noise_draws": 3, "noise_examples": 1}
    settings = {"model": {"name": "resnet8", "width": 2, "norm": "iebn"}, "train.epochs": 1, "probes": probes}
    (arm,) = run_study(TINY | {"seeds": 2, "arms": {"iebn": settings}}, tmp_path)["arms"]
    assert {row["metric"] for row in arm["gates"]} == {"instance_gate_mean", "instance_gate_spread"}
    assert arm["gates_by_layer"][0]["layer"] == "stem_norm"  # in the order of the network
    assert len(arm["noise"]) == 2 and all(row["low"] < row["mean"] < row["high"] for row in arm["noise"])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Batch noise by layer" in page and "Gate statistics by layer" in page


def test_a_refused_command_leaves_an_unfinished_study_as_it_was(tmp_path):
    plan = TINY | {"seeds": 1, "arms": {"a": {}, "b": {"optimizer.learning_rate": 0.01}}}
    with after_save(1, lambda: 1 / 0), pytest.raises(RunError, match="ZeroDivisionError"):
        run_study(plan, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"train\.epochs was 3"):
        run_study(plan, tmp_path, ["train.epochs=2"])
    assert contents(tmp_path) == before


def test_a_study_resumes_and_reports_with_every_checkpoint_deleted(study, copy):
    for checkpoints in list(copy.rglob("seeds")):
        shutil.rmtree(checkpoints)
    assert write_report(copy) == study[1] == run_study(STUDY, copy)
    assert not list(copy.rglob("seeds"))


@pytest.mark.parametrize("metric", ["loss", "top5_accuracy", "balanced_accuracy"])
def test_the_trainers_other_metrics(copy, metric):
    results = run_study(STUDY, copy, [f"metric={metric}"])
    seed, comparison = results["arms"][0]["seeds"][0], results["comparisons"][0]
    assert seed["score"] == seed[f"test_{metric}"] and results["exploratory"]
    assert comparison["verdict"] == "worse" and (comparison["mean"] > 0) == (metric == "loss")


def test_the_trainer_runs_in_rounds_and_widens_within_what_a_config_allows(tmp_path):
    arms = {"plain": {}, "blind": {"model.options.blind": True}}
    tuning = {"grid": {"optimizer.momentum": [0.0, 0.5]}, "widen": 2}
    settings = {
        "seeds": 3,
        "max_seeds": 30,
        "arms": arms,
        "tuning": tuning,
        "train.epochs": 6,
    }
    results = run_study(TINY | settings, tmp_path)
    (comparison,) = results["comparisons"]
    assert comparison["verdict"] == "worse" and comparison["seeds"] == len(results["seeds"]) <= 9
    assert [len(arm["trials"]) for arm in results["arms"]] == [2, 2]  # a momentum of 1 is no setting


class Fragile(nn.Module):
    num_classes: int
    fails: bool = False

    @nn.compact
    def __call__(self, x, *, train):
        if self.fails:
            jax.debug.callback(lambda: 1 / 0)
        return Tiny(self.num_classes)(x, train=train)


def test_a_point_at_which_training_raises_or_diverges_ranks_last(tmp_path):
    grid = {"model.options.fails": [True, False], "optimizer.learning_rate": [1e30, 0.05]}
    tuning = {"grid": grid, "widen": 0, "seeds": 1, "race": 0}
    study = TINY | {"seeds": 1, "tuning": tuning, "arms": {"a": {"model.name": Fragile}}}
    (arm,) = run_study(study, tmp_path, {"train.epochs": 1})["arms"]
    assert [trial["diverged"] for trial in arm["trials"]] == [1, 1, 1, 0] and arm["mean"] > 0.1


@pytest.mark.parametrize("change", [{"device": "Example 9"}, {"jax": "0.0.1"}], ids=str)
def test_other_libraries_or_devices_need_consent(copy, change):
    file = copy / "records/environment.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=r"would not all run alike.*--accept-code-change"):
        run_study(STUDY, copy, ["seeds=6"])
    assert run_study(STUDY, copy, ["seeds=6"], accept_code_change=True)["arms"][0]["seeds_run"] == 6


def test_workers_train_seed_by_seed_to_the_same_scores(study, tmp_path):
    arms = {"plain": {"optimizer.learning_rate": 0.05}, "other": {"optimizer.learning_rate": 0.01}}
    results = run_study(TINY | {"seeds": 2, "workers": 2, "arms": arms}, tmp_path)
    losses = [[seed["test_loss"] for seed in each["arms"][0]["seeds"][:2]] for each in (results, study[1])]
    assert losses[0] == pytest.approx(losses[1], 1e-4)


def named_gate(gain):
    class Gate(nn.Module):
        num_classes: int

        @nn.compact
        def __call__(self, x, *, train):
            return gain * nn.Dense(self.num_classes)(x.reshape(len(x), -1))

    return Gate


def test_two_classes_with_one_name_are_two_arms(tmp_path):
    arms = {"one": {"model.name": named_gate(1.0)}, "other": {"model.name": named_gate(0.0)}}
    results = run_study(TINY | {"seeds": 1, "arms": arms}, tmp_path)
    assert results["arms"][0]["mean"] > results["arms"][1]["mean"] + 0.2 and not results["warnings"]


def test_settings_with_no_effect_and_arms_that_are_the_same_are_named():
    arms = {
        "bn": {},
        "spelled_out": {"model.shortcut": "pad", "model.attention": "none", "model.width": 16},
        "heads": {"model.attention": "mha"},
        "stray": {"model.attention": "se", "model.alpha": 1.5},
        "twin": {"model.block": "additive_twin"},
        "added": {"model.block": "quotient", "model.combine": "add"},
    }
    shared = {"base": "digits", "model.num_heads": 4, "optimizer.step_factor": 0.5}
    assert [warning.partition(": n")[0] for warning in checked(shared | {"arms": arms})] == [
        "optimizer.step_factor has no effect",
        "stray: model.alpha has no effect",
        "The arms 'bn' and 'spelled_out' are the same",
        "The arms 'twin' and 'added' are the same",
    ]
