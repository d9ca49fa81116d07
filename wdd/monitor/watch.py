"""`wdd.watch`: the monitor in any PyTorch training loop."""

import traceback
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from wdd.errors import require
from wdd.monitor import dashboard, formats
from wdd.monitor.decay import DecayMeter
from wdd.monitor.loop import Loop, Position
from wdd.monitor.norms import NormMeter
from wdd.monitor.tracker import Tracker
from wdd.monitor.wrappers import has_stepped, unwrap

Log = Callable[[dict[str, float], int], Any]


def watch(
    optimizer: Optimizer,
    model: nn.Module | None = None,
    *,
    log: Log | Any = None,
    every: int = 50,
    per_layer: bool = False,
    prefix: str = "",
) -> "Watcher":
    """Follow the weight decay and the norms of every `optimizer.step()` from now on, and print what is wrong.

    >>> weight = torch.ones(3, requires_grad=True)
    >>> optimizer = torch.optim.AdamW([weight], lr=0.01, weight_decay=0.5)
    >>> watcher = watch(optimizer)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> watcher.latest["decay/kept"]
    0.995

    Args:
        optimizer: Any torch optimizer, before or after Accelerate or Fabric has wrapped it.
        model: The model, after whose parameters the `per_layer` tags are named.
        log: A TensorBoard `SummaryWriter`, or a function of the tags and the step, such as `wandb.log`.
        every: The number of steps between logged ones.
        per_layer: Also log each parameter's norms, relative update and angle. A logged step then holds a
            copy of the weights.
        prefix: Put before every tag.
    """
    require(isinstance(every, Integral) and every >= 1, f"every must be a whole number from 1, not {every!r}")
    require(
        model is None or isinstance(model, nn.Module),
        f"model must be a torch module, not {type(model).__name__}",
    )
    require(
        log is None or callable(log) or dashboard.is_writer(log),
        f"log must be a SummaryWriter or a function of (tags, step), not {type(log).__name__}",
    )
    return Watcher(unwrap(optimizer), model, _PlainLoop(log, every), prefix, per_layer)


class Watcher:
    """What `wdd.watch` returns. As a context manager, it closes itself."""

    def __init__(
        self, optimizer: Optimizer, model: nn.Module | None, loop: "_PlainLoop", prefix: str, per_layer: bool
    ) -> None:
        self._optimizer, self._model, self._loop = optimizer, model, loop
        self._meters = [DecayMeter(prefix), NormMeter(prefix, per_layer)]
        self._tracker = Tracker(loop, [optimizer], model, self._meters)
        self._tracker.write_dashboard()
        self._is_closed = False

    @property
    def latest(self) -> dict[str, float]:
        """The latest value of each tag."""
        self._tracker.flush()
        return self._meters[0].latest | self._meters[1].latest

    def read_gradients(self) -> None:
        """Call this before you clip, for `grad_norm/` tags of the unclipped gradients."""
        if not self._is_closed:
            self._loop.reads_early = True
            self._tracker.read_gradients(self._optimizer)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs to go on counting. `torch.save` and JSON can both hold it."""
        return formats.packed(self._tracker.state_dict(), [meter.state_dict() for meter in self._meters])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        steps, meters = formats.unpacked(state)
        require(len(meters) == len(self._meters), "this is the state of a callback, not of wdd.watch")
        self._tracker.close()
        for meter, own in zip(self._meters, meters, strict=True):
            meter.load_state_dict(own)
        self._tracker = Tracker(self._loop, [self._optimizer], self._model, self._meters, steps)
        self._is_closed = False

    def close(self) -> None:
        """Stop watching, and print the findings that need the whole run, such as too weak a decay."""
        if not self._is_closed:
            self._tracker.end()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:  # a run that failed is not judged as a whole
            self._stop()
        else:
            self.close()

    def _stop(self) -> None:
        self._is_closed = True
        self._tracker.close()
        for writer in self._loop.writers():
            writer.flush()


class _PlainLoop(Loop):
    waits_to_log = True  # W&B, for one, drops a value that comes after those of a later step

    def __init__(self, log: Any, every: int) -> None:
        self._log, self._every = log, every
        self.reads_early = False  # the user calls `read_gradients`
        self._has_sought_scaler = False

    @property
    def is_main(self) -> bool:  # type: ignore[override]
        distributed = torch.distributed
        return not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank())

    def position(self, steps_seen: int) -> Position:
        return Position(steps_seen, self._every)

    def has_begun(self, optimizer: Optimizer) -> bool:
        return has_stepped(optimizer)

    def clipping(self) -> float | None:
        """None, for unknown, at the first step if its gradients were read early under a loss scale.

        The user gives us no scaler. It is found on the stack when it calls the step, which is after that
        first reading.
        """
        if self._has_sought_scaler or not self.reads_early:
            return 1.0
        self._has_sought_scaler = True
        for frame, _ in traceback.walk_stack(None):
            if frame.f_globals.get("__name__") == "torch.amp.grad_scaler":
                self.scaler = frame.f_locals["self"]
        return None if self.scaler and self.scaler.is_enabled() else 1.0

    def log(self, tags: dict[str, float], step: int) -> None:
        if dashboard.is_writer(self._log):
            for tag, value in tags.items():
                self._log.add_scalar(tag, value, step)
        elif self._log is not None:
            is_mlflow = (getattr(self._log, "__module__", None) or "").startswith("mlflow")
            self._log(dashboard.for_mlflow(tags) if is_mlflow else tags, step)

    def writers(self) -> list[Any]:
        return [self._log] if dashboard.is_writer(self._log) else []
