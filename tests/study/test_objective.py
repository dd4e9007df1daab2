"""Studies of a cheap function: tuning, rounds, the protocol, and what survives a failure."""

import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate.errors import RunError
from jaxgate.report import write_report
from jaxgate.study import dry_run, load_study, run_study
from jaxgate.study.grids import next_value
from tests.files import contents
from tests.study import objectives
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
@pytest.mark.slow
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


def test_an_exception_names_the_trial_and_the_mended_function_needs_consent(tmp_path):
    def broken(trial):
        return 1 / 0 if (trial.seed, trial.settings["gain"]) == (2, 0.1) else bowl(trial)

    with pytest.raises(RunError, match=r"ZeroDivisionError.* good, seed 2.*--accept-code-change") as failure:
        run_study(untuned(objective=broken), tmp_path)
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert "1 / 0" in (tmp_path / "failure.txt").read_text()
    with pytest.raises(InputError, match="--accept-code-change"):
        run_study(untuned(), tmp_path)
    results = run_study(untuned(), tmp_path, accept_code_change=True)
    assert len({trial.folder for trial in CALLS}) == len(CALLS)
    assert any("has changed" in warning for warning in results["warnings"])


def test_arms_run_in_shuffled_blocks_so_that_drift_reaches_them_all():
    def drifts(trial):
        return bowl(trial)["loss"] - 0.5 * (len(CALLS) > 17)

    arms = {name: {"gain": 0, "stream": name} for name in "abc"}
    results = run_study(untuned(objective=drifts, arms=arms, seeds=12, max_seeds=None), None)
    assert [trial.seed for trial in CALLS] == [seed for seed in range(12) for _ in arms]
    assert {trial.settings["stream"] for trial in CALLS[::3]} == set(arms)
    assert not {row["verdict"] for row in results["comparisons"]} & {"better", "worse"}


