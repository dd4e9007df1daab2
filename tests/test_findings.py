import json
import shutil

import pytest

from jaxgate.report import write_report
from jaxgate.study import load_study, run_study
from scripts.run_findings import FINDINGS, IN_ORDER, copy_small_records
from tests.helpers import TINY, pixels, write_folders

PAGE = FINDINGS.parent / "docs" / "findings.md"
WITH_FINAL_SEEDS = [name for name in IN_ORDER if any(FINDINGS.glob(f"{name}/arms/*/final-*/records/*.npz"))]


def arm_row(arm):
    rate = arm["chosen"]["optimizer.learning_rate"]
    mean, spread = (f"{100 * arm[key]:.2f}" for key in ("mean", "spread"))
    return f"| `{arm['name']}` | {mean} | {spread} | {arm['seeds_run']} | {rate} |"


def comparison_row(comparison):
    mean, low, high = (f"{100 * comparison[key]:+.2f}" for key in ("mean", "low", "high"))
    verdict = comparison["verdict"].capitalize() + ("" if comparison["finished"] else " so far")
    pair = f"`{comparison['candidate']}` against `{comparison['reference']}`"
    return f"| {pair} | {comparison['seeds']} | {mean} ({low} to {high}) | {verdict} |"


@pytest.mark.parametrize("name", WITH_FINAL_SEEDS)
def test_the_page_agrees_with_the_report_that_the_records_give(name, cli, tmp_path):
    study = shutil.copytree(FINDINGS / name, tmp_path / name)
    cli("report", study)
    results = json.loads((study / "results.json").read_text())
    rows = [*map(arm_row, results["arms"]), *map(comparison_row, results["comparisons"])]
    page = PAGE.read_text(encoding="utf-8")
    assert [row for row in rows if row not in page] == []
    assert not results["exploratory"]


@pytest.mark.parametrize("name", IN_ORDER)
def test_each_study_is_planned_in_rounds(name):
    assert load_study(FINDINGS / name / "study.toml").rule.looks == (5, 10, 15)


def test_a_study_reports_and_resumes_from_the_records_that_are_kept(tmp_path):
    data = write_folders(tmp_path / "data", pixels(60), [0, 1] * 30)
    study = TINY | {"seeds": 2, "data": {"source": str(data)}, "arms": {"a": {}, "b": {"train.epochs": 1}}}
    results = run_study(study, tmp_path / "work")
    kept = tmp_path / "kept"
    copy_small_records(tmp_path / "work", kept, data)
    assert not any(str(tmp_path) in file.read_text() for file in kept.rglob("*.json"))
    assert json.loads((kept / "config.json").read_text())["data"]["source"] == "tfds:cifar10"
    assert write_report(kept)["comparisons"] == results["comparisons"]
    assert run_study(study, kept)["comparisons"] == results["comparisons"] and not list(kept.rglob("seeds"))
