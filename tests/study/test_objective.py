"""Studies of a cheap function: tuning, rounds, the protocol, and what survives a failure."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate.errors import RunError
from jaxgate.report import write_report
from jaxgate.study import dry_run, load_study, run_study
from jaxgate.study.grids import next_value
from tests.helpers import contents
from tests.study.objectives import CALLS, STUDY, bowl


@pytest.fixture(autouse=True)
def no_calls():
    CALLS.clear()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return run_study(STUDY, tmp_path_factory.mktemp("study"))


def untuned(**changes):
    return STUDY | {"tuning": None, "rate": 0.1} | changes


def test_widening_finds_the_rate_and_each_arm_stops_once_it_is_settled(expected):
    assert [(c["candidate"], c["verdict"]) for c in expected["comparisons"]] == [
        ("good", "better"),
        ("same", "equivalent"),
    ]
    for arm in expected["arms"]:
        assert arm["chosen"] == {"rate": 0.1}
        assert [trial["values"]["rate"] for trial in arm["trials"]] == [1e-4, 1e-3, 1e-2, 0.1, 1.0]
    base, good, same = (len(arm["seeds"]) for arm in expected["arms"])
    assert good < same == base < 40 and not expected["exploratory"] and not expected["warnings"]
    (registration,) = expected["registrations"]
    assert [look["seeds"] for look in registration["looks"]] == list(range(4, base + 1, 4))


def test_tuning_sees_validation_alone_and_no_call_is_repeated(tmp_path, expected, capsys):
    assert run_study(STUDY, tmp_path)["comparisons"] == expected["comparisons"]
    assert all((trial.split == "validation") == (trial.seed >= 1_000_000) for trial in CALLS)
    assert len({trial.folder for trial in CALLS}) == len(CALLS) and all(t.folder.is_dir() for t in CALLS)
    progress = capsys.readouterr().err
    assert f"{len(CALLS)} trials done, 0 left" in progress and "good against base: better after" in progress
    CALLS.clear()
    assert run_study(STUDY, tmp_path, progress=False) == write_report(tmp_path)
    assert not CALLS and not capsys.readouterr().err


@pytest.mark.parametrize("engine", ["workers", "executor"])
def test_the_comparisons_do_not_depend_on_the_engine(tmp_path, expected, engine):
    with ThreadPoolExecutor(3) as threads:
        results = run_study(STUDY | {engine: 2 if engine == "workers" else threads}, tmp_path)
    assert results["comparisons"] == expected["comparisons"] and bool(CALLS) == (engine == "executor")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_study_ends_as_an_unbroken_one(tmp_path, expected, workers):
    config, out = tmp_path / "study.json", tmp_path / "out"
    config.write_text(json.dumps(load_study(STUDY | {"workers": workers}).document))
    command = [sys.executable, "-m", "jaxgate", "study", config, "--out", out]
    with subprocess.Popen(command, env=os.environ | {"PAUSE": "0.2"}, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(out.glob("arms/good/final*/records/*.json")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    finished = {path: path.stat().st_mtime_ns for path in out.glob("arms/**/records/[0-9]*.json")}
    assert run_study(config, out)["comparisons"] == expected["comparisons"]
    assert finished == {path: path.stat().st_mtime_ns for path in finished}


def test_an_exception_names_the_trial_and_the_mended_function_goes_on(tmp_path):
    def broken(trial):
        return 1 / 0 if (trial.seed, trial.settings["gain"]) == (2, 0.1) else bowl(trial)

    with pytest.raises(RunError, match=r"ZeroDivisionError.* good, seed 2") as failure:
        run_study(untuned(objective=broken), tmp_path)
    assert isinstance(failure.value.__cause__, ZeroDivisionError) and len(CALLS) == 6
    results = run_study(untuned(), tmp_path)
    assert len({trial.folder for trial in CALLS}) == len(CALLS)
    assert any("has changed" in warning for warning in results["warnings"])
    with pytest.raises(InputError, match="has changed"):
        run_study(untuned(objective=broken), tmp_path)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_score_that_is_not_finite_counts_as_the_worst(tmp_path, bad):
    def unstable(trial):
        return bad if trial.settings["gain"] and trial.seed == 1 else bowl(trial)["loss"]

    results = run_study(untuned(objective=unstable, max_seeds=None), tmp_path)
    scores = [[seed["score"] for seed in arm["seeds"]] for arm in results["arms"]]
    assert scores[1][1] == max(*scores[0], *scores[2]) and results["comparisons"][0]["seeds"] == 4
    assert any(warning.startswith("good") for warning in results["warnings"])


@pytest.mark.parametrize("max_seeds", [None, 8])
def test_an_arm_that_always_fails_is_not_equivalent(tmp_path, caplog, max_seeds):
    def fails(trial):
        return {"loss": None} if trial.settings["gain"] else bowl(trial)

    results = run_study(untuned(objective=fails, margin=1, max_seeds=max_seeds), tmp_path)
    assert [row["verdict"] == "equivalent" for row in results["comparisons"]] == [False, True]
    assert "is not finite" in caplog.text and "is not finite" in (tmp_path / "results.md").read_text()


def test_brackets_in_the_folders_path_switch_no_check_off(tmp_path, caplog):
    out = tmp_path / "rate [0.1]"
    run_study(untuned(), out)
    with pytest.raises(InputError, match="other settings"):
        run_study(untuned(), out, ["arms.good.gain=0"])
    assert run_study(untuned(margin=0.5), out)["comparisons"][0]["sentence"].endswith("This is exploratory.")
    assert "margin was 0.015" in caplog.text


def test_deleting_trials_does_not_hide_that_scores_were_seen(tmp_path):
    run_study(untuned(), tmp_path)
    reordered = {name: STUDY["arms"][name] for name in ("base", "same", "good")}
    assert not run_study(untuned(arms=reordered), tmp_path)["exploratory"]
    shutil.rmtree(tmp_path / "arms")
    assert run_study(untuned(), tmp_path, ["arms.good.gain=-0.1"])["exploratory"]


def test_under_a_budget_the_edges_are_those_of_the_values_tried(tmp_path):
    tuning = {"grid": {"rate": [10.0**power for power in range(-2, 6)]}, "trials": 3, "widen": 5}
    results = run_study(STUDY | {"tuning": tuning}, tmp_path)
    assert min(trial["values"]["rate"] for trial in results["arms"][0]["trials"][:3]) == 0.1
    assert results["arms"][0]["trials"][3]["values"] == {"rate": 0.01} and not results["warnings"]


def test_likely_slips_and_failed_tuning_are_warned_of(tmp_path):
    def fails_on_validation(trial):
        return math.nan if trial.split == "validation" else bowl(trial)

    study = STUDY | {
        "objective": fails_on_validation,
        "minimize": True,
        "arms": {"a": {"gain": 0, "Role": "x"}},
    }
    warnings = " ".join(run_study(study, tmp_path)["warnings"])
    assert all(part in warnings for part in ("the key direction?", "the key role?", "not fairly tuned"))


@pytest.mark.parametrize(
    ("returned", "message"),
    [(None, "must return a number"), ("1", "must return"), ({"acc": 1}, r"only \['acc'\]")],
)
def test_what_is_no_score_is_refused(tmp_path, returned, message):
    with pytest.raises(InputError, match=message):
        run_study(untuned(objective=lambda trial: returned), tmp_path)
    assert len(list(tmp_path.glob("arms/*/final/seed_*"))) == 1


@pytest.mark.parametrize(
    "change",
    [{"margin": 0.5}, {"only": ["base", "good"]}, {"max_seeds": 44}, {"seeds": 5}, {"metric": "double"}],
    ids=str,
)
def test_a_protocol_that_changes_after_the_results_is_exploratory(tmp_path, change):
    first = run_study(untuned(), tmp_path)
    for _ in range(2):
        results = run_study(untuned(**change), tmp_path)
        assert results["exploratory"] and len(results["registrations"]) == 2
        assert results["registrations"][0] == first["registrations"][0]
    assert "xploratory" in (tmp_path / "report.html").read_text()


def test_the_protocol_is_stored_before_any_test_score_and_is_free_until_then(tmp_path):
    def stops_at_the_test(trial):
        if trial.split == "test":
            raise KeyboardInterrupt
        return bowl(trial)

    with pytest.raises(KeyboardInterrupt):
        run_study(STUDY | {"objective": stops_at_the_test, "margin": 0.3}, tmp_path)
    assert json.loads((tmp_path / "study.json").read_text())["protocol"]["margin"] == 0.3
    assert not run_study(STUDY, tmp_path, accept_code_change=True)["exploratory"]


@pytest.mark.parametrize("override", ["arms.same.gain=0.5", "metric=los", "objective=math:sqrt"])
def test_a_refused_study_changes_no_file(tmp_path, override):
    run_study(untuned(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError):
        run_study(untuned(), tmp_path, ["seeds=5", override])
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "names", [["study.json"], ["study.json", "records/study.json"], ["results.json"]], ids=str
)
def test_a_damaged_record_is_rebuilt_with_its_protocol(tmp_path, names):
    before = run_study(untuned(), tmp_path)
    for name in names:
        (tmp_path / name).write_text("{")
    assert run_study(untuned(), tmp_path) == before


def test_arms_search_different_spaces_on_one_budget_against_several_baselines(tmp_path):
    arms = {
        "near": {"role": "baseline", "gain": 0, "grid": {"rate": [0.01, 0.1, 1.0]}},
        "far": {"role": "baseline", "gain": 0, "grid": {"rate": [1e-5, 1e-4, 1e-3]}},
        "wide": {"baseline": ["near", "far"], "grid": {"rate": [0.05, 0.1, 0.2], "gain": [0.1, 0.2, 0.3]}},
    }
    with pytest.raises(InputError, match=r"tuning\.trials=3"):
        load_study(STUDY | {"arms": arms})
    results = run_study(STUDY | {"arms": arms, "tuning": {"trials": 3, "widen": 2}}, tmp_path)
    (budget,) = {len(arm["trials"]) for arm in results["arms"]}
    assert budget >= 5 and results["arms"][1]["chosen"] == {"rate": 0.1}
    assert [(c["candidate"], c["reference"]) for c in results["comparisons"]] == [
        ("wide", "near"),
        ("wide", "far"),
    ]


def test_widening_stops_where_an_arm_cannot_be_given_as_many_trials(tmp_path):
    arms = {"base": {"gain": 0}, "named": {"gain": 0, "rate": 0.1, "grid": {"colour": ["a", "b", "c"]}}}
    results = run_study(STUDY | {"arms": arms}, tmp_path)
    assert [len(arm["trials"]) for arm in results["arms"]] == [3, 3]
    assert any("Widening stopped early" in warning for warning in results["warnings"])


def test_settings_have_dotted_keys_and_may_be_objects(tmp_path):
    seen = []

    def record(trial):
        seen.append(trial.settings)
        return trial.settings["f"](trial.seed)

    arm = {"net": {"sizes": (2, 3)}, "data": Path("x")}
    study = {"objective": record, "seeds": 1, "arms": {"a": arm}, "tuning.grid.f": [lambda x: 0, lambda x: 1]}
    assert run_study(study, tmp_path)["arms"][0]["mean"] == 1
    assert seen[0].items() >= {"net.sizes": (2, 3), "data": Path("x")}.items()


def test_a_dry_run_forecasts_the_seeds_and_calls_nothing(cli, tmp_path):
    assert (
        dry_run(STUDY, spread=0.003).forecasts[0.003].seeds
        < dry_run(STUDY, spread=0.02).forecasts[0.02].seeds
    )
    (tmp_path / "s.json").write_text(json.dumps(load_study(STUDY).document))
    assert "0.003: their comparison probably takes" in cli(
        "study", tmp_path / "s.json", "--dry-run", "--spread", 0.003
    )
    assert not CALLS


@pytest.mark.parametrize(
    ("values", "below", "above"),
    [
        ([0.03, 0.1, 0.3], 0.009, 0.9),
        ([0.7, 0.8, 0.9], 0.6, 1.0),
        ([0.1, 0.2, 0.3], 0.05, 0.4),
        ([4, 8, 16], 2, 32),
        ([1, 2, 3], None, 4),
        ([0, 0.5], None, 1.0),
        ([-1, 0, 1], -2, 2),
    ],
)
def test_a_grid_grows_by_its_own_spacing(values, below, above):
    assert (next_value(values, "below"), next_value(values, "above")) == (below, above)


@given(st.lists(st.integers(-999, 999), min_size=2, max_size=6, unique=True), st.sampled_from([1, 0.01]))
def test_a_new_value_lies_past_its_edge_and_keeps_the_grids_type_and_sign(numbers, unit):
    values = [number * unit for number in numbers]
    below, above = next_value(values, "below"), next_value(values, "above")
    assert above is None or (above > max(values) and type(above) is type(values[0]))
    assert below is None or (below < min(values) and (below > 0 or min(values) < 0))
