import json
import resource
import shutil
import signal
import threading
from contextlib import contextmanager

import chex
import jax
import numpy as np
import pytest
from etils import epath

import jaxgate
from jaxgate import InputError
from jaxgate._io.background import Background
from jaxgate._io.locking import lease, sole_writer
from jaxgate.errors import Interrupted, RunError
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.training import train
from jaxgate.training.loop import Saver
from scripts.check_kills import check_kills
from tests.helpers import final_variables, metric_lines, pixels, tiny, write_config, write_folders
from tests.training import processes

OFTEN = {"checkpoint.every_steps": 7}
LONG = OFTEN | {"train.epochs": 4, "checkpoint.every_steps": 2, "mesh": {"seed": None, "data": None}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(tiny(OFTEN), folder)
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def assert_same(folder, unbroken, seed=None):
    chex.assert_trees_all_equal(final_variables(folder, seed), final_variables(unbroken, seed))
    assert metric_lines(folder) == metric_lines(unbroken)


@contextmanager
def after_save(number, action):
    save, count = SeedCheckpoints.save, iter(range(1, 1000))

    def saving(*arguments):
        save(*arguments)
        if next(count) == number:
            action()

    def finish_at_once(saver, job):
        Background.submit(saver, job)
        saver.wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SeedCheckpoints, "save", saving)
        patch.setattr(Saver, "submit", finish_at_once)  # so that the action comes at a known step
        yield


def interrupt(config, folder, number=signal.SIGTERM):
    with after_save(2, lambda: signal.raise_signal(number)), pytest.raises(Interrupted) as stopped:
        train(config, folder)
    assert stopped.value.signal_number == number


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_run_resumes_mid_epoch(unbroken, tmp_path, number):
    interrupt(tiny(OFTEN), tmp_path, number)
    assert [path.name for path in sorted((tmp_path / "seeds" / "0").iterdir())] == [
        "step_000000014",
        "step_000000021",
    ]
    assert not (tmp_path / "results.json").exists()
    train(tiny(), tmp_path)
    assert_same(tmp_path, unbroken)


