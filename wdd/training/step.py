"""The one training step. Eager, compiled, graph-captured, DDP and swept runs all wrap this body."""

import torch
from torch import Tensor, nn

from wdd.training.network import logits_of


def loss_and_scores(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The batch's mean cross-entropy, and a detached pair of that loss and the share misclassified."""
    logits = logits_of(network(images))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = nn.functional.cross_entropy(logits, labels)
    error = (logits.argmax(dim=1) != labels).to(loss.dtype).mean()
    return loss, torch.stack([loss.detach(), error])
