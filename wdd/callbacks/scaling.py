"""The loss scale of float16 training, read without waiting for the device."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer


def loss_scale(trainer: Trainer) -> Tensor | None:
    """The present scale, or None without a scaler. It falls exactly when a step is skipped."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None:
        return None
    return scaler.scale(torch.ones((), dtype=torch.float32, device=trainer.strategy.root_device))


def gradient_scale(trainer: Trainer, optimizer: Optimizer) -> Tensor | None:
    """The scale that the gradients still carry. A fused optimizer removes it only inside its step."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return None
    state = scaler._per_optimizer_states.get(id(optimizer))  # no public method tells
    return None if state and state["stage"] is OptState.UNSCALED else loss_scale(trainer)
