"""Batches made on the device. A training batch is a pure function of the seed, the epoch and its index."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wdd.data.memory import storage_device
from wdd.data.settings import DataSettings, steps_per_epoch
from wdd.data.split import Split, seeded
from wdd.errors import require


class Batch(NamedTuple):
    """One rank's part of a batch.

    `images` is float32, NCHW with 3 channels, channels-last, in [-1, 1]. The part's mean loss times `share`,
    averaged over the ranks, is the whole batch's mean loss.
    """

    images: Tensor
    labels: Tensor
    share: float


class _Draws(NamedTuple):
    """An epoch's random choices, for each place in its order."""

    epoch: int
    order: Tensor
    labels: Tensor
    # Where each crop starts in its padded image, in values, and whether it is cut from the mirror image.
    corners: Tensor
    mirrored: Tensor


class TrainBatches:
    """Shuffled, augmented batches, the same for any device and any number of ranks."""

    def __init__(
        self,
        split: Split,
        settings: DataSettings,
        *,
        seed: int,
        device: torch.device | str,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        require(
            settings.batch_size >= 2 * world_size,
            f"--data.batch_size {settings.batch_size} is shared by {world_size} devices, and each needs "
            f"2 images. Give at least {2 * world_size}.",
        )
        self._pixels = _Pixels(split.images, torch.device(device))
        self._labels = split.labels
        self._settings = settings
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._draws: _Draws | None = None

    def __len__(self) -> int:
        return steps_per_epoch(len(self._labels), self._settings.batch_size)

    def batch(self, epoch: int, index: int) -> Batch:
        """This rank's part of the epoch's batch number `index`."""
        if not 0 <= index < len(self):
            raise IndexError(f"An epoch has {len(self)} batches, so there is no batch {index}.")
        if self._draws is None or self._draws.epoch != epoch:
            self._draws = self._draw(epoch)
        draws = self._draws
        part, share = self._part(index)
        pixels = self._pixels.fetch(draws.order[part])
        if self._settings.crop_padding or self._settings.flip:
            pixels = _augment(pixels, draws.corners[part], draws.mirrored[part], self._settings)
        return Batch(self._pixels.scale(pixels), draws.labels[part].clone(), share)

    def _part(self, index: int) -> tuple[slice, float]:
        start = index * self._settings.batch_size
        stop = len(self._labels) if index == len(self) - 1 else start + self._settings.batch_size
        if stop - start < 2 * self._world_size:
            return slice(start, stop), 1.0
        part = _rank_part(start, stop, self._rank, self._world_size)
        return part, (part.stop - part.start) * self._world_size / (stop - start)

    def _draw(self, epoch: int) -> _Draws:
        count, _, width, channels = self._pixels.stored.shape
        padding = self._settings.crop_padding
        # Always in this sequence, so that turning augmentation on keeps the order.
        random = seeded(self._seed, epoch)
        order = torch.from_numpy(random.permutation(count)).long()
        mirrored = random.randint(2, size=count, dtype=np.int64) * self._settings.flip
        top, left = random.randint(2 * padding + 1, size=(2, count), dtype=np.int64)
        corners = (top * (width + 2 * padding) + left) * channels
        on_device = (self._labels[order], torch.from_numpy(corners), torch.from_numpy(mirrored))
        return _Draws(
            epoch,
            _send(order, self._pixels.stored.device),
            *(_send(values, self._pixels.device) for values in on_device),
        )


class EvalBatches:
    """Every image once over all ranks, in order. Each rank has as many batches; its last may be empty."""

    def __init__(
        self, split: Split, batch_size: int, *, device: torch.device | str, rank: int = 0, world_size: int = 1
    ) -> None:
        self._pixels = _Pixels(split.images, torch.device(device))
        self._labels = split.labels.to(device)
        step = max(batch_size, world_size)
        self._parts = [
            _rank_part(start, min(start + step, len(split)), rank, world_size)
            for start in range(0, len(split), step)
        ]

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Batch]:
        for part in self._parts:
            pixels = _send(self._pixels.stored[part], self._pixels.device)
            yield Batch(self._pixels.scale(pixels), self._labels[part].clone(), 1.0)


class _Pixels:
    """A split's images: on the device where they fit, otherwise on the host."""

    def __init__(self, images: Tensor, device: torch.device) -> None:
        self.device = device
        self.stored = images.to(storage_device(images.nbytes, device))
        # A tensor, because CUDA turns division by a number into a product, which rounds differently.
        self._half_range = torch.tensor(127.5, dtype=torch.float32, device=device)

    def fetch(self, index: Tensor) -> Tensor:
        return _send(self.stored.index_select(0, index), self.device)

    def scale(self, pixels: Tensor) -> Tensor:
        """x/127.5 − 1, which is (x/255 − 0.5)/0.5 to the last bit."""
        values = pixels.to(torch.float32).div_(self._half_range).sub_(1)
        if values.shape[3] == 1:
            values = torch.cat([values] * 3, dim=3)
        return values.permute(0, 3, 1, 2)


def _rank_part(start: int, stop: int, rank: int, world_size: int) -> slice:
    size, extra = divmod(stop - start, world_size)
    first = start + rank * size + min(rank, extra)
    return slice(first, first + size + (rank < extra))


def _send(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    if device.type == "cuda" and not values.is_cuda:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def _augment(pixels: Tensor, corners: Tensor, mirrored: Tensor, settings: DataSettings) -> Tensor:
    """Lay out every padded image and its mirror image, then copy one window of that for each sample."""
    count, height, width, channels = pixels.shape
    padding = settings.crop_padding
    canvas = pixels.new_zeros(1 + settings.flip, count, height + 2 * padding, width + 2 * padding, channels)
    inside = canvas[:, :, padding : padding + height, padding : padding + width]
    inside[0] = pixels
    if settings.flip:
        inside[1] = pixels.flip(2)
    side_stride, image_stride, row_stride = canvas.stride()[:3]
    starts = mirrored * side_stride + torch.arange(count, device=pixels.device) * image_stride + corners
    window_span = (height - 1) * row_stride + width * channels
    windows = canvas.as_strided(
        (canvas.numel() - window_span + 1, height, width * channels), (1, row_stride, 1)
    )
    return windows.index_select(0, starts).view(pixels.shape)