def test_a_signal_after_the_last_step_is_not_lost(unbroken, tmp_path):
    with after_save(1, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(Interrupted):
        train(tiny(), tmp_path)  # its only save is the last
    assert (tmp_path / "results.json").exists()
    assert_same(tmp_path, unbroken)


@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    settings = [
        "model.name=tests.helpers:Tiny",
        "train.epochs=2",
        "data.train_limit=400",
        "checkpoint.every_steps=3",
    ]
    check_kills(tmp_path, 2, settings)
    assert capsys.readouterr().out.count("identical") == 2


@pytest.mark.slow
def test_vmapped_seeds_killed_between_their_saves_catch_up(tmp_path):
    config = tiny(OFTEN | {"seeds": 2, "mesh.seeds_per_device": 2})
    train(config, tmp_path / "whole")
    with after_save(3, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        train(config, tmp_path / "broken")
    train(config, tmp_path / "broken")
    for seed in (0, 1):
        assert_same(tmp_path / "broken", tmp_path / "whole", seed)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def largest_file(checkpoint):
    return max((p for p in (checkpoint / "arrays").rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda checkpoint: flip_bit(largest_file(checkpoint)),
        lambda checkpoint: largest_file(checkpoint).write_bytes(b""),
        lambda checkpoint: largest_file(checkpoint).unlink(),
        lambda checkpoint: flip_bit(checkpoint / "manifest.json"),
        lambda checkpoint: (checkpoint / "manifest.json").write_text("{"),
    ],
    ids=["flipped", "truncated", "missing", "manifest flipped", "manifest torn"],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(unbroken, copy, caplog, damage):
    caplog.set_level("INFO", "jaxgate")
    damage(copy / "seeds" / "0" / "step_000000033")
    (copy / "seeds" / "0" / "step_000000099").mkdir()
    with pytest.raises(InputError, match="step_000000033 is damaged"):
        jaxgate.load_run(copy)
    train(tiny(), copy)
    assert "step_000000033 is damaged" in caplog.text and "from step 28" in caplog.text
    assert_same(copy, unbroken)


def test_a_full_disk_loses_no_earlier_checkpoint(unbroken, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            after_save(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))),
            pytest.raises(RunError, match=r"cannot save .*step_000000021.*Earlier checkpoints are intact"),
        ):
            train(tiny(OFTEN), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(SeedCheckpoints(epath.Path(tmp_path), 0).complete()) == 2
    train(tiny(), tmp_path)
    assert_same(tmp_path, unbroken)


def test_a_second_writer_is_refused(tmp_path):
    with sole_writer(epath.Path(tmp_path)), pytest.raises(InputError, match="another jaxgate process"):
        train(tiny(), tmp_path)


def test_an_object_stores_lease_blocks_only_while_its_writer_lives(tmp_path):
    folder = epath.Path(tmp_path)
    (folder / ".lease").write_text("left by a dead writer")
    threads = threading.active_count()
    with lease(folder, 0.3), pytest.raises(InputError, match="another jaxgate process"), lease(folder, 10):
        pass
    assert not (folder / ".lease").exists() and threading.active_count() <= threads


def test_another_config_is_refused_and_nothing_changes(unbroken, copy):
    with pytest.raises(InputError, match=r"optimizer.learning_rate was 0.05 and is now 0.2"):
        train(tiny({"optimizer.learning_rate": 0.2}), copy)
    assert (copy / "run.json").read_text() == (unbroken / "run.json").read_text()


def test_moved_data_resumes_and_changed_data_is_refused(tmp_path):
    images, settings = pixels(40), {"train": {"epochs": 1, "batch_size": 4}}
    for name in ("here", "moved"):
        write_folders(tmp_path / name, images, [0, 1] * 20)
        train(tiny(settings | {"data.source": str(tmp_path / name)}), tmp_path / "run")
    write_folders(tmp_path / "moved", np.flip(images, 1), [0, 1] * 20)
    with pytest.raises(InputError, match=r"other data: .*train.fingerprint was"):
        train(tiny(settings | {"data.source": str(tmp_path / "moved")}), tmp_path / "run")


def test_other_files_and_newer_formats_are_left_alone(copy, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match=r"already holds results\.json"):
        train(tiny(), tmp_path)
    (copy / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="upgrade jaxgate"):
        train(tiny(), copy)


def test_adding_seeds_trains_only_the_new_ones(copy):
    before = {path: path.stat().st_mtime_ns for path in (copy / "seeds" / "0").rglob("*")}
    assert [seed["seed"] for seed in train(tiny({"seeds": 2}), copy)["seeds"]] == [0, 1]
    assert before == {path: path.stat().st_mtime_ns for path in (copy / "seeds" / "0").rglob("*")}


@pytest.mark.slow
def test_a_run_resumes_on_another_topology(unbroken, tmp_path):
    interrupt(tiny(OFTEN), tmp_path)
    train(tiny({"seeds": 3, "mesh": {"seed": 2, "data": 4}}), tmp_path)
    chex.assert_trees_all_close(final_variables(tmp_path), final_variables(unbroken), atol=1e-5)


@pytest.mark.slow
def test_a_streaming_run_resumes_with_identical_batches(tmp_path):
    data = {"source": str(write_folders(tmp_path / "data", pixels(60, 16), [0, 1] * 30)), "image_size": 8}
    data |= {"stream": True, "random_resized_crop": True}
    config = tiny({"data": data, "train.batch_size": 4, "checkpoint.every_steps": 4})
    train(config, tmp_path / "whole")
    interrupt(config, tmp_path / "broken")
    train(config, tmp_path / "broken")
    assert_same(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_two_processes_survive_a_signal_and_the_death_of_either(tmp_path):
    settings, out = LONG | {"seeds": 2}, tmp_path / "run"
    command = "train", write_config(tmp_path / "config.json", settings), "--out", out, "--peer-timeout", 12
    for victim, number in ((1, signal.SIGTERM), (1, signal.SIGKILL), (0, signal.SIGKILL)):
        earlier = list(out.glob("seeds/*/step_*/manifest.json"))
        with processes.started(*command, processes=2) as running:
            processes.wait_for_checkpoint(out, running, earlier)
            running[victim].send_signal(number)
            if number == signal.SIGTERM:
                assert all("progress is saved" in processes.finish(process, 143) for process in running)
            elif victim == 0 and running[1].wait(400) == -signal.SIGABRT:  # JAX 0.10 races us to end it
                assert jax.__version_info__ < (0, 11) and "another task died" in running[1].stdout.read()
            else:
                assert "lost contact with another process" in processes.finish(running[1 - victim], 1)
    processes.run(*command, "checkpoint.every_steps=none", processes=2)
    train(tiny({"seeds": 2, "train.epochs": 4}), tmp_path / "whole")
    for seed in (0, 1):
        chex.assert_trees_all_close(
            final_variables(out, seed), final_variables(tmp_path / "whole", seed), atol=1e-5
        )
