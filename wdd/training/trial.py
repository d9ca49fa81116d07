"""Trying a network on two blank images: whether it suits the data, its layout, and the memory it needs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakSet

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from wdd.data.memory import free_memory
from wdd.errors import InputError, require
from wdd.models.conv import speed_up_convolutions
from wdd.models.resnet import ResNet18
from wdd.training.network import logits_of

_IMAGES = 2


class Trial(NamedTuple):
    """`kept_values` is how many the maps of one image leave for the backward pass, or 0 if unknown."""

    layout: torch.memory_format
    kept_values: int

    def require_room(self, images: int, precision: str) -> None:
        """Refuse a batch whose activations alone exceed the host's memory, as full-size photos' do."""
        needed = images * self.kept_values * (2 if "16" in precision else 4)
        free = free_memory(torch.device("cpu"))
        require(
            needed <= free,
            f"A batch of {images:,} of these images takes about {decimal(needed)} in this network, "
            f"but this host has {decimal(free)} of free memory.\n"
            "Give a smaller --data.image_size or --data.batch_size.",
        )


def fit_to_images(network: nn.Module, image_size: tuple[int, int], num_classes: int) -> Trial:
    """Refuse a network that does not suit the data, or speed it up."""
    images = torch.zeros(_IMAGES, 3, *image_size)
    _require_scores(network, images, num_classes)
    kept = _rehearse(network, images, torch.channels_last)
    if kept is None:  # usually it calls `view` on its maps or its weights
        return Trial(torch.contiguous_format, _rehearse(network, images, torch.contiguous_format) or 0)
    speed_up_convolutions(network)  # they give channels-last maps
    if isinstance(network, ResNet18):
        network.fuse_stem = True
    return Trial(torch.channels_last, kept)


def lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    for param in network.parameters():
        param.data = param.data.to(memory_format=layout) if param.ndim == 4 else param.data


def _require_scores(network: nn.Module, images: Tensor, num_classes: int) -> None:
    with _evaluating(network):
        try:
            logits = logits_of(network(images))
        except (RuntimeError, AssertionError) as error:
            shape = "×".join(map(str, images.shape[1:]))
            raise InputError(
                f"--model.network fails on {shape} images (see --data.image_size): {error}"
            ) from None
    require(
        isinstance(logits, Tensor) and logits.shape == (_IMAGES, num_classes),
        f"--model.network must return a score for each of the data's {num_classes} classes, "
        f"not {tuple(logits.shape[1:]) if isinstance(logits, Tensor) else type(logits).__name__}",
    )


def _rehearse(network: nn.Module, images: Tensor, layout: torch.memory_format) -> int | None:
    """The values that a copy keeps for each image in training, or None if it fails in either mode."""
    seen: WeakSet[torch.UntypedStorage] = WeakSet()
    sizes = []

    def count_and_drop(tensor: Tensor) -> None:
        is_map = tensor.ndim == 4 and len(tensor) == _IMAGES and not isinstance(tensor, nn.Parameter)
        if is_map and tensor.untyped_storage() not in seen:
            seen.add(tensor.untyped_storage())
            sizes.append(tensor.numel())

    images = images.contiguous(memory_format=layout)
    try:
        double = copy.deepcopy(network)
        lay_out(double, layout)
        with _evaluating(double):
            double(images)
        with saved_tensors_hooks(count_and_drop, lambda dropped: dropped):
            double(images)
    except Exception:  # it may only need a larger batch, and a real fault will show in training
        return None
    return sum(sizes) // _IMAGES


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    with torch.no_grad():
        yield
    for module, training in modes.items():
        module.training = training
