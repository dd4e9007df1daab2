import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from jaxgate.study import load_study
from scripts import run_findings
from scripts.run_findings import FINDINGS, IN_ORDER, PAGE, ROOT, interval, refreshed, report_of
from tests.helpers import pixels, write_folders

INTERVAL = r"[+-]\d+\.\d+\s+to\s+[+-]\d+\.\d+"
TINY_STUDY = """
seeds = 2
max_seeds = 4
margin = 1e-6
data.source = "data/cifar10"
model = {name = "resnet8", width = 2}
train = {epochs = 1, batch_size = 8}
mesh = {seed = 1, data = 1}
probes = {noise = true, noise_batch_sizes = [2], noise_draws = 2, noise_examples = 1}
tuning = {seeds = 1, race = 0, widen = 0, grid.optimizer.learning_rate = [0.01, 0.1]}
arms = {old = {}, new = {train.epochs = 2}}
"""


@pytest.fixture(scope="module")
def reports():
    return run_findings.all_reports()


def test_the_page_has_what_each_report_gives(reports):
    page = PAGE.read_text(encoding="utf-8")
    assert page == refreshed(page, reports), "run python -m scripts.run_findings --page"
    for kept, results in reports.items():
        assert f"<!-- state {kept.name} -->" in page
        assert results is None or (f"<!-- tables {kept.name} -->" in page and not results["exploratory"])


def test_the_figures_in_prose_are_those_of_the_reports(reports):
    results = [each for each in reports.values() if each]
    rows = [row for each in results for row in each["comparisons"]]
    intervals = {interval(row, prefix) for row in rows for prefix in ("", "images_")}
    means = [arm["mean"] for each in results for arm in each["arms"]]
    accuracies = {f"{100 * mean:.{digits}f}" for mean in means for digits in (0, 1, 2)}
    paragraphs = re.split(r"\n\n|\n- ", (ROOT / "README.md").read_text(encoding="utf-8"))
    readme = " ".join(each for each in paragraphs if "docs/findings.md" in each and not each.startswith("|"))
    assert re.search(INTERVAL, readme), "the README quotes no finding beside its link to the page"
    for text in (readme, PAGE.read_text(encoding="utf-8")):
        assert {" ".join(each.split()) for each in re.findall(INTERVAL, text)} <= intervals
    assert set(re.findall(r"([\d.]+)%(?!\s+(?:interval|confidence))", readme)) <= accuracies


@pytest.mark.parametrize("name", IN_ORDER)
def test_a_study_stands_alone_and_ran_under_its_file(name, reports):
    text, plan = (FINDINGS / name / "study.toml").read_text(), load_study(FINDINGS / name / "study.toml")
    assert not re.search(r"^base\b", text, re.MULTILINE), "a change to that recipe would stop the study"
    assert plan.document["data"]["source"] == f"data/{name.rpartition('_')[2]}"
    if results := reports[FINDINGS / name]:
        assert results["protocol"] == plan.protocol
    for file in (FINDINGS / name).rglob("*.json"):
        assert set(re.findall(r'"source":"(.*?)"', file.read_text())) <= {plan.document["data"]["source"]}


@pytest.mark.slow
def test_a_stopped_study_reports_and_goes_on_elsewhere_from_the_records_that_are_kept(tmp_path, monkeypatch):
    kept = tmp_path / "findings" / "tiny"
    kept.mkdir(parents=True)
    (kept / "study.toml").write_text(TINY_STUDY)

    def run_on(machine):
        work = tmp_path / machine
        write_folders(work / "data" / "cifar10", pixels(60), [0, 1] * 30)
        (work / "site").symlink_to(ROOT)
        return run_findings.run_study(kept, work, machine, ["workers=1"])

    def tables(results):
        return refreshed("<!-- tables tiny --><!-- end -->", {kept: results})

    def wait_for_a_look(process, timeout=None):
        """Stops the study after its first look, as a user would."""
        if timeout and run_findings.seeds_judged(tmp_path / "first" / "findings" / "tiny"):
            monkeypatch.undo()
            os.kill(os.getpid(), signal.SIGTERM)
        return wait(process, timeout and 0.01)

    assert "Not run yet" in tables(report_of(kept))
    wait = subprocess.Popen.wait
    monkeypatch.setattr(subprocess.Popen, "wait", wait_for_a_look)
    assert run_on("first") == 128 + signal.SIGTERM
    so_far = tables(report_of(kept))
    assert "Unfinished: 2 seeds of up to 4" in so_far and "Inconclusive so far" in so_far
    ended = [file.relative_to(tmp_path) for file in kept.glob(run_findings.RESULTS)]
    shutil.rmtree(tmp_path / "first")

    assert run_on("second") == 0
    assert not any((tmp_path / "second" / file.parents[1] / "seeds" / file.stem).exists() for file in ended)
    results = report_of(kept)
    assert "Finished after 4 seeds" in tables(results) and "| Gradient | 2 |" in tables(results)
    whole = json.loads((tmp_path / "second" / "findings" / "tiny" / "results.json").read_text())
    assert results["comparisons"] == whole["comparisons"] and not whole["exploratory"]
    assert run_on("third") == 0 and not (tmp_path / "third" / "findings").exists()
    assert (kept / "commits.txt").read_text().split() == ["first", "second"]
    assert not any(str(tmp_path) in file.read_text() for file in kept.rglob("*.json"))
    assert json.loads(next(kept.rglob("run.json")).read_text())["config"]["data"]["source"] == "data/cifar10"
