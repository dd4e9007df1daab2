import json
import re
from pathlib import Path

import pytest

from jaxgate import InputError
from jaxgate.config.files import bundled_configs, load_config, load_document
from jaxgate.config.tables import merge
from jaxgate.models import build_model
from jaxgate.study import dry_run, load_study
from jaxgate.training.timing import RunTimes, Time
from scripts.run_tiny_studies import PAPER_STUDIES, on_digits
from tests.helpers import TINY, Tiny

STUDY = {
    "tuning.grid": {"optimizer.learning_rate": [0.1, 0.2]},
    "arms": {"bn": {}, "iebn": {"model.norm": "iebn"}, "frozen": {"role": "control"}},
}
STUDIES = [name for name in bundled_configs() if "arms" in load_document(name)]


def test_a_sweep_compares_arms_within_each_setting():
    arms = load_study(STUDY | {"sweep": {"train.batch_size": [8, 16]}}).arms
    assert [(arm.name, arm.role, arm.against) for arm in arms[3:]] == [
        ("bn batch_size=16", "baseline", None),
        ("iebn batch_size=16", "candidate", "bn batch_size=16"),
        ("frozen batch_size=16", "control", "iebn batch_size=16"),
    ]
    assert arms[4].config(arms[4].trials[1], (0,)).train.batch_size == 16


def test_a_task_or_a_sweep_may_choose_the_base():
    bases = ["quotient44_cifar10", "quotient110_svhn"]
    plan = load_study({"base": "digits", "train.epochs": 2, "tasks.base": bases, "arms": {"a": {}, "b": {}}})
    for arm, base in zip(plan.arms[::2], bases, strict=True):
        assert arm.config({}, (0,)).model_dump(exclude={"description", "seeds"}) == load_config(
            base, {"train.epochs": 2}
        ).model_dump(exclude={"description", "seeds"})
    assert [pair["task"] for pair in plan.comparisons] == [None, *bases]


def test_classes_from_python_are_stored_by_name():
    assert load_study(STUDY, {"model.name": Tiny}).arms[0].settings["model"]["name"] == "tests.helpers:Tiny"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arms.iebn.grid": {"optimizer.momentum": [0.1, 0.5, 0.9]}}, "same number of tuning trials"),
        ({"arms.iebn.optimizer.learning_rate": 0.3}, "set in two of"),
        ({"arms.frozen.control_of": "iebm"}, "Did you mean 'iebn'"),
        ({"arms.iebn.data.split_seed": 1}, "cannot be paired"),
        ({"arms.iebn.modle.norm": "iebn"}, "Did you mean 'arms.iebn.model.norm'"),
        ({"arms.iebn.model.alpha": 1}, "arm 'iebn': model.alpha"),
        ({"tuning.grid.data.split_seed": [0, 1]}, "cannot be tuned"),
        ({"tuning.grid.optimizer.learning_rate": 0.1}, "must be a list"),
        ({"data.validation_fraction": 0}, "needs a validation split"),
        ({"seeds": [1_000_000]}, "fresh"),
        ({"only": ["bm"]}, "no arm 'bm'"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"metric": "loss", "direction": "maximize"}, "needs direction = 'minimize'"),
        ({"guards.loss": 0}, "needs a limit"),
        ({"guards.latency": 1}, "no metric 'latency'"),
        ({"arms": {str(number): {} for number in range(2001)}}, "at most 2,000 arms"),
        ({"margin": 2}, "less than 1"),
        ({"max_seeds": 3}, "at least seeds"),
        ({"seeds": [999_999], "max_seeds": 3}, "fresh"),
        ({"arms.iebn.baseline": ["bn", "frozen"]}, "must name a baseline"),
        ({"objective": "a:b", "metric": "sharpness"}, "Set direction"),
        ({"objective": "a:b", "max_seed": 9}, "Did you mean 'max_seeds'"),
    ],
)
def test_an_unfair_or_mistyped_study_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        load_study(merge(merge({}, STUDY), change))


def test_an_override_that_tuning_would_ignore_is_refused():
    with pytest.raises(InputError, match="would do nothing"):
        load_study(STUDY, ["optimizer.learning_rate=0.3"])


@pytest.mark.parametrize("name", bundled_configs())
def test_every_bundled_config_builds_at_paper_scale(name):
    if name in STUDIES:
        configs = [arm.config(values, (0,)) for arm in load_study(name).arms for values in arm.trials]
    else:
        configs = [load_config(name)]
    assert all(build_model(config.model, 10).num_classes == 10 for config in configs)


def test_the_papers_page_lists_each_study_with_its_runs_and_each_has_looks_and_widening():
    page = (Path(__file__).parents[2] / "docs" / "papers.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"\| `jaxgate study (\w+)` \| (\d+) \|", page))
    assert sorted(listed) == sorted(PAPER_STUDIES)
    for name, runs in listed.items():
        plan = load_study(name)
        assert int(runs) == sum(len(arm.trials) * plan.tuning.seeds + plan.rule.looks[0] for arm in plan.arms)
        assert len(plan.rule.looks) > 1 and plan.widenings and plan.tuning.race


def test_each_depth_of_the_quotient_network_has_its_own_alpha_and_all_share_one_verdict():
    plan = load_study("quotient_depths")
    configs = [arm.config(arm.trials[0], (0,)) for arm in plan.arms if arm.role == "candidate"]
    assert sorted((each.data.source, each.model.name, each.model.alpha) for each in configs) == sorted(
        (f"tfds:{data}", f"resnet{depth}", alpha)
        for data in ("cifar10", "cifar100", "svhn_cropped")
        for depth, alpha in ((44, 1.8), (56, 1.7), (110, 1.5))
    )
    assert [pair["reference"] for pair in plan.comparisons if not pair["task"]] == ["resnet", "additive_twin"]


@pytest.fixture
def given_times(monkeypatch):
    """Stands in for compiling and timing an arm."""
    times = RunTimes(
        compilation=Time(100, 100),
        step=Time(1, 1),
        scored_image=Time(0.5, 0.5),
        checkpoint=Time(7, 7),
        device_bytes=5e6,
    )
    monkeypatch.setattr("jaxgate.training.study_cost.time_run", lambda run: times)


def test_an_estimate_counts_steps_scoring_checkpoints_and_one_compilation_for_a_grid_of_rates(given_times):
    tuning = {"grid": {"optimizer.learning_rate": [0.1, 0.2]}}
    study = TINY | {"seeds": 2, "tuning": tuning, "checkpoint.every_seconds": 1e6, "arms": {"a": {}}}
    tuning_trial = 33 + 0.5 * 3 * 20 + 7
    (arm,) = dry_run(study).arms
    assert arm.seconds == pytest.approx(100 + 4 * tuning_trial + 2 * (tuning_trial + 0.5 * 101))


def test_a_dry_run_times_a_real_step():
    estimate = dry_run(TINY | {"arms": {"a": {}}})
    assert 0 < estimate.compiling_share < 1 and estimate.seconds == estimate.arms[0].seconds > 0


@pytest.mark.parametrize("name", STUDIES)
def test_every_bundled_study_passes_a_dry_run(cli, name, tmp_path, given_times):
    overrides = [f"{key}={json.dumps(value)}" for key, value in on_digits(name).items()]
    output = cli("study", name, *overrides, "--dry-run", "--out", tmp_path / "out")
    assert f"All {len(load_study(name, overrides).arms)} arms can run" in output and " MB" in output
    assert "Warning" not in output
    assert not (tmp_path / "out").exists()
