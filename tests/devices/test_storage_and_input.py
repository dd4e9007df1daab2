import io
import os
import resource
import threading
from hashlib import sha256

import jax.numpy as jnp
import numpy as np
import pytest

from jaxgate import InputError
from jaxgate._io.background import Background
from jaxgate.config import DataConfig
from jaxgate.data import load_dataset
from jaxgate.data.batches import stream_images
from jaxgate.data.formats import tfds
from jaxgate.data.formats.tfds import local_copy
from jaxgate.runs import records as manifests
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.training import feeds as waiting
from jaxgate.training import train
from jaxgate.training.run import RunProgress
from tests.helpers import pixels, tiny, write_folders


def test_training_goes_on_during_a_save(tmp_path, monkeypatch):
    """The first save, at step 20, is held until training has ended the second epoch, at step 22."""
    trained_on, save, held = threading.Event(), SeedCheckpoints.save, []

    def slow_save(*arguments):
        held.append(trained_on.wait(60))
        save(*arguments)

    monkeypatch.setattr(SeedCheckpoints, "save", slow_save)
    monkeypatch.setattr(RunProgress, "epoch_done", lambda _, epoch: epoch["epoch"] == 2 and trained_on.set())
    train(tiny({"checkpoint.every_steps": 20}), tmp_path)
    first = manifests.verified_record(tmp_path / "seeds" / "0" / "step_000000020")
    assert held == [True, True] and (first.step, len(first.epochs), first.status) == (20, 1, "running")


def test_no_job_runs_after_one_has_failed():
    done = []
    with Background() as background:
        for job in (lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2)):
            background.submit(job)
        with pytest.raises(ZeroDivisionError):
            background.wait()
    assert done == [1] and background.has_failed


def test_a_checksum_needs_no_more_of_a_file_than_tensorflows_have():
    class OnlyRead(io.IOBase):
        def read(self):
            return b"content"

    class RemotePath:
        def open(self, mode):
            return OnlyRead()

    assert manifests._checksum(RemotePath()) == sha256(b"content").hexdigest()


def test_1024_shards_are_read_within_256_open_files(tmp_path):
    from array_record.python.array_record_module import ArrayRecordWriter

    files = [tmp_path / f"set.array_record-{shard:05d}" for shard in range(1024)]
    for shard, file in enumerate(files):
        writer = ArrayRecordWriter(str(file), "group_size:1,uncompressed")
        for index in range(shard % 3):  # some shards are empty
            writer.write(f"{shard} {index}".encode())
        writer.close()
    expected = [f"{shard} {index}".encode() for shard in range(1024) for index in range(shard % 3)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        count, read = tfds.open_array_records(files, "signature")
        order = np.random.RandomState(0).permutation(count)
        assert count == len(expected) and [read(row) for row in order] == [expected[row] for row in order]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        tfds._open_shard.cache_clear()


def test_any_flipped_bit_of_a_tfrecord_is_noticed(tmp_path):
    from tensorboardX.record_writer import RecordWriter

    file, contents = tmp_path / "set.tfrecord", [b"first", b"", b"the third"]
    writer = RecordWriter(str(file))
    for content in contents:
        writer.write(content)
    writer.close()

    def read_all():
        count, read = tfds.open_tfrecords([file], signature=file.read_bytes().hex())
        return [read(row) for row in range(count)]

    sound = file.read_bytes()
    assert read_all() == contents
    for place in range(len(sound)):
        file.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
        with pytest.raises(InputError, match=r"set\.tfrecord is damaged"):
            read_all()


def test_a_tfds_folder_in_a_bucket_keeps_its_address(monkeypatch):
    asked = []
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/tfds")
    monkeypatch.setattr("jaxgate._io.storage._set_up_gcs", lambda: None)
    monkeypatch.setattr(tfds, "prepared_versions", lambda folder: [folder / "3.0.2"])
    monkeypatch.setattr(tfds, "read_prepared", lambda folder, splits: asked.append(str(folder)))
    tfds.read_named("cifar10", None)
    assert asked == ["gs://bucket/tfds/cifar10/3.0.2"]


def test_a_remote_folder_is_copied_once_and_again_if_it_changes(tmp_path):
    from etils import epath

    (tmp_path / "inner").mkdir()
    (tmp_path / "shard").write_text("one")
    copy = local_copy(epath.Path(tmp_path))
    assert [file.read_text() for file in copy.iterdir()] == ["one"] and local_copy(
        epath.Path(tmp_path)
    ) == copy
    (tmp_path / "shard").write_text("another")
    assert (local_copy(epath.Path(tmp_path)) / "shard").read_text() == "another"


def test_processes_stream_what_threads_do_and_name_a_damaged_image(tmp_path):
    write_folders(tmp_path, pixels(60, 16), [0, 1] * 30)
    split = load_dataset(DataConfig(source=str(tmp_path), stream=True, image_size=8)).train

    def stream(processes):
        return stream_images(split, [0, 5], 10, np.arange(10), range(2, 2000), True, processes)

    by_threads, by_processes = stream(0), stream(2)
    for _ in range(7):
        np.testing.assert_array_equal(next(by_processes), next(by_threads))
    by_threads.close()
    for image in tmp_path.glob("cat/*.png"):
        image.write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"cannot read the image .*cat"):
        list(by_processes)


@pytest.mark.parametrize(("seconds_for_a_batch", "warnings"), [(0.1, 0), (0.6, 1)])
def test_a_device_that_waits_for_data_is_reported_once(monkeypatch, caplog, seconds_for_a_batch, warnings):
    clock = iter(np.arange(1000) * seconds_for_a_batch)
    monkeypatch.setattr(waiting, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    wait, ended_step = waiting.DataWait("Buy cores."), jnp.zeros(()).block_until_ready()
    for _ in range(30):
        wait.next_batch(iter([{}]), ended_step)
        wait.end_stretch(seconds=1.0)
    assert (
        caplog.text.count("waits for data, up to 60% of the time. Buy cores.")
        == warnings
        == len(caplog.records)
    )
