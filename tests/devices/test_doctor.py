import json

import jax
import pytest

import jaxgate.doctor
from jaxgate._kernels import build, native
from jaxgate.cli import doctor
from jaxgate.config import ModelConfig
from jaxgate.data import load_dataset
from jaxgate.doctor import machine, steps
from jaxgate.training import timing as candidates
from tests.helpers import prepared, tiny, write_config


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(candidates, "_SECONDS_TIMED", 0.01)
    monkeypatch.setattr(steps, "_SECONDS_OF_INPUT", 0.01)
    monkeypatch.setattr(steps, "_SECONDS_FOR_LAYOUTS", 1e9)


@pytest.mark.slow
def test_every_check_runs_and_nothing_is_left(cli, tmp_path):
    config = write_config(tmp_path / "config.json", {"seeds": 2})
    report = cli("doctor", config, "--json", "--out", tmp_path / "new" / "runs", as_json=True)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["ok"] and list(checks) == [
        "versions",
        "devices",
        "output",
        "arithmetic",
        "sharding",
        "layouts",
        "input",
    ]
    assert checks["arithmetic"]["facts"]["gap"] < 1e-4
    assert (
        checks["versions"]["facts"]["jax"] == jax.__version__ and checks["devices"]["facts"]["devices"] == 8
    )
    assert checks["sharding"]["facts"] == {"devices": 8, "gap": pytest.approx(0, abs=1e-4), "all_gathers": 0}
    assert [other["settings"] for other in checks["layouts"]["facts"]["others"]] == [
        "mesh.seed=1 mesh.data=1 mesh.seeds_per_device=2",
        "mesh.seed=1 mesh.data=8 mesh.seeds_per_device=1",
    ]
    assert list(tmp_path.iterdir()) == [config] and str(tmp_path) not in json.dumps(report)


def test_a_bad_folder_or_a_crash_fails_its_check_alone(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(jaxgate.doctor, "check_sharding", lambda *arguments: 1 / 0)
    monkeypatch.setattr(jaxgate.doctor, "check_arithmetic", lambda *arguments: machine.check_versions())
    monkeypatch.setattr(jaxgate.doctor, "check_speed", lambda run: [])
    monkeypatch.setattr(machine, "visible_gpus", lambda: ["0"])
    text = cli("doctor", "quickstart", "--out", tmp_path / "file" / "runs", status=1)
    assert "cannot use" in text and "ZeroDivisionError" in text and "checks failed: output, sharding" in text
    assert "-> JAX does not use this machine's GPU" in text
    assert "-> Choose an --out" in text and ".doctor-" not in text


def test_the_report_is_whole_without_the_data_or_with_a_broken_package(cli, tmp_path, monkeypatch):
    (tmp_path / "half_installed-1.0.dist-info").mkdir()
    (tmp_path / "half_installed-1.0.dist-info" / "METADATA").touch()
    monkeypatch.syspath_prepend(tmp_path)
    report = cli("doctor", f"data.source={tmp_path}/no", "--json", "--out", tmp_path, status=1, as_json=True)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert (statuses["versions"], statuses["config"]) == ("ok", "failed")


def test_a_named_model_takes_none_of_the_samples_settings():
    assert doctor._config("model.name=resnet20", []).model == ModelConfig()


@pytest.mark.slow
def test_a_kernel_that_computes_wrongly_fails(monkeypatch):
    if not build.load():
        pytest.skip("no C++ compiler")
    convolve = native.conv
    monkeypatch.setattr(native, "conv", lambda x, kernel, geometry: convolve(x, kernel[::-1], geometry))
    config = tiny({"train.label_smoothing": 0.125})  # a program that no other test has compiled
    check = steps.check_arithmetic(config, load_dataset(config.data))
    assert check.status == "failed" and "train.fast_paths=false" in check.advice[0]


def test_a_sharded_step_that_disagrees_fails(monkeypatch):
    change = steps._change_in_one_step

    def with_summed_gradients(candidate, start):
        found = change(candidate, start)
        return found | {"params": jax.tree.map(lambda x: x * candidate.layout.data_shards, found["params"])}

    monkeypatch.setattr(steps, "_change_in_one_step", with_summed_gradients)
    config = tiny({"seeds": 2})
    check = steps.check_sharding(config, load_dataset(config.data))
    assert check.status == "failed" and check.facts["gap"] == pytest.approx(7, rel=1e-3)


@pytest.mark.parametrize(("by_rounding", "status"), [(0.001, "failed"), (0.05, "ok"), (0.3, "skipped")])
def test_a_gap_is_judged_against_what_rounding_does_to_the_network(monkeypatch, by_rounding, status):
    """A correct step of ResNet-164 differs by 8% on two devices."""
    gaps = iter([0.08, by_rounding])
    monkeypatch.setattr(steps, "_relative_gap", lambda found, expected: next(gaps))
    config = tiny({"seeds": 2})
    assert steps.check_sharding(config, load_dataset(config.data)).status == status


def test_a_faster_layout_is_advised(monkeypatch):
    monkeypatch.setattr(candidates.Candidate, "device_bytes", 1)
    monkeypatch.setattr(candidates.Candidate, "seconds_per_step", 1)
    check, _ = steps.check_speed(prepared(tiny({"seeds": 2})))
    assert check.advice == [
        "Try mesh.seed=1 mesh.data=1 mesh.seeds_per_device=2, which ran 2.0 times as fast."
    ]
