"""What is checked after decoding, and what the opening lines say of it."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

from tests.data.examples import (
    CLASSES,
    DATA,
    assert_holds,
    encode,
    random_data,
    random_split,
    write,
    write_folders,
    write_parquet,
)
from wdd.data import ImageSettings, load_images
from wdd.errors import InputError

GREY = random_data(shape=(6, 8))
EACH_FORMAT = pytest.mark.parametrize("write_set", [write_folders, write_parquet])


def white_on_transparent(images):
    return np.stack([np.full_like(images, 255)] * 3 + [images], axis=3)


@EACH_FORMAT
@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(
    "ruin", [np.uint16, lambda images: np.uint16(images) * 16 + 15, white_on_transparent, np.zeros_like]
)
def test_blank_images(root, refusal, write_set, split, ruin):
    images, labels = GREY[split]
    assert "images are blank" in refusal(write_set(root, {**GREY, split: (ruin(images), labels)}))


def test_one_sound_image_does_not_hide_that_the_rest_are_blank(root, refusal):
    write_folders(root, {split: (np.uint16(images) * 16, labels) for split, (images, labels) in GREY.items()})
    write(root / "train/bee/sound.png", encode(GREY["train"][0][0]))
    assert "training images are blank" in refusal(root)


def test_a_blank_class_is_refused_and_a_few_blank_images_are_counted(root, load, refusal):
    write_folders(root, GREY)
    blank = encode(np.uint16(GREY["train"][0][0]))
    write(root / "train/bee/0004.png", blank)
    assert "blank images: 1" in load(root).summary["read"]
    for name in ("0005", "0006"):
        write(root / f"train/bee/{name}.png", blank)
    assert "of the class 'bee' are mostly blank" in refusal(root)


def test_plain_swatches_are_not_blank(root, load):
    data = {
        split: (np.uint8(np.ones((6, 4, 4)) * (100 * labels + shift)[:, None, None]), labels)
        for shift, split in enumerate(DATA)
        for labels in [DATA["test"][1]]
    }
    assert_holds(load(write_folders(root, data)), data)


def test_a_test_split_that_is_a_link_to_the_training_split(root, refusal):
    (write_folders(root, {"train": DATA["train"]}) / "test").symlink_to("train")
    assert "12 of the 12 test images are also training images" in refusal(root)


@EACH_FORMAT
def test_copies_of_training_images_are_counted_and_refused_past_half(root, load, refusal, write_set):
    images, labels = DATA["test"][0].copy(), DATA["test"][1]
    images[:3] = DATA["train"][0][:3]
    data = {**DATA, "test": (images, labels)}
    assert "3 of the 6 test images are also training" in load(write_set(root, data)).summary["read"]
    images[3] = DATA["train"][0][3]
    assert "4 of the 6 test images are also training" in refusal(write_set(root, data))


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("test/bee", "train/bee", "(most of those in the class 'bee')"),
        ("train/bee", "train/ant", "class 'ant' are in another class too"),
        ("Train", "train", "are the same split"),
    ],
)
def test_a_folder_that_is_there_twice(root, refusal, link, target, message):
    write_folders(root, {"train": random_split(18, seed=0), "test": random_split(18, seed=1)})
    shutil.rmtree(root / link, ignore_errors=True)
    (root / link).symlink_to(root / target)
    assert message in refusal(root)


def test_a_test_split_that_holds_the_training_split(root, refusal):
    images, labels = random_split(30, seed=0)
    write_parquet(root, {"train": (images[::4], labels[::4]), "test": (images, labels)})
    assert "8 of the 30 test images are also training images" in refusal(root)


def test_images_count_by_their_content_whatever_their_names(root, load):
    assert_holds(load(write_folders(root, suffix="")))
    (root / "train/ant/0000").rename(root / "train/ant/0000.png")
    (root / "train/ant/0001").rename(root / "train/ant/0001.jpg?width=8")
    assert_holds(load(root))


def test_the_opening_lines_say_what_was_read_and_left_out(root, load):
    assert load(write_folders(root)).summary == {
        "data": "12 training and 6 test images of 6×8, 3 classes",
        "read": f"18 files from {root}",
    }
    write_folders(root, {"val": random_split(3, seed=2)})
    for name in ("train/loose.png", "test/ant/boxes.txt", "train/bee/a.xml", "train/bee/b.xml"):
        write(root / name, b"no image")
    for _ in ("decoded", "cached"):
        assert load(root, train_size=5, val_size=3).summary == {
            "data": "5 training, 3 validation and 6 test images of 6×8, 3 classes",
            "read": f"18 files from {root}",
            "left out": "4 images beyond --data.train_size and --data.test_size; "
            "val/, train/loose.png, test/ant/boxes.txt and 2 more",
        }


def test_unused_parquet_files_are_named(root, load):
    write_parquet(root, {**DATA, "val": DATA["train"]}, name="{split}-{shard}.parquet")
    write(root / "extra.parquet", b"")
    assert load(root).summary["read"] == f"6 files from {root}"
    assert load(root).summary["left out"] == "extra.parquet, val-0.parquet, val-1.parquet and 1 more"


def test_a_files_name_cannot_command_the_terminal(root, load):
    write(write_folders(root) / os.fsdecode(b"train/\x1b[2J\xe9"), b"")
    assert load(root).summary["left out"] == "train/?[2J?"


def test_tiny_imagenets_unlabelled_test_images_give_way_to_val(root, load):
    write_folders(root, {"train": DATA["train"], "val": DATA["test"]})
    write(root / "test/images/test_0.JPEG", encode(DATA["train"][0][0], "JPEG"))
    assert_holds(load(root))
    assert load(root).summary["left out"] == "test/"


@pytest.mark.parametrize("shape", [(17, 17), (6, 8)])
def test_a_runs_facts_bring_larger_copies_to_the_size_that_it_trained_at(root, load, cache, shape):
    data = random_data(shape)
    trained = load(write_folders(root / "small", data))
    facts = json.loads(json.dumps(trained.facts))
    assert load_images(trained.settings, facts).fingerprint == trained.fingerprint
    assert len(list(cache.rglob("*.pt"))) == 1

    larger = {split: (images.repeat(4, 1).repeat(4, 2), labels) for split, (images, labels) in data.items()}
    copies = load_images(ImageSettings(str(write_folders(root / "large", larger))), facts)
    pair = torch.stack([copies.test.images, trained.test.images]).flatten(1)
    assert torch.corrcoef(pair.float())[0, 1] > 0.95
    with pytest.raises(InputError, match="other classes than the run"):
        load_images(trained.settings, {"classes": CLASSES[::-1]})
