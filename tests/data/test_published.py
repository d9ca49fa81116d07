"""The named sources, and torchvision's files in a user's folder."""

import pickle
import shutil

import numpy as np
import pytest
from sklearn.datasets import load_digits
from torchvision import datasets

from tests.data.examples import CLASSES, assert_holds, random_data, random_split, write_cifar, write_idx
from wdd.data import cache

COLOUR = random_data(shape=(32, 32, 3))
GREY = random_data(shape=(28, 28))
CIFARS = pytest.mark.parametrize("dataset", [datasets.CIFAR10, datasets.CIFAR100])


def test_digits_are_scikit_learns_split_by_class(load):
    loaded, digits = load("digits"), load_digits()
    images = np.concatenate([loaded.train.images, loaded.test.images]).reshape(-1, 64)
    labels = np.concatenate([loaded.train.labels, loaded.test.labels])
    assert images.max() == 255
    rows = np.column_stack([np.rint(images / 255 * 16), labels])
    assert sorted(rows.tolist()) == sorted(np.column_stack([digits.data, digits.target]).tolist())
    np.testing.assert_allclose(loaded.test.labels.bincount(), np.bincount(digits.target) / 5, atol=1)
    # Stored runs are identified by this, so the split must never move.
    assert loaded.fingerprint == "7c9de0a449a7c5c1"


@CIFARS
def test_cifar_is_downloaded_once(server, load, monkeypatch, dataset):
    write_cifar(server.folder, COLOUR, monkeypatch, dataset)
    name = dataset.__name__.lower()
    assert_holds(load(name), COLOUR)
    assert load(name, image_size=16).train.images.shape == (12, 16, 16, 3)
    assert server.fetched == [f"/{dataset.filename}"]


def test_fashion_mnist_is_downloaded(server, load, monkeypatch):
    data = {
        split: (random_split(12, (28, 28), seed)[0], np.arange(12) % 10) for seed, split in enumerate(GREY)
    }
    monkeypatch.setattr(datasets.FashionMNIST, "resources", write_idx(server.folder, data, ".gz"))
    loaded = load("fashion_mnist")
    assert_holds(loaded, data)
    assert loaded.classes == datasets.FashionMNIST.classes


@pytest.mark.parametrize("fault", ["missing", "truncated", "stalled"])
def test_a_failed_download_points_to_a_local_copy_and_can_be_retried(
    server, load, refusal, monkeypatch, fault
):
    archive = write_cifar(server.folder, COLOUR, monkeypatch)
    content = archive.read_bytes()
    with monkeypatch.context() as patch:
        if fault == "missing":
            archive.unlink()
        elif fault == "truncated":
            archive.write_bytes(content[:1000])
        else:
            patch.setattr(server, "stalls", True)
            patch.setattr(cache, "DOWNLOAD_TIMEOUT_SECONDS", 0.1)
        message = refusal("cifar10")
    assert "--data.source FOLDER" in message
    assert datasets.CIFAR10.url in message
    archive.write_bytes(content)
    assert_holds(load("cifar10"), COLOUR)


@CIFARS
def test_cifar_in_a_folder_matches_torchvision(root, load, monkeypatch, dataset):
    archive = write_cifar(root, COLOUR, monkeypatch, dataset)
    np.testing.assert_array_equal(load(root).train.images.numpy(), dataset(root).data)
    assert load(root).classes == CLASSES
    for source in (root / dataset.base_folder, archive):
        assert_holds(load(source), COLOUR)
    shutil.rmtree(root / dataset.base_folder)
    assert_holds(load(root), COLOUR)


@pytest.mark.parametrize("name", ["batches.meta", "data_batch_3", "test_batch", "../cifar-10-python.tar.gz"])
def test_a_pickle_with_another_checksum_is_never_loaded(root, refusal, monkeypatch, name):
    write_cifar(root, COLOUR, monkeypatch)
    changed = (root / "cifar-10-batches-py" / name).resolve()
    changed.write_bytes(pickle.dumps("changed"))
    monkeypatch.delattr(pickle, "load")
    assert f"{changed} does not have the published checksum" in refusal(changed if ".." in name else root)


def test_a_missing_cifar_file(root, refusal, monkeypatch):
    write_cifar(root, COLOUR, monkeypatch)
    (root / "cifar-10-batches-py/data_batch_4").unlink()
    assert "data_batch_4: No such file" in refusal(root)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_in_a_torchvision_root(root, load, suffix):
    write_idx(root / "FashionMNIST/raw", GREY, suffix)
    assert_holds(load(root), GREY)
    if not suffix:
        np.testing.assert_array_equal(load(root).train.images[..., 0], datasets.FashionMNIST(root).data)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_damaged_idx_files(root, refusal, suffix):
    images, labels, _, other_labels = (root / name for name, _ in write_idx(root, GREY, suffix))
    shutil.copy(other_labels, labels)
    assert "has 12 images, but" in refusal(root)
    for content in (images.read_bytes()[:-9], b"", labels.read_bytes()):
        images.write_bytes(content)
        assert f"{images} is corrupt" in refusal(root)
    images.unlink()
    assert "missing the file train-images" in refusal(root)
