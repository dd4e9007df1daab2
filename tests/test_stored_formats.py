"""`tests/stored/` holds a study as each format wrote it. Never regenerate one: add another."""

import json
import shutil
from pathlib import Path

import pytest

from jaxgate._io.storage import FORMAT
from jaxgate.study import run_study, write_report


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored" / f"format_{request.param}.zip", tmp_path)
    return tmp_path, json.loads((tmp_path / "results.json").read_text())


def test_a_stored_study_reports_and_scores_as_it_did(stored, cli):
    folder, before = stored
    (comparison,) = write_report(folder)["comparisons"]
    assert {key: comparison[key] for key in before["comparisons"][0]} == pytest.approx(
        before["comparisons"][0]
    )
    arm = before["arms"][1]
    (scored,) = cli("eval", folder / arm["run"], "--seed", 1, "--json", as_json=True)["seeds"]
    assert scored["test_loss"] == pytest.approx(arm["seeds"][1]["test_loss"], 1e-4)


def test_a_stored_checkpoint_resumes(stored):
    folder, before = stored
    arm = before["arms"][1]
    shutil.rmtree(max((folder / arm["run"] / "seeds" / "0").iterdir()))
    resumed = run_study(folder / "config.json", folder)["arms"][1]["seeds"][0]
    assert resumed["test_loss"] == pytest.approx(arm["seeds"][0]["test_loss"], 1e-4)
