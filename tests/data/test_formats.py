import http.server
import io
import pickle
import socket
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxgate import InputError
from jaxgate.config import DataConfig
from jaxgate.data import load_dataset
from jaxgate.data.formats.tfds import check_reachable
from tests.data.writers import NAMES, WRITERS, content
from tests.helpers import pixels

SPLITS = {"train": (pixels(30, 32), np.arange(30) % 10), "test": (pixels(10, 32, seed=1), np.arange(10))}


def load(source, **settings):
    return load_dataset(DataConfig(source=str(source), validation_fraction=0, **settings))


@pytest.fixture(scope="module")
def cifar_sample(fixtures):
    """Real images: the first few of each class."""
    found = {name: [] for name in NAMES}
    with tarfile.open(fixtures / "data" / "cifar10-test.tar.gz", "r|gz") as archive:
        for member in archive:
            if not member.isfile():
                continue
            of_class = found[Path(member.name).parent.name]
            if len(of_class) < 5:
                png = io.BytesIO(archive.extractfile(member).read())
                of_class.append(np.asarray(Image.open(png)))
    by_class = np.array(list(found.values()))
    images = by_class.swapaxes(0, 1).reshape(50, 32, 32, 3)  # the classes take turns
    labels = np.arange(50) % 10
    return {"train": (images[:40], labels[:40]), "test": (images[40:], labels[40:])}


def assert_round_trip(folder, name, splits):
    dataset = load(WRITERS[name](folder, splits))
    for split, loaded in (("train", dataset.train), ("test", dataset.test)):
        assert content(loaded.images(), loaded.labels) == content(*splits[split])
    assert dataset.preprocessing.image_shape == (32, 32, 3)
    numbered = name in ("npz", "cifar100_binary", "idx", "svhn")
    assert dataset.preprocessing.class_names == (tuple("0123456789") if numbered else NAMES)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_pixels_and_labels(tmp_path, name):
    assert_round_trip(tmp_path, name, SPLITS)


@pytest.mark.parametrize("name", WRITERS)
def test_real_cifar10_through_every_format(tmp_path, name, cifar_sample):
    assert_round_trip(tmp_path, name, cifar_sample)


@pytest.mark.parametrize("name", ["folders", "parquet", "tfds_array_record", "tfds_tfrecord"])
def test_streaming_gives_the_same_images_and_decodes_nothing_ahead(tmp_path, name):
    train = load(WRITERS[name](tmp_path, SPLITS), stream=True).train
    assert not isinstance(train.store, np.ndarray)
    assert content(train.images(), train.labels) == content(*SPLITS["train"])


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "folders"])
def test_a_truncated_file_is_refused(tmp_path, name):
    source = Path(WRITERS[name](tmp_path, SPLITS))
    files = [source] if source.is_file() else [path for path in source.rglob("*") if path.is_file()]
    victim = max(files, key=lambda path: path.stat().st_size)
    victim.write_bytes(victim.read_bytes()[: victim.stat().st_size // 2 + 1])
    with pytest.raises(InputError, match=tmp_path.name):
        load(source)


@pytest.mark.parametrize(
    "name", ["folders", "folders.zip", "cifar_binary.tar.gz", "npz", "idx", "svhn", "parquet"]
)
def test_the_size_limit(tmp_path, name):
    with pytest.raises(InputError, match="max_unpacked_gb"):
        load(WRITERS[name](tmp_path, SPLITS), max_unpacked_gb=1e-5)


def test_a_tar_bomb_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("big")
    member.size = 10**9
    (tmp_path / "bomb.tar").write_bytes(member.tobuf() + bytes(2048))
    with pytest.raises(InputError, match="200 times its size"):
        load(tmp_path / "bomb.tar")


def test_an_archive_cannot_write_outside_the_cache(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("../outside.png", b"")
    with pytest.raises(InputError, match="points outside"):
        load(tmp_path / "data.zip")


def test_pickled_code_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(InputError, match="never run"):
        load(tmp_path)
    np.savez(tmp_path / "objects.npz", x_train=np.array([Payload()]))
    with pytest.raises(InputError, match="never unpickled"):
        load(tmp_path / "objects.npz")
    assert not (tmp_path / "ran").exists()


def test_tfds_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    WRITERS["tfds_array_record"](tmp_path, SPLITS)
    assert len(load("tfds:sample").train) == len(load("tfds:sample:1.0.0").train) == 30
    with pytest.raises(InputError, match="cannot find 'no_such_set'"):
        load("tfds:no_such_set")


@pytest.mark.parametrize(
    "name", ["cifar10", "cifar100", "svhn", "mnist", "fashion_mnist", "imagenette", "imagenet"]
)
def test_unprepared_tfds_names_the_extra(name, monkeypatch):
    monkeypatch.setattr("jaxgate.data.formats.tfds._has_tensorflow", lambda: False)
    with pytest.raises(InputError, match=r"tfds-prepare.*set data\.source to their path"):
        load(f"tfds:{name}")


def test_a_failed_download_says_so_and_shows_the_way_round(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/there" else 404)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        check_reachable("set", f"http://127.0.0.1:{server.server_port}/there")
        with pytest.raises(InputError, match=r"404.*set data\.source"):
            check_reachable("set", f"http://127.0.0.1:{server.server_port}/gone")
        server.shutdown()
    monkeypatch.setattr("jaxgate.data.formats.tfds._CONNECT_SECONDS", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(InputError, match="cannot download set"),
    ):
        check_reachable("set", f"http://127.0.0.1:{silent.getsockname()[1]}/")
