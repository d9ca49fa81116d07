"""Small data sets in every layout, written from known pixels."""

import gzip
import hashlib
import io
import json
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torchvision import datasets

CLASSES = ["ant", "bee", "cat"]


def random_split(count, shape=(6, 8, 3), seed=0):
    """Sorted by class, which is the order that a folder of images has."""
    images = np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)
    return images, np.sort(np.arange(count) % len(CLASSES))


def random_data(shape=(6, 8, 3)):
    return {"train": random_split(12, shape), "test": random_split(6, shape, seed=1)}


DATA = random_data()


def assert_holds(loaded, data=DATA):
    for split, (images, labels) in zip((loaded.train, loaded.test), data.values(), strict=True):
        np.testing.assert_array_equal(
            split.images.numpy(), images.reshape(*images.shape[:3], -1), strict=True
        )
        np.testing.assert_array_equal(split.labels.numpy(), labels.astype(np.int64), strict=True)


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_folders(root, data=DATA, suffix=".png", classes=CLASSES):
    for split, (images, labels) in data.items():
        for place, (image, label) in enumerate(zip(images, labels, strict=True)):
            write(root / split / classes[label] / f"{place:04}{suffix}", encode(image))
    return root


def write_shard(path, images, labels, image="img", label="label", classes=CLASSES, **more_columns):
    cells = [{"bytes": encode(one) if isinstance(one, np.ndarray) else one, "path": None} for one in images]
    table = pa.table({**more_columns, image: cells, label: labels})
    if classes:
        features = {image: {"_type": "Image"}, label: {"_type": "ClassLabel", "names": classes}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pq.write_table(table, file, row_group_size=3)


def write_parquet(root, data=DATA, name="{split}-{shard:05}-of-00003.parquet", **columns):
    for split, (images, labels) in data.items():
        for shard, rows in enumerate(np.array_split(np.arange(len(labels)), 3)):
            path = root / name.format(split=split, shard=shard, from_one=shard + 1)
            write_shard(path, images[rows], labels[rows], **columns)
    return root


def write_idx(folder, data, suffix=""):
    """Return the files' names and checksums, in torchvision's order."""
    files = []
    for split, arrays in zip(("train", "t10k"), data.values(), strict=True):
        for kind, array in zip(("images", "labels"), arrays, strict=True):
            content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            content += array.astype(np.uint8).tobytes()
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte{suffix}"
            files.append([path.name, md5(write(path, gzip.compress(content) if suffix else content))])
    return files


def write_cifar(root, data, monkeypatch, dataset=datasets.CIFAR10):
    """Write the folder and its archive, and make their checksums the published ones. Return the archive."""
    folder = root / dataset.base_folder
    key = "labels" if dataset is datasets.CIFAR10 else "fine_labels"

    def dump(name, value):
        return [name, md5(write(folder / name, pickle.dumps(value)))]

    for attribute, (images, labels) in zip(("train_list", "test_list"), data.values(), strict=True):
        names = [name for name, _ in getattr(dataset, attribute)]
        planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        parts = zip(names, np.array_split(np.arange(len(images)), len(names)), strict=True)
        files = [dump(name, {"data": planes[rows], key: labels[rows].tolist()}) for name, rows in parts]
        monkeypatch.setattr(dataset, attribute, files)
    _, checksum = dump(dataset.meta["filename"], {dataset.meta["key"]: CLASSES})
    monkeypatch.setattr(dataset, "meta", {**dataset.meta, "md5": checksum})
    with tarfile.open(root / dataset.filename, "w:gz") as archive:
        archive.add(folder, dataset.base_folder)
    monkeypatch.setattr(dataset, "tgz_md5", md5(root / dataset.filename))
    return root / dataset.filename


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()
