import json

import pytest

from jaxgate.study import load_study, run_study, write_report
from scripts.run_findings import FINDINGS, IN_ORDER, copy_small_records
from tests.helpers import TINY, pixels, write_folders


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
