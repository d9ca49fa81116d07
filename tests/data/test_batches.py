import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import functional as transforms

from tests.data.examples import random_data, write_folders
from wdd.data import EvalBatches, ImageSettings, Place, TrainBatches, memory, steps_per_epoch
from wdd.data.images.split import Split
from wdd.errors import InputError

AUGMENTED = ImageSettings(batch_size=8, crop_padding=2, flip=True)


def numbered(count, channels=3):
    """Random images, each labelled with its place."""
    images = np.random.default_rng(0).integers(256, size=(count, 5, 7, channels), dtype=np.uint8)
    return Split(torch.from_numpy(images), torch.arange(count))


def normalized(image):
    return transforms.normalize(transforms.to_tensor(image.numpy()), [0.5], [0.5]).expand(3, -1, -1)


def epoch(split, settings, number=0, **options):
    batches = TrainBatches(split, settings, **{"seed": 0, "device": "cpu", **options})
    return [batches.batch(number, index) for index in range(len(batches))]


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        assert torch.equal(batch.inputs.cpu(), other.inputs)
        assert torch.equal(batch.targets.cpu(), other.targets)


@pytest.mark.parametrize("channels", [1, 3])
def test_images_are_exactly_to_tensor_and_normalize(channels):
    split = numbered(60, channels)
    assert len(split.images.unique()) == 256
    for images, labels, share in [
        *epoch(split, ImageSettings(batch_size=32)),
        *EvalBatches(split, 32, device="cpu"),
    ]:
        assert (images.dtype, labels.dtype, share) == (torch.float32, torch.int64, 1.0)
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(images, torch.stack([normalized(image) for image in split.images[labels]]))


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3)])
def test_mean_and_std_are_torchvisions_in_every_split(root, load, shape):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    data = load(
        write_folders(root, random_data(shape)), mean=mean, std=std, train_size=3, val_size=3, test_size=3
    )
    batches = [data.train_batches(0, Place()).batch(0, 0), *data.held_out_batches(Place(), "val")]
    batches += data.held_out_batches(Place())
    for (images, labels, _), split in zip(batches, (data.train, data.val, data.test), strict=True):
        pixels = split.images[labels].permute(0, 3, 1, 2).expand(-1, 3, -1, -1)  # one image of each class
        torch.testing.assert_close(images, transforms.normalize(pixels / 255, mean, std))


@pytest.mark.parametrize(
    ("padding", "flip", "channels"), [(1, True, 3), (2, False, 3), (0, True, 3), (1, True, 1)]
)
def test_each_sample_gets_one_of_torchvisions_crops_and_flips_with_equal_chances(padding, flip, channels):
    image = numbered(1, channels).images[0]
    padded = transforms.pad(normalized(image), [padding], fill=-1)
    corners = itertools.product(range(2 * padding + 1), repeat=2)
    variants = [transforms.crop(padded, top, left, 5, 7) for top, left in corners]
    variants += [transforms.hflip(variant) for variant in variants] * flip
    count = 200 * len(variants)
    copies = Split(image.repeat(count, 1, 1, 1), torch.arange(count))
    [batch] = epoch(copies, ImageSettings(batch_size=count, crop_padding=padding, flip=flip))
    assert batch.inputs.is_contiguous(memory_format=torch.channels_last)
    matches = [int((batch.inputs == variant).flatten(1).all(1).sum()) for variant in variants]
    assert sum(matches) == count
    assert 140 < min(matches) <= max(matches) < 260


def test_augmented_images_keep_their_labels_and_their_order():
    shades = torch.arange(20, dtype=torch.uint8)
    split = Split(shades.view(-1, 1, 1, 1).repeat(1, 5, 7, 3), shades.long())
    for batch, plain in zip(epoch(split, AUGMENTED), epoch(split, ImageSettings(batch_size=8)), strict=True):
        assert torch.equal(batch.targets, plain.targets)
        assert torch.equal(batch.inputs[:, :, 2, 3], plain.inputs[:, :, 2, 3])


@pytest.mark.parametrize(
    ("count", "sizes"), [(16, [8, 8]), (17, [8, 9]), (18, [8, 8, 2]), (9, [9]), (2, [2]), (23, [8, 8, 7])]
)
def test_batch_sizes(count, sizes):
    assert [len(batch.targets) for batch in epoch(numbered(count), AUGMENTED)] == sizes
    assert steps_per_epoch(count, 8) == len(sizes)


