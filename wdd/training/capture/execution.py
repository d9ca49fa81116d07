"""The callback that chooses how a run's steps are executed: eagerly, compiled, captured, or both."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from wdd.decay.wording import line
from wdd.tasks.passes import Passes
from wdd.training.capture.passes import BackwardPlan, CapturedPasses
from wdd.training.capture.safety import code_in, doubt_about, is_known, obstacle
from wdd.training.ordered_sum import ordered_average


class Execution(Callback):
    """Gives the module the fastest `passes` that is safe, for the length of a fit.

    Args:
        cuda_graph: On a GPU, None captures a network whose code is known, True any network, and False none.
        compile: Run the training step through `torch.compile`.
    """

    def __init__(self, cuda_graph: bool | None = None, compile: bool = False) -> None:
        self._cuda_graph, self._compile = cuda_graph, compile
        self._passes: CapturedPasses | None = None
        self._is_captured = self._shares_buffers = False
        self._undo = ExitStack()

    @property
    def path(self) -> str:
        """What the latest fit ended on: `eager`, `compiled`, `captured` or `compiled and captured`."""
        ways = {"compiled": self._compile, "captured": self._is_captured}
        return " and ".join(name for name, taken in ways.items() if taken) or "eager"

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if trainer.strategy.root_device.type == "cuda" and trainer.precision == "32-true":
            self._undo.enter_context(_without_tf32())

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._undo.callback(setattr, pl_module, "passes", pl_module.passes)
        if self._compile:
            # A sweep's runs share the compiled code, and by default a ninth shape would run uncompiled.
            torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
            # By default compiled dropout draws other numbers, which would make it another run.
            compiled = torch.compile(pl_module.step, dynamic=False, options={"fallback_random": True})
            pl_module.passes = Passes(pl_module.step, compiled)
        if pl_module.device.type == "cuda" and self._cuda_graph is not False:
            self._capture_if_safe(trainer, pl_module)
        elif pl_module.device.type == "cpu" and trainer.world_size > 2:
            trainer.model.register_comm_hook(None, ordered_average)  # type: ignore[union-attr, operator]

    def _capture_if_safe(self, trainer: Trainer, module: Any) -> None:
        def say(reason: str) -> None:
            self._is_captured = False
            if trainer.is_global_zero:
                print(line("execution", f"{self.path}, since {reason}"), flush=True)

        asked, wrapper = bool(self._cuda_graph), trainer.model
        reason = obstacle(module.network, asked=asked) or doubt_about([] if asked else [module, module.step])
        if getattr(wrapper, "_comm_hooks", None):
            reason = "DDP has a communication hook"
        if getattr(wrapper, "find_unused_parameters", False):
            reason = "DDP looks for unused parameters"
        if trainer.strategy.reduce_boolean_decision(reason is not None, all=False):
            say(reason or "another rank's network cannot be captured")
            return
        if wrapper is not module:  # DDP has given all ranks the same weights, and the passes do the rest
            self._shares_buffers = bool(wrapper.broadcast_buffers)  # type: ignore[union-attr]
            trainer.strategy.model = module
        owners = (*trainer.optimizers, *trainer.callbacks)  # type: ignore[attr-defined]
        readers = [module, *(part for owner in owners for part in code_in(owner))]
        plan = BackwardPlan(
            accumulation=trainer.accumulate_grad_batches,
            ranks=trainer.world_size,
            scaler=trainer.scaler,
            copies_gradients=not all(map(is_known, readers)),
        )
        self._passes = CapturedPasses(
            module.passes,
            module.network,
            plan,
            asked=asked,
            settings=lambda: (module.training, getattr(module, "label_smoothing", None)),
            on_giving_up=say,
        )
        module.passes, self._is_captured = self._passes, True
        self._undo.callback(self._passes.release)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._passes and trainer.accumulate_grad_batches > 1:
            ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
            self._passes.ends_step = ends_epoch or (batch_idx + 1) % trainer.accumulate_grad_batches == 0

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        """As under DDP, every rank tests with rank 0's batch statistics, which are those that are saved."""
        for buffer in pl_module.network.buffers() if self._shares_buffers else ():
            dist.broadcast(buffer, 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._passes and trainer.world_size > 1:
            any_is_eager = trainer.strategy.reduce_boolean_decision(self._passes.is_eager, all=False)
            if any_is_eager and not self._passes.is_eager:
                self._passes.give_up("another rank could not use its CUDA graph")

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._undo.close()
        self._passes, self._shares_buffers = None, False

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 to a 10-bit mantissa in its convolutions."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Setting `allow_tf32` keeps torch's two sets of switches in step. Reading it fails if they are not.
    before = cudnn.conv.fp32_precision == "tf32", matmul.fp32_precision == "tf32"  # type: ignore[attr-defined]
    with warnings.catch_warnings(action="ignore"):  # torch 2.9 calls these deprecated
        cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before
