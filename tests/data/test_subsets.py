import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.examples import random_split, write_folders, write_parquet
from wdd.data import ImageSettings
from wdd.data.images.split import stratified
from wdd.errors import InputError


def rows(split):
    return {
        (image.numpy().tobytes(), int(label)) for image, label in zip(split.images, split.labels, strict=True)
    }


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.data())
def test_a_subset_covers_the_classes_in_proportion_and_grows_by_adding(counts, data):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    size = data.draw(st.integers(len(counts), len(labels)))
    chosen = stratified(labels, size)
    taken = np.bincount(labels[chosen], minlength=len(counts))
    assert taken.sum() == size
    assert taken.min() >= 1
    # No class is more than one image ahead of another's share.
    assert ((taken - 1) / counts).max() <= (taken / counts).min()
    assert stratified(labels, size + 1)[chosen].all()


def test_subsets_are_random_but_ignore_the_runs_seed(root, load):
    write_parquet(root, {"train": random_split(90), "test": random_split(30, seed=1)})
    whole, subsets = load(root), []
    for seed in (0, 1):
        torch.manual_seed(seed), np.random.seed(seed)
        subsets.append(load(root, train_size=9, test_size=6, val_size=12))
    for name, size in (("train", 3), ("test", 2), ("val", 4)):
        first, second = (getattr(subset, name) for subset in subsets)
        assert rows(first) == rows(second) <= rows(whole.test if name == "test" else whole.train)
        assert first.labels.bincount().tolist() == [size] * 3
    assert not torch.equal(subsets[0].test.images[:2], whole.test.images[:2])


def test_validation_is_held_out_whatever_the_training_size(root, load):
    whole = load(write_folders(root))
    full, small = load(root, val_size=3), load(root, val_size=3, train_size=4)
    assert whole.val is None
    assert rows(full.train) == rows(whole.train) - rows(full.val)
    assert rows(small.val) == rows(full.val)
    assert rows(small.train) < rows(full.train)


def test_validation_leaves_every_class_a_training_image(root, load):
    images, _ = random_split(12)
    write_parquet(root, {"train": (images, np.array([0] * 9 + [1, 1, 2])), "test": random_split(6, seed=1)})
    assert load(root, val_size=9).train.labels.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_size": 13}, "--data.train_size is 13, but only 12"),
        ({"train_size": 10, "val_size": 3}, "--data.train_size is 10, but only 9"),
        ({"test_size": 7}, "--data.test_size is 7, but only 6"),
        ({"val_size": 10}, "--data.val_size is 10, but only 9"),
        *(
            ({flag: 2}, f"--data.{flag} is 2, too few to cover the 3")
            for flag in ("train_size", "test_size", "val_size")
        ),
        ({"crop_padding": 6}, "--data.crop_padding must be below the images' side of 6"),
    ],
)
def test_settings_that_do_not_suit_the_data(root, refusal, settings, message):
    assert message in refusal(write_folders(root), **settings)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("batch_size", value) for value in (1, None, 2.5, float("nan"))),
        *((field, 0) for field in ("train_size", "test_size", "image_size")),
        *((field, value) for field in ("val_size", "crop_padding") for value in (-1, None, True)),
        *(("source", ""), ("cache_dir", ""), ("flip", None), ("source", "a\0b")),
        *(("mean", value) for value in (123.7, [0.5, 0.5], float("nan"), "0.5", None)),
        *(("std", value) for value in (0, [0.2, 0, 0.2], 58.4)),
    ],
)
def test_settings_out_of_range(field, value):
    with pytest.raises(InputError, match=f"--data.{field} "):
        ImageSettings(**{field: value})


def test_one_normalisation_has_one_spelling():
    assert {ImageSettings(mean=[0.5] * 3), ImageSettings(std=(0.5,) * 3)} == {ImageSettings()}
