"""Folders as release 6e3d0de left them, less their figures."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from jaxgate.study import judge_scores, run_study


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format_2_trials.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "stored_objective", raising=False)


def verdicts(results):
    return [(row["verdict"], row["seeds"], pytest.approx(row["mean"])) for row in results["comparisons"]]


@pytest.mark.parametrize("folder", ["finished", "killed"])
def test_a_study_of_a_function_goes_on_under_its_old_rule(folder):
    before = json.loads(Path("finished/results.json").read_text())
    results = run_study("study.toml", folder)
    assert verdicts(results) == verdicts(before) and not results["exploratory"]
    assert "tuned values fixed" in Path(folder, "methods.md").read_text()


def test_a_judged_folder_is_judged_again_as_it_was():
    before = json.loads(Path("judged/results.json").read_text())
    results = judge_scores("scores.csv", baseline="a", margin=0.005, out="judged")
    assert verdicts(results) == verdicts(before) and not results["exploratory"]
