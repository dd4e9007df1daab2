"""Writes each format in its real layout. `splits` maps "train" and "test" to (images, labels)."""

import gzip
import io
import json
import pickle
import shutil
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from PIL import Image

from tests.helpers import write_folders

NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def folders(root, splits):
    for split, (images, labels) in splits.items():
        write_folders(root / split, images, labels, NAMES)
    return root


def npz(root, splits):
    arrays = {}
    for split, (images, labels) in splits.items():
        arrays[f"x_{split}"] = images
        arrays[f"y_{split}"] = labels
    np.savez(root / "data.npz", **arrays)
    return root / "data.npz"


def _planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def _batches(splits):
    yield "test_batch", *splits["test"]
    images, labels = splits["train"]
    for number, rows in enumerate(np.array_split(np.arange(len(labels)), 5), 1):
        yield f"data_batch_{number}", images[rows], labels[rows]


def _python2_pickle(images, labels):
    """The opcodes that cPickle wrote for the published batches: byte strings, and NumPy's old names."""
    raw = _planes(images).tobytes()
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + struct.pack("<ciciB", b"J", len(images), b"J", 3072, 0x86)
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<i", len(raw))
        + raw
        + b"tbU\x06labels]("
        + b"".join(b"K" + bytes([label]) for label in labels)
        + b"eu."
    )


def cifar_python(root, splits):
    folder = root / "cifar-10-batches-py"
    folder.mkdir()
    for name, images, labels in _batches(splits):
        (folder / name).write_bytes(_python2_pickle(images, labels))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list(NAMES)}, 2))
    return folder


def cifar100_python(root, splits):
    for protocol, (split, (images, labels)) in zip((2, 5), splits.items(), strict=True):
        batch = {
            b"data": _planes(images),
            b"fine_labels": labels.tolist(),
            b"coarse_labels": [0] * len(labels),
        }
        (root / split).write_bytes(pickle.dumps(batch, protocol))
    (root / "meta").write_bytes(pickle.dumps({b"fine_label_names": [name.encode() for name in NAMES]}))
    return root


def cifar_binary(root, splits):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir()
    for name, images, labels in _batches(splits):
        np.column_stack([labels.astype(np.uint8), _planes(images)]).tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("\n".join(NAMES) + "\n\n")
    return folder


def cifar100_binary(root, splits):
    for split, (images, labels) in splits.items():
        np.column_stack([0 * labels, labels, _planes(images)]).astype(np.uint8).tofile(root / f"{split}.bin")
    return root


def packed(writer, kind):
    def write(root, splits):
        (root / "content").mkdir()
        writer(root / "content", splits)
        return shutil.make_archive(root / "archive", kind, root / "content")

    return write


def idx(root, splits):
    for split, (images, labels) in splits.items():
        for kind, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            if split == "train":
                (root / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(content, 1))
            else:
                (root / f"t10k-{kind}-ubyte").write_bytes(content)
    return root


def svhn(root, splits):
    for split, (images, labels) in splits.items():
        content = {
            "X": images.transpose(1, 2, 3, 0),
            "y": np.where(labels, labels, 10).astype(np.uint8)[:, None],
        }
        scipy.io.savemat(root / f"{split}_32x32.mat", content, do_compression=True)
    return root


def _png(image):
    file = io.BytesIO()
    Image.fromarray(image.squeeze()).save(file, "png", compress_level=1)
    return file.getvalue()


def parquet(root, splits):
    (root / "plain_text").mkdir()
    features = {"img": {"_type": "Image"}, "label": {"names": NAMES, "_type": "ClassLabel"}}
    for split, (images, labels) in splits.items():
        table = pa.table({"img": [{"bytes": _png(image), "path": None} for image in images], "label": labels})
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pq.write_table(table, root / "plain_text" / f"{split}-00000-of-00001.parquet", row_group_size=16)
    return root


def tfds(file_format):
    def write(root, splits):
        from jaxgate.data.formats.tfds import _library

        library = _library()

        with library.core.registered.skip_registration():

            class Sample(library.core.GeneratorBasedBuilder):
                name, VERSION = "sample", library.core.Version("1.0.0")

                def _info(self):
                    image = library.features.Image(shape=splits["train"][0].shape[1:])
                    features = {"image": image, "label": library.features.ClassLabel(names=NAMES)}
                    return library.core.DatasetInfo(
                        builder=self, features=library.features.FeaturesDict(features)
                    )

                def _split_generators(self, dl_manager):
                    return {split: self._generate_examples(*pair) for split, pair in splits.items()}

                def _generate_examples(self, images, labels):
                    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                        yield index, {"image": io.BytesIO(_png(image)), "label": int(label)}

        builder = Sample(data_dir=root, file_format="array_record")
        builder.download_and_prepare(download_config=library.download.DownloadConfig(try_download_gcs=False))
        if file_format == "tfrecord":
            _to_tfrecord(root / "sample" / "1.0.0")
        return root / "sample"

    return write


def _to_tfrecord(folder):
    """TFDS writes TFRecord only through TensorFlow, so the shards are framed by tensorboardX's writer."""
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from tensorboardX.record_writer import RecordWriter

    for shard in list(folder.glob("*.array_record-*")):
        source = ArrayRecordDataSource([str(shard)])
        writer = RecordWriter(str(shard).replace(".array_record", ".tfrecord"))
        for index in range(len(source)):
            writer.write(source[index])
        writer.close()
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace('"array_record"', '"tfrecord"'))


WRITERS = {
    "folders": folders,
    "folders.zip": packed(folders, "zip"),
    "npz": npz,
    "cifar_python": cifar_python,
    "cifar_python.tar.gz": packed(cifar_python, "gztar"),
    "cifar100_python": cifar100_python,
    "cifar_binary": cifar_binary,
    "cifar_binary.tar.gz": packed(cifar_binary, "gztar"),
    "cifar100_binary": cifar100_binary,
    "idx": idx,
    "svhn": svhn,
    "parquet": parquet,
    "tfds_array_record": tfds("array_record"),
    "tfds_tfrecord": tfds("tfrecord"),
}


def content(images, labels):
    """Regardless of order, which folders and TFDS do not keep."""
    return sorted((int(label), image.tobytes()) for image, label in zip(images, labels, strict=True))
