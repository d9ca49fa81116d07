import shutil
import unicodedata

import numpy as np
import pytest
from torchvision.datasets import ImageFolder

from tests.data.examples import (
    CLASSES,
    DATA,
    assert_holds,
    encode,
    random_split,
    write,
    write_folders,
    write_parquet,
)


def test_matches_torchvisions_image_folder(root, load):
    loaded = load(write_folders(root))
    reference = ImageFolder(root / "train")
    assert loaded.classes == reference.classes
    assert loaded.train.labels.tolist() == reference.targets
    np.testing.assert_array_equal(loaded.train.images.numpy(), [np.array(image) for image, _ in reference])


@pytest.mark.parametrize("names", [("train", "val"), ("Train", "Test"), ("training", "validation")])
def test_other_split_names(root, load, names):
    assert_holds(load(write_folders(root, dict(zip(names, DATA.values(), strict=True)))))


def test_clutter_changes_nothing(root, load):
    write_folders(root / "my données 猫 [1]", suffix=".PNG")
    clutter = [".DS_Store", "train/notes.txt", "train/ant/Thumbs.db", "train/ant/._0000.png", "README.md"]
    for name in [*clutter, "train/.ipynb_checkpoints/a.png", "test/__MACOSX/a.png", "test/bee/@eaDir/a.png"]:
        write(root / "my données 猫 [1]" / name, b"clutter")
    assert_holds(load(root))


def test_test_wins_over_val_unless_it_has_no_classes(root, load):
    write_folders(root, {**DATA, "val": random_split(12, seed=2)})
    assert_holds(load(root))
    shutil.rmtree(root / "test")
    write(root / "test" / "unlabelled.png", encode(DATA["test"][0][0]))
    assert len(load(root).test) == 12


def test_images_in_subfolders_and_behind_links_count(root, load, tmp_path):
    write_folders(root)
    (root / "train/ant").rename(tmp_path / "elsewhere")
    (root / "train/ant").mkdir()
    (root / "train/ant/images").symlink_to(tmp_path / "elsewhere")
    assert_holds(load(root))


def test_an_accent_is_one_class_however_it_is_stored(root, load):
    for form, split in (("NFC", "train"), ("NFD", "test")):
        write_folders(root, {split: DATA[split]}, classes=["f", "g", unicodedata.normalize(form, "é")])
    assert_holds(load(root))


def test_two_spellings_of_a_class_in_one_split(root, refusal):
    write_folders(root, classes=["f", *(unicodedata.normalize(form, "é") for form in ("NFC", "NFD"))])
    if len(list((root / "train").iterdir())) == 2:
        pytest.skip("this file system has one spelling of each name")
    assert "two folders for the class 'é'" in refusal(root)


def test_fingerprint_depends_on_content_alone(root, load, tmp_path):
    folders = load(write_folders(root))
    parquet = load(write_parquet(tmp_path / "other"), cache_dir=str(tmp_path / "c"), train_size=3, val_size=3)
    assert folders.fingerprint == parquet.fingerprint
    # Moving the last ant to the bees keeps every pixel in its place.
    (root / "train/ant/0003.png").rename(root / "train/bee/0003.png")
    assert load(root).fingerprint != folders.fingerprint


@pytest.mark.parametrize("split", ["train", "test"])
def test_empty_class(root, refusal, split):
    write(write_folders(root) / split / "dog" / ".DS_Store", b"")
    assert f"Class 'dog' is empty: {root / split / 'dog'}" in refusal(root)


def test_classes_that_differ(root, refusal):
    (write_folders(root) / "test/bee").rename(root / "test/Bee")
    assert f"only in {root / 'train'}: 'bee'\n  only in {root / 'test'}: 'Bee'" in refusal(root)


def test_one_class(root, refusal):
    assert "at least 2 classes" in refusal(write_folders(root, classes=["ant"] * len(CLASSES)))


def test_no_test_images(root, refusal):
    assert "none in test/CLASS/" in refusal(write_folders(root, {"train": DATA["train"]}))


def test_a_link_that_loops(root, refusal):
    (write_folders(root) / "train/ant/loop").symlink_to(".")
    assert f"{root / 'train/ant/loop'} is a link to a folder that contains it" in refusal(root)


@pytest.mark.parametrize("name", ["train/ant/gone.png", "train/ant/more", "train/dog", "test"])
def test_a_broken_link_is_not_passed_over(root, load, refusal, name):
    write_folders(root, {"train": DATA["train"], "val": DATA["test"]})
    (root / "latest-run").symlink_to("nowhere")
    assert_holds(load(root))
    (root / name).symlink_to("nowhere")
    assert f"{root / name} is a broken link" in refusal(root)


@pytest.mark.parametrize(("suffix", "content"), [("HEIC", b"\0\0\0\x18ftypheic"), ("jp2", b"\0\0\0\x0cjP  ")])
def test_an_image_format_that_cannot_be_read_is_not_passed_over(root, refusal, suffix, content):
    photo = write(write_folders(root) / f"train/ant/photo.{suffix}", content)
    assert str(photo) in refusal(root)


def test_what_is_no_data_set(root, refusal):
    assert "neither a folder nor one of cifar10, cifar100, fashion_mnist, digits" in refusal("~cifar-10")
    assert "is a file" in refusal(write(root / "images.zip", b""))
    assert "holds no data set" in refusal(root)


def test_several_data_sets(root, refusal):
    write_folders(root / "one")
    write_parquet(root / "two" / "data")
    assert f"alone in its folder:\n  {root / 'one'} (0000.png)\n  {root / 'two/data'} (train-0" in refusal(
        root
    )
