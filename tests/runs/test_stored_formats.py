"""`tests/stored/` holds studies and runs as each format wrote it. Never regenerate one: add another."""

import json
import shutil
from pathlib import Path

import chex
import pytest

from jaxgate._io.storage import FORMAT
from jaxgate.config import load_config
from jaxgate.report import write_report
from jaxgate.study import run_study
from jaxgate.training import train
from tests.helpers import final_variables, metric_lines
from tests.report.studies import assert_holds

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    shutil.unpack_archive(STORED / f"format_{request.param}.zip", tmp_path)
    return tmp_path, json.loads((tmp_path / "results.json").read_text())


def test_a_stored_study_reports_and_scores_as_it_did(stored, cli):
    folder, before = stored
    (comparison,) = write_report(folder)["comparisons"]
    del before["comparisons"][0]["sentence"]
    assert_holds(comparison, before["comparisons"][0])
    arm = before["arms"][1]
    (scored,) = cli("eval", folder / arm["run"], "--seed", 1, "--json", as_json=True)["seeds"]
    assert scored["test_loss"] == pytest.approx(arm["seeds"][1]["test_loss"], 1e-4)


def test_a_stored_checkpoint_resumes(stored):
    folder, before = stored
    arm = before["arms"][1]
    shutil.rmtree(max((folder / arm["run"] / "seeds" / "0").iterdir()))
    resumed = run_study(folder / "config.json", folder, accept_code_change=True)["arms"][1]["seeds"][0]
    assert resumed["test_loss"] == pytest.approx(arm["seeds"][0]["test_loss"], 1e-4)


def test_a_stored_study_resumes_from_its_small_records_and_is_exploratory_once_changed(stored):
    folder, before = stored
    for checkpoints in folder.glob("arms/*/*/seeds"):
        shutil.rmtree(checkpoints)
    again = run_study(folder / "config.json", folder)
    assert not again["exploratory"] and not list(folder.glob("arms/*/*/seeds"))
    for old, new in zip(before["arms"], again["arms"], strict=True):
        assert all(a.items() <= b.items() for a, b in zip(old["seeds"], new["seeds"], strict=True))
    changed = run_study(folder / "config.json", folder, ["margin=0.3"], accept_code_change=True)
    (first,) = changed["registrations"][0]["looks"][-1]["verdicts"]
    assert changed["exploratory"] and first["verdict"] == before["comparisons"][0]["verdict"]


def test_a_run_that_was_killed_in_format_1_ends_as_the_unbroken_one_did(tmp_path):
    shutil.unpack_archive(STORED / "format_1_runs.zip", tmp_path)
    finished, killed = tmp_path / "finished", tmp_path / "killed"
    before, lines = json.loads((finished / "results.json").read_text()), metric_lines(finished)
    config = load_config(killed / "config.json", {"mesh": {"seed": 1, "data": 1}})
    unchanged, resumed = train(config, finished), train(config, killed)
    assert type(unchanged) is dict and before.keys() == unchanged.keys() and metric_lines(finished) == lines
    for old, same, new in zip(before["seeds"], unchanged["seeds"], resumed["seeds"], strict=True):
        assert old.items() <= same.items()
        assert new["test_loss"] == pytest.approx(old["test_loss"], 1e-4)
    assert [line["train_loss"] for line in metric_lines(killed)] == pytest.approx(
        [line["train_loss"] for line in lines], 1e-4
    )
    chex.assert_trees_all_close(final_variables(killed, 1), final_variables(finished, 1), atol=1e-4)
