"""A run's results outlive its checkpoints, and any one of its files."""

import json
import logging
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import chex
import pytest
from etils import epath

import jaxgate
from jaxgate import InputError
from jaxgate.errors import RunError
from jaxgate.runs import checkpoints, ledger, records
from jaxgate.training import train
from tests.helpers import contents, final_variables, metric_lines, tiny, write_config
from tests.training.test_faults import OFTEN, interrupt


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train(tiny(), folder)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def remove(folder, *patterns):
    for pattern in patterns:
        paths = list(folder.glob(pattern))
        assert paths
        for path in paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    "deleted",
    [
        ["seeds"],
        ["seeds/*/*/arrays"],
        ["seeds/*/*/arrays/*"],
        ["seeds", "records"],
        ["seeds", "results.json", "metrics.jsonl"],
    ],
    ids=str,
)
def test_a_result_stands_without_its_checkpoints(finished, copy, deleted):
    remove(copy, *deleted)
    first, second = train(tiny({"seeds": 2}), copy)["seeds"]
    assert first == finished[1]["seeds"][0] and second["status"] == "finished"
    assert metric_lines(copy)[:3] == metric_lines(finished[0])
    with pytest.raises(InputError, match="seed 0: it was deleted"):
        jaxgate.load_run(copy, seed=0)


@pytest.mark.parametrize(
    "name", ["run.json", "config.json", "results.json", "metrics.jsonl", "records/0.json"]
)
@pytest.mark.parametrize("content", [None, "", '{"format": 1, "seeds": [3', '{"format": 1}', "[]"])
def test_a_lost_or_damaged_file_is_rebuilt(finished, copy, name, content):
    (copy / name).unlink() if content is None else (copy / name).write_text(content)
    assert train(tiny(), copy) == finished[1]
    assert (copy / name).read_text() == (finished[0] / name).read_text()


def test_with_no_copy_of_the_description_the_message_says_how_to_go_on(copy):
    for name in ("run.json", "records/run.json"):
        (copy / name).write_text("{")
    with pytest.raises(InputError, match="another --out"):
        train(tiny(), copy)


@pytest.mark.parametrize("deleted", ["metrics.jsonl", "records"])
def test_an_unfinished_runs_epochs_are_kept_twice(finished, tmp_path, deleted):
    interrupt(tiny(OFTEN), tmp_path)
    remove(tmp_path, deleted)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"seed": 0, "epo')
    train(tiny(), tmp_path)
    assert metric_lines(tmp_path) == metric_lines(finished[0]) and not list(tmp_path.rglob("damaged_*"))
    chex.assert_trees_all_equal(final_variables(tmp_path), final_variables(finished[0]))


@pytest.mark.parametrize("change", [{"train.epochs": 4}, {"data.train_limit": 150}, {"mesh.data": 3}])
def test_a_refused_run_changes_no_file(copy, change):
    before = contents(copy)
    with pytest.raises(InputError):
        train(tiny(change | {"seeds": 2}), copy)
    assert contents(copy) == before


def test_a_path_that_orbax_would_take_for_a_pattern_is_refused(tmp_path):
    with pytest.raises(InputError, match="Orbax cannot"):
        train(tiny(), tmp_path / "rate [0.1]")


def test_the_bytes_of_records_grow_in_step_with_the_epochs(tmp_path, monkeypatch):
    written = []

    def counting(module, name, size):
        write = getattr(module, name)
        monkeypatch.setattr(module, name, lambda path, what: (written.append(size(what)), write(path, what)))

    counting(records, "write_checked", lambda fields: len(json.dumps(fields)))
    for name in ("append_file", "write_if_changed"):
        counting(ledger, name, len)
    totals = []
    for epochs in (4, 40):
        settings = {"data.train_limit": 20, "train.epochs": epochs, "checkpoint.every_steps": 2}
        train(tiny(settings), tmp_path / str(epochs))
        totals.append(sum(written))
        written.clear()
    assert totals[1] < 11 * totals[0]


@pytest.mark.slow
def test_a_full_disk_gives_one_message(tmp_path):
    small_disk = "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000))\n"
    code = small_disk + "from jaxgate.cli import main; sys.exit(main())"
    config = write_config(
        tmp_path / "config.json",
        {"train": {"fast_paths": False, "epochs": 1}, "model": {"name": "resnet8", "width": 8}},
    )
    command = [sys.executable, "-B", "-c", code, "train", config, "--out", tmp_path / "run"]
    own_cache = {"JAXGATE_CACHE": str(tmp_path / "cache")}  # the limit cuts compiled programs short too
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | own_cache)
    assert done.returncode == 1
    _, after_the_data = done.stderr.split("\nLayout: ")
    _layout, *messages = [line for line in after_the_data.splitlines() if "images/s" not in line]
    assert len(messages) == 1 and messages[0].startswith("jaxgate: error: cannot save"), done.stderr


def test_writes_that_fail_after_their_save_did_are_not_reported_again(tmp_path, monkeypatch, caplog):
    def fail(path, tree):
        raise ValueError(f'Error writing "{path}/d/0": No space left on device')

    monkeypatch.setattr(checkpoints, "_save_alone", fail)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(logging.getLogger("asyncio"), "filters", [])
    seed = checkpoints.SeedCheckpoints(epath.Path(tmp_path), 0)
    with pytest.raises(RunError, match="No space left on device"):
        seed.save({}, SimpleNamespace(step=3), keep=1)

    late_write = ValueError(f'Error writing "{seed.path(3)}/arrays.orbax-checkpoint-tmp/d/1"')
    unrelated = ValueError("an error in the user's own task")
    for error in (late_write, unrelated):
        logging.getLogger("asyncio").error("Task exception was never retrieved", exc_info=error)
    assert [record.exc_info[1] for record in caplog.records] == [unrelated]
