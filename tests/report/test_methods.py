"""methods.md says what the records hold, and no more."""

import json
import re
import shutil
from pathlib import Path

import pytest

from jaxgate.report import write_report
from jaxgate.study import run_study
from tests.study.objectives import STUDY


def methods_of(folder):
    write_report(folder)
    text = (folder / "methods.md").read_text(encoding="utf-8")
    body, _, references = text.partition("## References")
    listed = set(re.findall(r"^- (.*?, \d{4}\w?)\.", references, re.MULTILINE))
    assert listed == set(re.findall(r"\(([^()]*, \d{4}\w?)\)", body))
    return text


def stored_study(folder, version):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / f"format_{version}.zip", folder)
    return sorted(folder.glob("arms/*/final*/run.json"))


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_study_of_the_trainer(tmp_path, version):
    run = json.loads(stored_study(tmp_path, version)[0].read_text())
    text = methods_of(tmp_path)
    assert f"{run['inputs']['train']['examples']:,} training" in text
    assert f"Epochs: `{run['config']['train']['epochs']}`" in text
    assert f"jax {run['environments'][0]['versions']['jax']}" in text and "1 x `cpu`" in text
    assert "`iebn` is a candidate. Normalisation: `iebn` (Liang et al., 2020)" in text
    assert ("do not say when the protocol was fixed" in text) == (version == 1)
    assert "mesh" not in text and "Deterministic" not in text


def test_layouts_and_an_optimizer_of_ones_own(tmp_path):
    layout = {"platform": "gpu", "device_kind": "Example 9", "devices": 8, "processes": 2}
    layout |= {"mesh": {"seed": 4, "data": 2}, "seeds_per_device": 3, "reason": "chosen"}
    runs = stored_study(tmp_path, 2)
    edit(runs[0], lambda run: run.update(layouts=[layout]))
    for path in runs:
        edit(path, lambda run: run["config"]["train"].update(matmul_precision="highest", deterministic=True))
        edit(path, lambda run: run["config"]["optimizer"].update(name="optax:lion"))
    text = methods_of(tmp_path)
    assert re.search(
        '`bn` is .*8 x `Example 9`, in 2 processes, with the mesh `{"seed": 4, "data": 2}`', text
    )
    assert re.search("`iebn` is .*1 x `cpu`", text)
    assert "`train.matmul_precision` = `highest`" in text and "`train.deterministic` = `true`" in text
    assert "Optimizer: `optax:lion`" in text and "Momentum" not in text  # Lion does not read that key


def test_an_objective(tmp_path):
    results = run_study(STUDY | {"optimizer.name": "adam"}, tmp_path)
    text, good = methods_of(tmp_path), results["comparisons"][0]
    assert "`good` is a candidate. `gain` = `0.1`." in text
    assert "the function `tests.study.objectives:bowl`.\n- `optimizer.name` = `adam`." in text
    assert "30 tuning trials in all" in text and "tried 5 points (`rate` = `0.0001`, `0.001`," in text
    assert "looks after 4, 8, 12" in text and "the luck of tuning" in text
    assert (
        f"better after 8 seeds. The difference was {good['mean']:+.4f} (interval: {good['low']:+.4f} to"
        in text
    )
    assert not re.search("## Hardware|## Data|JAX|Holm|Kingma", text)


def test_scores_from_a_file(tmp_path, cli):
    rows = [f"{arm},{seed},{seed**power}" for power, arm in enumerate(("a", "<b>`c`")) for seed in range(3)]
    (tmp_path / "scores.csv").write_text("\n".join(["arm,seed,reward", *rows]))
    command = ["judge", tmp_path / "scores.csv", "--baseline", "a", "--out", tmp_path / "out", "--margin"]
    cli(*command, "0.1")
    text = methods_of(tmp_path / "out")
    assert r"\<b\>\`c\` against `a`" in text and "at 5% over 1 comparison." in text
    assert "do not show whether it was chosen before" in text and "scipy " in text
    assert not re.search("## Hardware|JAX|test reward|exploratory", text)
    cli(*command, "0.2")
    assert "This result is exploratory" in methods_of(tmp_path / "out")
