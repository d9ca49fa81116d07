"""`Task`: the LightningModule that every problem in wdd is a subclass of."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from wdd.data.base import Batch, Data
from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.errors import InputError, require
from wdd.optim import Adam
from wdd.tasks.datamodule import DataModule, Epochs
from wdd.tasks.networks import build_network, is_shipped
from wdd.tasks.passes import Passes
from wdd.tasks.scheduler import RunScheduler


class Task(LightningModule):
    """A network, a loss and a metric. It trains in any `Trainer`, on batches of (inputs, targets).

    A subclass writes `loss`. For `wdd fit --task` it also writes `load_data` and `make_network`, and may add
    `DataSettings` and a `metric` with its `score`.

    Args:
        network: From a batch's inputs to the outputs that `loss` takes.
        optimizer: From the network's parameters to an optimizer.
        schedule: Of the learning rate, over the trainer's length. By default a cosine.
        decay_schedule: Of λ. By default it stays as it is.

    Attributes:
        metric: The name of what runs are compared by, logged as `test/NAME`. Lower is better.
        batch_scores: This rank's scores of each batch so far in the epoch, on the device.
        held_out_scores: The tags of the latest evaluation.
    """

    metric: ClassVar[str] = "loss"
    examples: ClassVar[str] = "examples"  # what messages call them

    @dataclass(frozen=True)
    class DataSettings:
        """The fields of this class are the task's `--data.*` flags."""

    def __init__(
        self,
        network: nn.Module,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = Adam,
        schedule: Schedule | None = None,
        decay_schedule: DecaySchedule | None = None,
    ) -> None:
        super().__init__()
        self.network, self.make_optimizer = network, optimizer
        self.schedule, self.decay_schedule = schedule or Schedule(), decay_schedule or DecaySchedule()
        self.passes = Passes(self.step)
        self.batch_scores: list[Tensor] = []
        self.held_out_scores: dict[str, float] = {}
        self._held_out_batches: dict[str, list[Tensor]] = {}
        self._is_prepared = False

    # What a subclass writes.

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """The batch's mean loss."""
        raise InputError(f"--task: {type(self).__name__} needs a method loss(self, outputs, targets)")

    def score(self, outputs: Any, targets: Tensor) -> Tensor:
        """The `metric` of each example, or its mean. Not needed where the metric is the loss."""
        raise InputError(f"--task: {type(self).__name__} needs a method score(self, outputs, targets)")

    @classmethod
    def load_data(cls, settings: Any) -> Data:
        """The data that a `DataSettings` describes, such as a `wdd.TensorData`."""
        raise InputError(f"--task: {cls.__name__} needs a class method load_data(cls, settings)")

    @classmethod
    def make_network(cls) -> nn.Module:
        """The network, unless `--model.network` names another. It is given `--model.network_args`."""
        raise InputError(f"give one, or write {cls.__name__}.make_network")

    # What the shipped tasks add to that.

    @classmethod
    def load_data_like(cls, settings: Any, facts: dict[str, Any]) -> Data:
        """Data that is prepared as an earlier run's was, which recorded these `Data.facts`."""
        return cls.load_data(settings)

    @classmethod
    def network_inputs(cls, data: Data, settings: Any) -> dict[str, Any]:
        """The arguments of a network that follow from the data, such as its number of classes."""
        return {}

    def check_outputs(self, inputs: Tensor, targets: Tensor, data: Data) -> None:
        """Refuse a network whose outputs do not suit the data."""
        loss = self.loss(self(inputs), targets)
        require(
            loss.ndim == 0, f"--task: `loss` must give one number, the batch's mean, not {tuple(loss.shape)}"
        )
        self.step(inputs, targets)

    def prepare(self, inputs: Tensor, may_move_weights: bool = False) -> None:
        """Make the network quick on inputs like these, once, before training.

        Args:
            may_move_weights: The optimizer takes weights in any memory layout, such as channels-last.
        """
        self._is_prepared = True

    # The one training step. Eager, compiled, captured and DDP runs all wrap it.

    def step(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's mean loss, and its scores: the summed loss, the summed metric and the examples."""
        return self.step_with(self.network, inputs, targets)

    def step_with(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """`step` with another network, such as a copy that a trial may change."""
        outputs, examples = self.outputs_of(network, inputs), len(targets)
        loss = self.loss(outputs, targets)
        with torch.no_grad():
            summed = metric = loss.to(torch.promote_types(loss.dtype, torch.float32)) * examples
            if self.metric != "loss":
                values = self.score(outputs, targets)
                metric = values.sum(dtype=summed.dtype) * (examples / values.numel())
            return loss, torch.stack([summed, metric, torch.full_like(summed, examples)])

    def outputs_of(self, network: nn.Module, inputs: Tensor) -> Any:
        return network(inputs)

    # Lightning's hooks.

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning notes the name of the current hook here forty times a step, and `nn.Module` is slow at it.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, inputs: Tensor) -> Any:
        return self.outputs_of(self.network, inputs)

    def configure_optimizers(self) -> Any:
        trainer, optimizer = self.trainer, self.make_optimizer(self.network.parameters())
        steps_per_epoch, total_steps = self._length()
        for group in optimizer.param_groups:
            if group.get("total_steps", total_steps) is None:  # a rule of wdd's may ask for the progress
                group["total_steps"] = total_steps
        if trainer.gradient_clip_val and getattr(optimizer, "_step_supports_amp_scaling", False):
            # A fused optimizer would unscale inside its step, too late for clipping, and Lightning refuses.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        scheduler = RunScheduler(optimizer, self.schedule, self.decay_schedule, steps_per_epoch, total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _length(self) -> tuple[int | None, int]:
        """The optimizer's steps in an epoch, or None where there are no epochs, and in the whole run."""
        trainer: Any = self.trainer
        trainer.fit_loop.setup_data()  # which counts the batches
        total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
        require(0 < total < math.inf, "the schedule needs the run's length: give the Trainer max_steps")
        has_epochs = batches < math.inf and not getattr(trainer.datamodule, "counts_steps", False)
        return math.ceil(batches / trainer.accumulate_grad_batches) if has_epochs else None, int(total)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = batch if isinstance(batch, Batch) else Batch(*batch, share=1.0)  # type: ignore[misc]
        if not self._is_prepared:
            self.prepare(batch.inputs)
        loss, scores = self.passes.train(*batch)
        self.batch_scores.append(scores.clone())  # a captured pass writes over its own
        return loss

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.passes.backward(loss)

    def on_train_epoch_end(self) -> None:
        self.close_epoch()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        source = self.trainer.datamodule  # type: ignore[attr-defined]
        own = list(source.data.held_out_sizes) if isinstance(source, DataModule) else []
        self._score_held_out(batch, own[dataloader_idx] if own else f"val{dataloader_idx or ''}")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score_held_out(batch, f"test{dataloader_idx or ''}")

    def predict_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def _score_held_out(self, batch: Any, split: str) -> None:
        inputs, targets = batch[:2]
        # A rank's part of a short last batch may be empty.
        scores = self.passes.test(inputs, targets) if len(targets) else torch.zeros(3, device=self.device)
        self._held_out_batches.setdefault(split, []).append(scores)

    def on_validation_epoch_end(self) -> None:
        batches, self._held_out_batches = self._held_out_batches, {}
        if not self.trainer.sanity_checking:
            self.held_out_scores = {
                tag: value
                for split in batches
                for tag, value in self._means(split, self.over_all_ranks(batches[split])).items()
            }
            self._publish(self.held_out_scores)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    # Scores.

    def close_epoch(self) -> dict[str, float]:
        """Log the means of the epoch's training batches, if that is still to do, and return them."""
        batches, self.batch_scores = self.batch_scores, []
        if not batches:
            return {}
        table, loader = self.over_all_ranks(batches), self.trainer.train_dataloader
        if isinstance(loader, Epochs) and self.trainer.world_size > 1:
            # Every rank takes all of a batch that is too small to share, and it must count only once.
            sizes = table.new_tensor([loader.batches.size(index) for index in range(len(table))])
            table *= (sizes / table[:, 2])[:, None]
        tags = self._means("train", table)
        self._publish(tags)
        return tags

    def over_all_ranks(self, batches: list[Tensor]) -> Tensor:
        """A row of scores for each batch, summed over the ranks. This waits for the device."""
        table = torch.stack(batches) if batches else torch.zeros(0, 3, device=self.device)
        if self.trainer.world_size > 1:
            table = self.trainer.strategy.reduce(table.double(), reduce_op="sum")
        return table.cpu().double()

    def _means(self, split: str, table: Tensor) -> dict[str, float]:
        loss, metric, examples = table.sum(0).tolist()
        return {f"{split}/loss": loss / examples, f"{split}/{self.metric}": metric / examples}

    def _publish(self, tags: dict[str, float]) -> None:
        trainer = self.trainer
        if trainer.state.fn != "fit":
            self.log_dict(tags, sync_dist=True)  # which `validate` and `test` then return
        elif tags:
            # `self.log` reaches the loggers only after the epoch's checkpoint, so a resume would lose it.
            trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in tags.items()})
            trainer.progress_bar_metrics.update(tags)
            for logger in trainer.loggers:
                logger.log_metrics(tags, step=trainer.global_step - 1)

    # Checkpoints.

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. A checkpoint of `wdd fit` names its network; for any other, pass `network=`."""
        kwargs.setdefault("weights_only", True)
        if "network" not in kwargs:
            record = torch.load(checkpoint_path, map_location="meta", weights_only=True).get("wdd")
            require(record, f"{checkpoint_path} was not written by `wdd fit`: pass its network as network=")
            kwargs["network"] = cls._network_in(record, checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @classmethod
    def _network_in(cls, record: dict[str, Any], origin: object) -> nn.Module:
        flags, prefix = record["flags"], "model.network_args."
        path = flags.get("model.network")
        arguments = {flag.removeprefix(prefix): flags[flag] for flag in flags if flag.startswith(prefix)}
        require(
            (path is None or is_shipped(path)) and not any("." in name for name in arguments),
            f"{origin} names the network {path}, which could run any code: build it, and pass it as network=",
        )
        arguments.pop("weights", None)  # torchvision would download what the checkpoint then replaces
        offered = (
            record["network_inputs"] if record["format"] > 1 else {"num_classes": len(record["classes"])}
        )
        with torch.random.fork_rng(devices=[]):
            return build_network(path or cls.make_network, arguments, offered)
