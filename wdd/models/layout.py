"""The order in memory of a network's images and filters. Channels-last is the faster one on CPUs and GPUs."""

import copy

import torch
from torch import Tensor, nn


def fastest_layout(network: nn.Module, images: Tensor) -> torch.memory_format:
    """Channels-last, unless a copy of the network fails on two such images, in training or evaluation."""
    images = images[:2].contiguous(memory_format=torch.channels_last)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            trial = copy.deepcopy(network)
            lay_out(trial, torch.channels_last)
            trial.eval()(images)
            trial.train()(images)
    except Exception:  # usually it calls `view` on its maps or its weights; a real fault shows in training
        return torch.contiguous_format
    return torch.channels_last


def lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    """Store the filters in this layout. `network.to` would fail on those of a 3-D convolution."""
    for param in network.parameters():
        if not nn.parameter.is_lazy(param) and param.ndim == 4:
            param.data = param.data.to(memory_format=layout)
