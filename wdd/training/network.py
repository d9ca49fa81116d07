"""The `--model.*` flags, and building the network that they name."""

import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.func import functional_call

from wdd.data.memory import free_memory
from wdd.errors import InputError, require
from wdd.models.conv import speed_up_convolutions
from wdd.models.resnet import ResNet18


@dataclass(frozen=True)
class ModelSettings:
    """The network, and how its training step is executed.

    Args:
        network: The import path of a module class or factory, such as torchvision.models.resnet34. It takes
            3-channel images, and is given `num_classes` if it accepts that.
        network_args: Its arguments, such as `stem: cifar` for wdd.resnet18.
        decay_biases_and_norms: Decay biases and normalisation weights too, as the paper does.
        compile: Run the network and the loss through torch.compile.
        cuda_graph: Compile the forward and backward pass, and replay them as one CUDA graph.
    """

    network: str = "wdd.resnet18"
    network_args: dict[str, Any] = field(default_factory=dict)
    decay_biases_and_norms: bool = True
    compile: bool = False
    cuda_graph: bool = False


def build_network(settings: ModelSettings, num_classes: int) -> nn.Module:
    """The network, with weights from torch's global random state."""
    try:
        factory = pkgutil.resolve_name(settings.network)
        parameters = inspect.signature(factory).parameters
        takes_classes = "num_classes" in parameters or settings.network.startswith("torchvision.")
        network = factory(**({"num_classes": num_classes} if takes_classes else {}) | settings.network_args)
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"--model.network {settings.network} cannot be built: {error}") from None
    require(
        isinstance(network, nn.Module), f"--model.network {settings.network} does not give a torch.nn.Module"
    )
    return network


def logits_of(output: Any) -> Tensor:
    """The class scores in a network's output. Inception and GoogLeNet wrap theirs."""
    return getattr(output, "logits", output)


def fit_to_images(network: nn.Module, image_size: tuple[int, int], num_classes: int) -> torch.memory_format:
    """Refuse a network that does not suit the data, or speed it up. Returns the layout for its images."""
    images = torch.zeros(2, 3, *image_size)
    with _evaluating(network):
        try:
            logits = logits_of(network(images))
        except (RuntimeError, AssertionError) as error:
            shape = "×".join(map(str, images.shape[1:]))
            raise InputError(
                f"--model.network fails on {shape} images (see --data.image_size): {error}"
            ) from None
        require(
            isinstance(logits, Tensor) and logits.shape == (2, num_classes),
            f"--model.network must return a score for each of the data's {num_classes} classes, "
            f"not {tuple(logits.shape[1:]) if isinstance(logits, Tensor) else type(logits).__name__}",
        )
    if not _takes_channels_last(network, images):
        return torch.contiguous_format
    speed_up_convolutions(network)  # they give channels-last maps
    if isinstance(network, ResNet18):
        network.fuse_stem = True
    return torch.channels_last


def _takes_channels_last(network: nn.Module, images: Tensor) -> bool:
    """A network that calls `view` on its maps or its weights does not. It is tried on copies of its state."""

    def converted(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.channels_last if tensor.ndim == 4 else torch.preserve_format)

    with torch.no_grad():
        state = {
            name: converted(each) for name, each in [*network.named_parameters(), *network.named_buffers()]
        }
        try:
            functional_call(network, state, converted(images))
            with _evaluating(network):
                functional_call(network, state, converted(images))
        except RuntimeError:
            return False
    return True


def require_room(network: nn.Module, images: int, image_size: tuple[int, int], precision: str) -> None:
    """Refuse a batch whose activations alone exceed the host's memory, as full-size photos' do."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.ndim == 4 and len(tensor) == 1 and not isinstance(tensor, nn.Parameter):
            sizes[tensor.data_ptr()] = tensor.numel()
        return tensor.detach()

    with _evaluating(network), torch.enable_grad(), saved_tensors_hooks(note, lambda tensor: tensor):
        network(torch.zeros(1, 3, *image_size))
    needed = images * sum(sizes.values()) * (2 if "16" in precision else 4)
    free = free_memory(torch.device("cpu"))
    require(
        needed <= free,
        f"A batch of {images:,} images of {image_size[0]}×{image_size[1]} takes at least {decimal(needed)} "
        f"in this network, but this host has {decimal(free)} of free memory.\n"
        "Give a smaller --data.image_size or --data.batch_size.",
    )


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