def test_a_study_in_memory_gives_the_same_results_and_keeps_nothing(expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_study(STUDY, None)["comparisons"] == expected["comparisons"] and not list(tmp_path.iterdir())
    folders = []
    run_study(untuned(objective=lambda trial: folders.append(trial.folder) or trial.folder.is_dir()), None)
    assert folders and not any(folder.exists() for folder in folders)


def test_a_trial_that_was_cut_short_does_not_hand_its_checkpoint_to_other_settings(tmp_path):
    def saves(trial):
        checkpoint = trial.folder / "checkpoint"
        if not checkpoint.exists():
            checkpoint.write_text(str(trial.settings["rate"]))
        return float(checkpoint.read_text()) / trial.settings["rate"] / (trial.settings["rate"] - 0.1)

    with pytest.raises(RunError):
        run_study(untuned(objective=saves), tmp_path)
    results = run_study(untuned(objective=saves, rate=1.1), tmp_path)
    assert [arm["mean"] for arm in results["arms"]] == pytest.approx([1] * 3)
    assert [path.read_text() for path in tmp_path.glob("arms/*/superseded-*/*/checkpoint")] == ["0.1"]


def test_workers_run_the_values_that_the_parent_holds(monkeypatch):
    monkeypatch.setattr(objectives, "BEST_RATE", 0.01)
    one, two = (run_study(untuned(workers=workers, max_seeds=None), None)["arms"] for workers in (1, 2))
    assert [arm["mean"] for arm in one] == [arm["mean"] for arm in two] and one[0]["mean"] > 1.9


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_score_that_is_not_finite_is_a_failure_and_no_number_stands_in(bad):
    def unstable(trial):
        return bad if trial.settings["gain"] and trial.seed == 1 else bowl(trial)["loss"]

    results = run_study(untuned(objective=unstable, max_seeds=None), None)
    arm, row = results["arms"][1], results["comparisons"][0]
    scores = [seed["score"] for seed in arm["seeds"]]
    assert scores[1] is None and arm["mean"] == pytest.approx(sum(filter(None, scores)) / 3)
    assert (row["verdict"], row["low"], row["p_value"]) == ("inconclusive", None, None)
    assert "1 run of good failed" in row["sentence"]


@pytest.mark.parametrize(
    ("metric", "scale", "margin"), [("accuracy", 1, 0.005), ("accuracy", 100, None), ("mse", 1, None)]
)
def test_the_default_margin_is_for_accuracies_between_0_and_1(metric, scale, margin):
    def twins(trial):
        return scale * 0.5 + 1e-4 * (-1) ** (trial.seed * trial.settings["odd"])

    results = run_study(
        {"objective": twins, "metric": metric, "arms": {"a": {"odd": 0}, "b": {"odd": 1}}}, None
    )
    assert results["margin"] == margin
    assert results["comparisons"][0]["verdict"] == ("equivalent" if margin else "inconclusive")


def test_tasks_get_one_verdict_overall_and_one_each(tmp_path):
    def by_task(trial):
        return bowl(trial)["loss"] + (0.13 if trial.settings["stream"] == "c" else 0) * bool(
            trial.settings["gain"]
        )

    arms = {"base": {"gain": 0}, "good": {"gain": 0.1}}
    results = run_study(untuned(objective=by_task, arms=arms, tasks={"stream": ["a", "b", "c"]}), tmp_path)
    overall, *own = results["comparisons"]
    assert [(row["task"], row["verdict"]) for row in (overall, *own)] == [
        (None, "better"),
        ("a", "better"),
        ("b", "better"),
        ("c", "worse"),
    ]
    assert (
        overall["low"] < -0.17 / 3 < overall["high"] and "win 2 tasks, and to lose 1" in overall["sentence"]
    )


@pytest.mark.parametrize(
    ("limit", "word", "status"), [(-0.3, "holds", 0), (-0.1, "broken", 3), (0.01, "holds", 0)]
)
def test_a_guard_and_the_gate(cli, tmp_path, limit, word, status):
    study = untuned(only=["base", "good"], guards={"double": limit})
    (tmp_path / "s.json").write_text(json.dumps(load_study(study).document))
    cli("study", tmp_path / "s.json", "--out", tmp_path / "out", "--require", "better", status=status)
    (row,) = json.loads((tmp_path / "out/results.json").read_text())["comparisons"]
    (guard,) = row["guards"]
    assert (row["verdict"], guard["verdict"]) == ("better", word) and guard["low"] < -0.2 < guard["high"]
    assert "Other metrics" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("max_seeds", [None, 8])
def test_an_arm_that_always_fails_is_not_equivalent(tmp_path, caplog, max_seeds):
    def fails(trial):
        return {"loss": None} if trial.settings["gain"] else bowl(trial)

    results = run_study(untuned(objective=fails, margin=1, max_seeds=max_seeds), tmp_path)
    assert [row["verdict"] == "equivalent" for row in results["comparisons"]] == [False, True]
    assert results["arms"][1]["mean"] is None and results["comparisons"][0]["mean"] is None
    assert "runs failed" in caplog.text and "runs failed" in (tmp_path / "results.md").read_text()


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


def test_likely_slips_are_warned_of():
    study = untuned(minimize=True, task="digits", arms={"a": {"gain": 0, "Role": "x"}})
    assert [warning.rpartition(" ")[2] for warning in run_study(study, None)["warnings"]] == [
        "direction?",
        "role?",
    ]


def test_a_point_that_raises_ranks_last_and_is_tried_again_by_the_next_command(tmp_path, monkeypatch):
    def crashes(trial):
        return 1 / 0 if trial.settings["rate"] == 0.1 and "DISK_IS_FULL" in os.environ else bowl(trial)

    with monkeypatch.context() as patch:
        patch.setenv("DISK_IS_FULL", "1")
        for arm in run_study(STUDY | {"objective": crashes}, tmp_path)["arms"]:
            (failed,) = (trial for trial in arm["trials"] if trial["values"] == {"rate": 0.1})
            assert arm["chosen"] != {"rate": 0.1} and failed["score"] is None and "by zero" in failed["error"]
    again = run_study(STUDY | {"objective": crashes}, tmp_path)
    assert all(arm["chosen"] == {"rate": 0.1} for arm in again["arms"])


def test_a_change_that_was_accepted_during_tuning_is_in_the_report(tmp_path, monkeypatch):
    def stops(trial):
        if trial.seed > 1_000_000 and Path("data.txt").read_text() == "old":
            raise KeyboardInterrupt
        return bowl(trial)

    monkeypatch.chdir(tmp_path)
    study = STUDY | {"objective": stops, "trial.watch": ["data.txt"]}
    Path("data.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        run_study(study, "out")
    Path("data.txt").write_text("new")
    for accept in (True, False):
        warnings = run_study(study, "out", accept_code_change=accept)["warnings"]
        assert any("in tuning, the code has changed (data.txt)" in warning for warning in warnings)


@pytest.mark.parametrize("failure", [lambda: math.nan, lambda: 1 / 0])
def test_an_arm_whose_points_all_fail_stops_the_study(failure):
    with pytest.raises(RunError, match="every point that good tried has failed"):
        run_study(
            STUDY | {"objective": lambda trial: failure() if trial.settings["gain"] else bowl(trial)}, None
        )


@pytest.mark.parametrize(("tuning", "word"), [({}, "equivalent"), ({"widen": 0}, "better")])
def test_a_candidate_that_only_rescales_the_rate(tuning, word):
    def rescaled(trial):
        rate = trial.settings["rate"] * trial.settings["stream"]
        return bowl(replace(trial, settings=trial.settings | {"rate": rate}))

    study = {"objective": rescaled, "gain": 0, "arms": {"old": {"stream": 1}, "new": {"stream": 100}}}
    (row,) = run_study(STUDY | study | {"tuning": tuning | {"grid": STUDY["tuning"]["grid"]}}, None)[
        "comparisons"
    ]
    assert row["verdict"] == word and ("old may be under-tuned" in row["sentence"]) == (word == "better")


@pytest.mark.parametrize(("race", "word"), [(0, "better"), (2, "inconclusive")])
def test_a_baseline_that_was_unlucky_in_tuning_is_not_beaten(race, word):
    """The arms are the same, and their second point is the better. The baseline's tuning misses that."""

    def unlucky(trial):
        point, arm = trial.settings["point"], trial.settings["arm"]
        noise = random.Random(f"{arm} {point} {trial.seed}").gauss(0, 0.001)
        if trial.split == "test":
            return 0.9 + 0.01 * point + noise
        return 0.9 + 0.01 * (-1) ** trial.seed + 0.001 * (point == arm)

    study = {"objective": unlucky, "margin": 1e-4, "arms": {"old": {"arm": 0}, "new": {"arm": 1}}}
    results = run_study(study | {"tuning": {"grid": {"point": [0, 1]}, "race": race}}, None)
    (row,) = results["comparisons"]
    assert [arm["chosen"]["point"] for arm in results["arms"]] == [0, 1] and row["verdict"] == word
    assert ("holds the tuned values fixed" in row["sentence"]) == (not race)
    assert [len(rival["scores"]) for rival in results["arms"][0]["rivals"]] == [5] * bool(race)


@given(st.integers(2, 30), st.booleans())
def test_ranges_give_each_key_one_point_in_each_equal_part(count, log):
    ranges = {"a.rate": {"low": 1e-4, "high": 1, "log": log}, "drop": {"low": 0, "high": 1}}
    first, *others = load_study(STUDY | {"tuning": {"range": ranges, "trials": count}}).arms
    rates = [math.log10(p["a.rate"]) / 4 + 1 if log else p["a.rate"] for p in first.trials]
    for shares in (rates, [point["drop"] for point in first.trials]):
        assert sorted(int(share * count) for share in shares) == list(range(count))
    assert all(other.trials == first.trials for other in others)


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
    assert not CALLS and "can run" not in dry_run(STUDY).summary()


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
        ([0, 0.001, 0.01, 0.1], None, 1.0),
        ([0, 0.1, 0.2], None, 0.3),
    ],
)
def test_a_grid_grows_by_its_own_spacing(values, below, above):
    assert (next_value(values, -1), next_value(values, 1)) == (below, above)


@given(st.lists(st.integers(-999, 999), min_size=2, max_size=6, unique=True), st.sampled_from([1, 0.01]))
def test_a_new_value_lies_past_its_edge_and_keeps_the_grids_type_and_sign(numbers, unit):
    values = [number * unit for number in numbers]
    below, above = next_value(values, -1), next_value(values, 1)
    assert above is None or (above > max(values) and type(above) is type(values[0]))
    assert below is None or (below < min(values) and (below > 0 or min(values) < 0))
