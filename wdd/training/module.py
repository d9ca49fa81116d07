"""The LightningModule: an image classifier whose every step follows from the seed and the step's index."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric, SumMetric

from wdd.data import Batch, EvalBatches, ImageData, TrainBatches
from wdd.data.images.split import Split
from wdd.errors import require
from wdd.models.cpu import speed_up
from wdd.models.layout import fastest_layout, lay_out
from wdd.optim import decay_groups
from wdd.tasks.passes import Passes
from wdd.training.length import run_length
from wdd.training.network import build_network, logits_of
from wdd.training.optimizers import build_optimizer, check_step, takes_any_layout
from wdd.training.setup import Setup
from wdd.training.trial import require_room, try_step


class Classifier(LightningModule):
    """Trains `network` on `data`, and scores it on the held-out images after each epoch.

    Attributes:
        next_batch: The index, in its epoch, of the batch that is trained on next.
        batch_scores: This rank's part of each batch's loss and error in the current epoch, on the device.
        held_out_scores: The tags of the latest evaluation.
    """

    def __init__(self, setup: Setup, data: ImageData) -> None:
        super().__init__()
        self.flags, self.data = setup.flags, data
        self.length = run_length(setup.flags, len(data.train))
        self._schedule, self._data_settings, self._execution = setup.schedule, setup.data, setup.model
        self._seed = setup.flags["seed_everything"]
        torch.manual_seed(self._seed)
        self.network = build_network(setup.model, len(data.classes))
        batch = next(iter(EvalBatches(data.train, 2, device="cpu")))
        try_step(self.network, self._require_scores, batch._replace(inputs=batch.inputs.contiguous()))
        self._layout = fastest_layout(self.network, batch.inputs)
        if self._layout == torch.channels_last:
            speed_up(self.network)
        if takes_any_layout(setup.flags):
            lay_out(self.network, self._layout)
        self._held_out = {"test": data.test} | ({"val": data.val} if data.val else {})
        self._totals: Any = torch.nn.ModuleDict(
            {f"{name}/{score}": _exact_sum() for name in self._held_out for score in ("loss", "error")}
        )
        self.passes = Passes(self.step)
        self.next_batch = 0
        self.batch_scores = torch.zeros(self.length.batches_per_epoch, 2)
        self.held_out_scores: dict[str, float] = {}

    def check(self, world_size: int) -> None:
        """Refuse now what Lightning would meet only after it has started the other ranks."""
        TrainBatches(
            self.data.train, self._data_settings, seed=self._seed, device="cpu", world_size=world_size
        )
        self._build_optimizer()

    def check_device(self, device: torch.device, world_size: int) -> None:
        """Refuse what this machine cannot do."""
        check_step(self.flags, device)
        if device.type == "cpu":  # CUDA reports a lack of memory, where a host kills the process
            images = min(self._data_settings.batch_size, len(self.data.train)) // world_size
            batch = next(iter(EvalBatches(self.data.train, images, device="cpu")))
            require_room(self.network, lambda network, images, _: network(images), batch)

    def _require_scores(self, network: torch.nn.Module, images: Tensor, labels: Tensor) -> None:
        logits, classes = logits_of(network(images)), self.data.num_outputs
        require(
            isinstance(logits, Tensor) and logits.shape == (len(images), classes),
            f"--model.network must return a score for each of the data's {classes} classes, "
            f"not {tuple(logits.shape[1:]) if isinstance(logits, Tensor) else type(logits).__name__}",
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def step(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's mean cross-entropy, and a detached pair of that loss and the share misclassified."""
        logits = logits_of(self.network(images))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        loss = torch.nn.functional.cross_entropy(logits, labels)
        error = (logits.argmax(dim=1) != labels).to(loss.dtype).mean()
        return loss, torch.stack([loss.detach(), error])

    def _build_optimizer(self) -> Optimizer:
        everything = self._execution.decay_biases_and_norms
        return build_optimizer(
            self.flags, self.network.parameters() if everything else decay_groups(self.network)
        )

    def configure_optimizers(self) -> Optimizer:
        optimizer = self._build_optimizer()
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        if self.trainer.gradient_clip_val:
            # A fused optimizer would unscale inside its step, too late for clipping, and Lightning refuses.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        return optimizer

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(
            self, TrainBatches(self.data.train, self._data_settings, seed=self._seed, **self._place())
        )

    def val_dataloader(self) -> list[EvalBatches]:
        return [self._evaluation_batches(split) for split in self._held_out.values()]

    def _evaluation_batches(self, split: Split) -> EvalBatches:
        return EvalBatches(split, self._data_settings.batch_size, **self._place())

    def _place(self) -> dict[str, Any]:
        return {"device": self.device, "rank": self.global_rank, "world_size": self.trainer.world_size}

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch._replace(inputs=batch.inputs.contiguous(memory_format=self._layout))

    def on_fit_start(self) -> None:
        self.batch_scores = self.batch_scores.to(self.device)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        multiplier = self._schedule.multiplier(self.global_step, *self.length[1:])
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["initial_lr"] * multiplier
        # Dropout then draws the same numbers after a resume, and other numbers on each rank.
        position = np.random.SeedSequence([self._seed, self.current_epoch, batch_idx, self.global_rank])
        on_cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_cuda else torch.default_generator
        generator.manual_seed(int(position.generate_state(1)[0]))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss, scores = self.passes.train(batch.inputs, batch.targets, batch.share)
        weight = batch.share / self.trainer.world_size
        self.batch_scores[batch_idx] = scores if weight == 1 else scores * weight
        self.next_batch = batch_idx + 1
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.passes.backward(loss)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if count := len(batch.targets):
            name = list(self._held_out)[dataloader_idx]
            loss, error = self.passes.test(batch.inputs, batch.targets).double() * count
            self._totals[f"{name}/loss"].update(loss)
            self._totals[f"{name}/error"].update(error.round())

    def on_validation_epoch_end(self) -> None:
        scores = {
            tag: total.compute().item() / len(self._held_out[tag.split("/")[0]])
            for tag, total in self._totals.items()
        }
        for total in self._totals.values():
            total.reset()
        if not self.trainer.sanity_checking:
            self.held_out_scores = scores
            # For callbacks such as EarlyStopping. `self.log` would round the values and cost a millisecond.
            self.trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in scores.items()})


def _exact_sum() -> Metric:
    """The default would wait for the device to look for NaN, and then hide a diverged loss."""
    return SumMetric(nan_strategy="disable").set_dtype(torch.float64)


class _Epochs:
    """What Lightning iterates over: the rest of the module's current epoch."""

    def __init__(self, module: Classifier, batches: TrainBatches) -> None:
        self._module, self._batches = module, batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        epoch = self._module.current_epoch
        for index in range(self._module.next_batch, len(self)):
            yield self._batches.batch(epoch, index)