def test_a_batch_depends_on_seed_epoch_and_index_alone():
    split = numbered(30)
    states = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()
    batches = TrainBatches(split, AUGMENTED, seed=5, device="cpu")
    for number, index in [(3, 2), (0, 3), (3, 2), (3, 2), (3, 0)]:
        batch = batches.batch(number, index)
        assert_same([batch], [epoch(split, AUGMENTED, number, seed=5)[index]])
        batch.inputs.zero_(), batch.targets.zero_()
    np.testing.assert_equal(
        (random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()), states
    )
    with pytest.raises(IndexError):
        batches.batch(0, 4)


def test_no_two_seeds_or_epochs_share_an_order():
    keys = list(itertools.product([0, 1, 2, 2**32, 2**32 + 1, -1], range(3)))
    orders = {
        tuple(epoch(numbered(30), ImageSettings(), n, seed=seed)[0].targets.tolist()) for seed, n in keys
    }
    assert len(orders) == len(keys)


@given(count=st.integers(2, 50), world_size=st.integers(1, 4), spare=st.integers(0, 9))
def test_ranks_share_the_one_devices_batches(count, world_size, spare):
    split = numbered(count)
    settings = ImageSettings(batch_size=2 * world_size + spare, crop_padding=1, flip=True)
    alone = epoch(split, settings)
    assert sorted(torch.cat([batch.targets for batch in alone]).tolist()) == list(range(count))
    ranks = [epoch(split, settings, rank=rank, world_size=world_size) for rank in range(world_size)]
    for whole, *parts in zip(alone, *ranks, strict=True):
        assert min(len(part.targets) for part in parts) >= 2
        weighted = [part.targets.double().mean() * part.share for part in parts]
        assert np.mean(weighted) == pytest.approx(whole.targets.double().mean())
        if len(whole.targets) < 2 * world_size:
            assert_same(parts, [whole] * world_size)
        else:
            assert torch.equal(torch.cat([part.inputs for part in parts]), whole.inputs)


def test_a_batch_too_small_for_the_ranks_is_refused():
    with pytest.raises(InputError, match=r"--data\.batch_size 8 .* 5 devices.* at least 10"):
        epoch(numbered(20), AUGMENTED, world_size=5)


@given(count=st.integers(1, 101), batch_size=st.integers(2, 20), world_size=st.integers(1, 5))
def test_evaluation_counts_each_image_once(count, batch_size, world_size):
    split, seen = numbered(count, channels=1), []
    ranks = [
        EvalBatches(split, batch_size, device="cpu", rank=r, world_size=world_size) for r in range(world_size)
    ]
    for batches in ranks:
        sizes = [len(batch.inputs) for batch in batches]
        assert len(sizes) == len(batches) == len(ranks[0])
        assert all(sizes[:-1])
        assert max(sizes) <= batch_size
        seen += [label for batch in batches for label in batch.targets.tolist()]
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize(("free", "home"), [(10**9, "meta"), (4000, "cpu")])
def test_a_set_too_large_for_the_device_is_batched_from_the_host(monkeypatch, free, home):
    """The meta device holds no values, so this also fails if making a batch reads one back."""
    monkeypatch.setattr(memory, "free_memory", lambda device: free)
    split = numbered(20)
    train, test = TrainBatches(split, AUGMENTED, seed=0, device="meta"), EvalBatches(split, 8, device="meta")
    assert memory.keep_near(split.images, torch.device("meta")).device.type == home
    for images, labels, _ in (train.batch(0, 0), next(iter(test))):
        assert (images.device.type, labels.device.type, images.shape) == ("meta", "meta", (8, 3, 5, 7))


@pytest.mark.gpu
@pytest.mark.parametrize("free", [10**9, 0])
@pytest.mark.parametrize("channels", [1, 3])
def test_cuda_gives_the_cpus_batches_without_waiting(monkeypatch, free, channels):
    monkeypatch.setattr(memory, "free_memory", lambda device: free)
    split, settings = numbered(100, channels), ImageSettings(batch_size=32, crop_padding=2, flip=True)
    train, test = TrainBatches(split, settings, seed=0, device="cuda"), EvalBatches(split, 32, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = [*(train.batch(0, index) for index in range(len(train))), *test]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(batches, [*epoch(split, settings), *EvalBatches(split, 32, device="cpu")])
