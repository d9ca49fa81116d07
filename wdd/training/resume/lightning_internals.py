"""Lightning's Trainer, changed where it would not resume exactly. All use of its private API is here."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from wdd.callbacks import NormMonitor, WeightDecayMonitor
from wdd.training.resume.position import Position


class RunTrainer(Trainer):
    """Resumes at an exact batch, evaluates at the very end, and leaves signals to `StopRequest`."""

    callbacks: list[Callback]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.fit_loop.epoch_loop = _EpochLoop(self, min_steps=self.min_steps, max_steps=self.max_steps)
        self._checkpoint_connector = _Checkpoints(self)
        self._signal_connector = _NoSignals(self)
        if arguments.get("profiler") is None:
            self.profiler = _NoProfiler()

    @property
    def is_single_or_ddp(self) -> bool:
        """Whether rank 0 is this very process and has whole weights, unlike under spawning or sharding."""
        if type(self.strategy) is DDPStrategy:
            return self.strategy._start_method == "popen"
        return isinstance(self.strategy, SingleDeviceStrategy)

    @property
    def stops_early(self) -> bool:
        """Whether a callback has asked to stop, and `min_epochs` and `min_steps` allow it."""
        return self.should_stop and self.fit_loop._can_stop_early


class _NoProfiler(PassThroughProfiler):
    """Lightning's idle profiler makes a generator for each of a step's sixty hooks, which slows a GPU run."""

    _nothing = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._nothing


class _NoSignals(_SignalConnector):
    def register_signal_handlers(self) -> None:
        """Lightning's handlers would save in the middle of a step, and exit with 0 on SIGTERM."""


class _Checkpoints(_CheckpointConnector):
    @property
    def _hpc_resume_path(self) -> None:
        """Under Slurm, Lightning would load any hpc_ckpt_N.ckpt that another job left behind."""

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning leaves callbacks out of a checkpoint of weights alone, but `test` needs the settings."""
        checkpoint = super().dump_checkpoint(weights_only)
        for callback in self.trainer.callbacks if weights_only else ():  # type: ignore[attr-defined]
            if isinstance(callback, Position):
                callback.on_save_checkpoint(self.trainer, self.trainer.lightning_module, checkpoint)
        return checkpoint

    def restore_loops(self) -> None:
        """Set the counters from wdd's epoch, batch and step, which mean the same in any Lightning release."""
        if not self._loaded_checkpoint or self.trainer.state.fn != "fit":
            return
        state, fit_loop = self._loaded_checkpoint["wdd"], self.trainer.fit_loop
        assert isinstance(fit_loop.epoch_loop, _EpochLoop)
        epoch, batch, step = len(state["epochs"]), state["batch"], self._loaded_checkpoint["global_step"]
        fit_loop.epoch_progress.increment_by(epoch)
        fit_loop.epoch_loop.seek(epoch * state["batches_per_epoch"], batch, step)
        if batch:
            fit_loop.epoch_loop.after_epoch_start = partial(self._restore_again, self._loaded_checkpoint)

    def _restore_again(self, checkpoint: dict[str, Any]) -> None:
        """Undo what `on_train_epoch_start` has just done a second time, such as scaling λ.

        Lightning would skip that hook, and lose whatever it sets that no checkpoint holds.
        """
        self._loaded_checkpoint = checkpoint
        self.trainer.strategy.load_model_state_dict(checkpoint)
        self.restore_optimizers_and_schedulers()
        self._loaded_checkpoint = {}
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            state = checkpoint["callbacks"].get(callback.state_key)
            if state and not isinstance(callback, WeightDecayMonitor | NormMonitor):
                callback.load_state_dict(state)


class _EpochLoop(_TrainingEpochLoop):
    after_epoch_start: Callable[[], None] | None = None
    _skipped_batches = 0
    _step_arguments: list[str] | None = None

    def seek(self, earlier_batches: int, batch: int, step: int) -> None:
        """Lightning's own restore would start the epoch over, or run a batch twice."""
        self.batch_progress.increment_by(earlier_batches)
        steps = self.automatic_optimization.optim_progress.optimizer.step.total
        steps.ready = steps.completed = self._batches_that_stepped = step
        self._skipped_batches = batch

    def reset(self) -> None:
        self.restarting = False  # Lightning sets it for any run with max_steps, resumed or not
        self.val_loop.restarting = False
        super().reset()
        self.batch_progress.increment_by(self._skipped_batches)
        self._skipped_batches = 0
        if self.after_epoch_start:
            self.after_epoch_start()
            self.after_epoch_start = None

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """A run's final error is always that of its final weights."""
        trainer = self.trainer
        last_epoch_ends = (
            trainer.current_epoch + 1 == trainer.max_epochs and self._num_ready_batches_reached()
        )
        ends = last_epoch_ends or self.global_step == self.max_steps
        return ends or super()._should_check_val_fx(data_fetcher)  # which covers an early stop

    def _build_kwargs(self, kwargs: OrderedDict, batch: Any, batch_idx: int) -> OrderedDict:
        """Lightning inspects the signature of `training_step` at every step. Once is enough."""
        self._step_arguments = self._step_arguments or list(super()._build_kwargs(kwargs, batch, batch_idx))
        return OrderedDict(zip(self._step_arguments, (batch, batch_idx), strict=False))

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's waits for the device at every step. `Checkpointer` has the ranks vote seldom."""
