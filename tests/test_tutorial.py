"""Follows the tutorial as a reader would: saves its files, and types its commands, at a smaller size."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

TUTORIAL = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
SMALL_RUN = ["train.epochs=1", "data.train_limit=80", "model.width=2", "mesh.seed=1", "mesh.data=1"]
SMALL_RUN += ["mesh.seeds_per_device=1"]  # so that one compiled step serves all of an arm's trials
SMALL_STUDY = ["seeds=2", "max_seeds=3", "tuning=null", "workers=1", 'only=["resnet", "gate"]']
# For each command in turn. The dry run checks every arm and the whole grid, and the study trains fewer.
OVERRIDES = [SMALL_RUN, SMALL_RUN, SMALL_RUN + SMALL_STUDY, []]


@pytest.mark.slow
def test_the_tutorial_reaches_a_verdict(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delitem(sys.modules, "my_layers", raising=False)
    for name, content in re.findall(r"as `(\S+)`:\n\n```\w+\n(.*?)```", TUTORIAL, re.DOTALL):
        Path(name).write_text(content, encoding="utf-8")

    commands = [shlex.split(line) for line in re.findall(r"^```text\njaxgate (.*)", TUTORIAL, re.MULTILINE)]
    outputs = [cli(*words, *smaller) for words, smaller in zip(commands, OVERRIDES, strict=True)]
    printed = " ".join(" ".join(outputs).split())
    del sys.modules["my_layers"]

    shown = " ".join(TUTORIAL.split())
    for phrase in (
        "seed status chosen epoch validation test test images",
        "Saved in runs/first",
        "If two arms do not really differ",
        "gate against resnet:",
        "candidate against interval points seeds won-lost corr. verdict",
    ):
        assert phrase in shown and phrase in printed
    results = json.loads(Path("runs/gate/results.json").read_text())
    (comparison,) = results["comparisons"]
    assert comparison["finished"] and comparison["seeds"] >= 2
    for name in ("report.html", "methods.md", "figures/looks.pdf", "tables/comparisons.tex"):
        assert Path("runs/gate", name).exists()
