"""Whole commands on a real GPU, each in a process of its own."""

import json
import os
import subprocess
import sys

import chex
import pytest

from jaxgate.study import load_study
from scripts.check_kills import SETTINGS, check_kills, outcome_of


def jaxgate(*arguments, **variables):
    """Runs a command that must succeed, with these environment variables added. Returns its output."""
    command = [sys.executable, "-m", "jaxgate", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_no_check_of_the_doctors_fails(tmp_path):
    report = jaxgate("doctor", "--out", tmp_path)  # a failed check would give the status 1
    print(report)
    assert "GPU device" in report


@pytest.mark.parametrize(
    "settings",
    [
        ("model.norm=iebn", "model.attention=cbam", "optimizer.name=muon", "optimizer.learning_rate=0.02"),
        ("model.attention=self", "train.dtype=bfloat16", "seeds=2", "mesh.seeds_per_device=2"),
    ],
)
def test_deterministic_runs_that_compile_separately_give_the_same_bits(tmp_path, settings):
    for name in ("first", "second"):
        arguments = ("digits", *settings, "train.epochs=2", "train.deterministic=true")
        jaxgate("train", *arguments, "--out", tmp_path / name, JAXGATE_CACHE=str(tmp_path / f"{name}_cache"))
    (first, first_lines), (second, second_lines) = (outcome_of(tmp_path / n) for n in ("first", "second"))
    chex.assert_trees_all_equal(first, second)
    assert first_lines == second_lines


def test_a_killed_deterministic_run_resumes_to_the_same_bits(tmp_path):
    check_kills(tmp_path, kills=2, settings=(*SETTINGS, "train.deterministic=true"))


def test_a_run_from_the_gpu_scores_the_same_on_the_cpu(tmp_path):
    settings = ("seeds=3", "train.epochs=3", "train.matmul_precision=highest")
    jaxgate("train", "digits", *settings, "--out", tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["layouts"][0]["platform"] == "gpu"
    on_gpu = json.loads(jaxgate("eval", tmp_path, "--json"))["seeds"]
    on_cpu = json.loads(jaxgate("eval", tmp_path, "--json", JAX_PLATFORMS="cpu"))["seeds"]
    assert len(on_gpu) == 3
    for score, expected in zip(on_gpu, on_cpu, strict=True):
        assert score["test_accuracy"] == expected["test_accuracy"] > 0.9
        assert score["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-4)


def test_workers_share_a_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)  # the command must see to that itself
    print(jaxgate("study", "quickstart", "workers=3", "--out", tmp_path))
    runs = [json.loads(file.read_text()) for file in tmp_path.glob("arms/*/final*/run.json")]
    assert len(runs) == len(load_study("quickstart").arms)
    assert {run["layouts"][0]["platform"] for run in runs} == {"gpu"}
    assert (tmp_path / "report.html").exists()
