"""Image batches, made on the device: float32, NCHW with 3 channels, channels-last and normalised."""

import numpy as np
import torch
from torch import Tensor

from wdd.data.base import Place
from wdd.data.images.split import Split
from wdd.data.memory import keep_near, send
from wdd.data.order import OrderedBatches, ShuffledBatches, require_enough_for_ranks
from wdd.data.settings import ImageSettings


class TrainBatches(ShuffledBatches):
    """Shuffled, augmented batches, the same for any device and any number of ranks."""

    def __init__(
        self,
        split: Split,
        settings: ImageSettings,
        *,
        seed: int,
        device: torch.device | str,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        place = Place(rank, world_size, torch.device(device))
        require_enough_for_ranks(settings.batch_size, place, each=2)  # for batch norm
        super().__init__(len(split), settings.batch_size, seed, place)
        self._split, self._settings = split, settings
        self._pixels = _Pixels(split, place.device)

    def _start_epoch(self, order: np.ndarray, random: np.random.RandomState) -> None:
        count, _, width, channels = self._split.images.shape
        padding = self._settings.crop_padding
        # Both are drawn whether or not they are used, so that turning one on leaves the other as it was.
        mirrored = random.randint(2, size=count, dtype=np.int64) * self._settings.flip
        top, left = random.randint(2 * padding + 1, size=(2, count), dtype=np.int64)
        corners = (top * (width + 2 * padding) + left) * channels
        self._order = send(torch.from_numpy(order), self._pixels.stored.device)
        self._labels, self._corners, self._mirrored = (
            send(torch.as_tensor(values), self._place.device)
            for values in (self._split.labels[order], corners, mirrored)
        )

    def _examples(self, part: slice) -> tuple[Tensor, Tensor]:
        pixels = send(self._pixels.stored.index_select(0, self._order[part]), self._place.device)
        if self._settings.crop_padding or self._settings.flip:
            pixels = _augment(pixels, self._corners[part], self._mirrored[part], self._settings)
        return self._pixels.normalise(pixels), self._labels[part].clone()


class EvalBatches(OrderedBatches):
    """Every image once over all ranks, in order. Each rank has as many batches; its last may be empty."""

    def __init__(
        self, split: Split, batch_size: int, *, device: torch.device | str, rank: int = 0, world_size: int = 1
    ) -> None:
        place = Place(rank, world_size, torch.device(device))
        pixels, labels = _Pixels(split, place.device), split.labels.to(device)

        def examples(part: slice) -> tuple[Tensor, Tensor]:
            return pixels.normalise(send(pixels.stored[part], place.device)), labels[part].clone()

        super().__init__(len(split), batch_size, place, examples)


class _Pixels:
    """A split's images, `stored` on the device where they fit and otherwise on the host."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.stored = keep_near(split.images, device)
        mean, std = (torch.tensor(value, dtype=torch.float64) for value in (split.mean, split.std))
        # Tensors, because CUDA turns division by a number into a product, which rounds differently. They
        # span a row of pixels, because a CPU is slow to broadcast over an axis as short as the channels'.
        self._divisor, self._offset = (
            value.float().expand(split.images.shape[2], 3).contiguous().to(device)
            for value in (255 * std, -mean / std)
        )

    def normalise(self, pixels: Tensor) -> Tensor:
        """(x/255 − mean)/std in one kernel. With 0.5 for both, it is torchvision's result to the last bit."""
        return torch.addcdiv(self._offset, pixels.expand(-1, -1, -1, 3), self._divisor).permute(0, 3, 1, 2)


def _augment(pixels: Tensor, corners: Tensor, mirrored: Tensor, settings: ImageSettings) -> Tensor:
    """Crop and flip a whole batch with one indexed copy, from a canvas of the padded and the mirrored images.

    `corners` is where each crop starts in its padded image, counted in values. `mirrored` is 0 or 1.
    """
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
