"""The training and the test pass as replays of CUDA graphs, one for each shape of batch.

The optimizer's update stays outside. It is one fused launch that the host queues while the graph runs, and so
the learning rate and the decay remain plain numbers, any optimizer works, and callbacks see the gradients
beside the weights that gave them.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wdd.tasks.passes import Passes
from wdd.training.capture.gradients import GradientMemory
from wdd.training.capture.network_state import NetworkState
from wdd.training.capture.recording import CaptureError, record
from wdd.training.capture.safety import obstacle

# A run needs up to four graphs. Many more mean that capturing costs more than it saves.
_MOST_CAPTURES = 32


@dataclass(frozen=True)
class BackwardPlan:
    """What the trainer does around a backward pass, which a graph must do for itself.

    Attributes:
        accumulation: The batches whose gradients add up to one optimizer step.
        ranks: The processes whose gradients are averaged.
        scaler: Multiplies the loss under float16.
        copies_gradients: Hand out copies, for code that may keep a gradient past the next replay.
    """

    accumulation: int = 1
    ranks: int = 1
    scaler: torch.amp.GradScaler | None = None
    copies_gradients: bool = False


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    assumes: NetworkState
    inputs: Tensor
    targets: Tensor
    results: list[Tensor]
    gradients: list[tuple[Tensor, Tensor]]  # each parameter that is trained, and where its gradient is


class CapturedPasses(Passes):
    """Replays graphs until one cannot be made or trusted, and is eager from then on.

    On either path it averages the ranks' gradients itself, with one all-reduce, so one rank can turn eager
    while the others do not.

    Args:
        asked: Whether the user has asked for graphs, even of code that wdd does not know.
        settings: What the step reads of its module besides the network. Other values need another graph.
        on_giving_up: Told why the passes have turned eager.

    Attributes:
        ends_step: Whether the optimizer steps after the current batch.
    """

    def __init__(
        self,
        eager: Passes,
        network: nn.Module,
        plan: BackwardPlan,
        *,
        asked: bool,
        settings: Callable[[], Hashable],
        on_giving_up: Callable[[str], None],
    ) -> None:
        super().__init__(eager.step, eager.training_step)
        self._network, self._plan, self._asked, self._on_giving_up = network, plan, asked, on_giving_up
        self._settings = settings
        self.is_eager, self.ends_step = False, True
        self._recordings: dict[tuple[Any, ...], _Recording] = {}
        self._captures = 0
        self._stream = torch.cuda.Stream()
        self._gradients = GradientMemory(network.parameters())
        self._is_adding_up = False
        self._latest: list[tuple[Tensor, Tensor]] = []
        self._share = 1.0
        self._share_on_device = next(network.parameters()).new_ones((), dtype=torch.float64)

    def train(self, inputs: Tensor, targets: Tensor, share: float = 1.0) -> tuple[Tensor, Tensor]:
        if share != self._share:
            self._share = share
            self._share_on_device.fill_(share)
        if self._plan.accumulation > 1 and not self._is_adding_up:
            self._gradients.clear()
        if not (recording := self._replay(inputs, targets, training=True)):
            return super().train(inputs, targets, share)
        self._latest = recording.gradients
        return recording.results[0], recording.results[1]

    def backward(self, loss: Tensor) -> None:
        ranks, self._is_adding_up = self._plan.ranks, not self.ends_step
        if self.is_eager:
            super().backward(loss if ranks == 1 else loss / ranks)
        else:
            for param, gradient in self._latest:
                param.grad = gradient
        if ranks > 1 and self.ends_step:
            if self.is_eager:
                self._gradients.take_in_eager_gradients()
            self._gradients.sum_over_ranks()
        if self._plan.copies_gradients and self.ends_step and (ranks > 1 or not self.is_eager):
            for param in self._gradients.views:
                param.grad = None if param.grad is None else param.grad.clone()

    def test(self, inputs: Tensor, targets: Tensor) -> Tensor:
        recording = self._replay(inputs, targets, training=False)
        return recording.results[0].clone() if recording else super().test(inputs, targets)

    def give_up(self, reason: str) -> None:
        self.release()
        self._on_giving_up(reason)

    def release(self) -> None:
        """Free the graphs now. A trainer is a reference cycle, and would keep them for an unknown time."""
        self.is_eager = True
        self._recordings.clear()

    def _replay(self, inputs: Tensor, targets: Tensor, training: bool) -> _Recording | None:
        """Run the graph for this batch, capturing it first if need be. None if the pass must be eager."""
        if self.is_eager:
            return None
        try:
            key = (training, inputs.shape, inputs.dtype, targets.shape, targets.dtype, self._settings())
            if key not in self._recordings or self._recordings[key].assumes.has_changed():
                self._recordings.pop(key, None)
                self._recordings[key] = self._record(inputs, targets, training)
        except Exception as error:  # a fault in the step itself is raised again by the eager pass
            cause = str(error).strip().partition("\n")[0]
            self.give_up(cause if isinstance(error, CaptureError) else f"the CUDA graph failed: {cause}")
            return None
        recording = self._recordings[key]
        recording.inputs.copy_(inputs)
        recording.targets.copy_(targets)
        recording.graph.replay()
        return recording

    def _record(self, inputs: Tensor, targets: Tensor, training: bool) -> _Recording:
        self._captures += 1
        if self._captures > _MOST_CAPTURES:
            raise CaptureError("the network or the shape of its batches keeps changing")
        if reason := obstacle(self._network, asked=self._asked):
            raise CaptureError(reason)
        params = list(self._network.parameters())
        trained: list[Tensor] = []

        def forward_and_backward() -> list[Tensor]:
            loss, scores = self.training_step(inputs, targets)
            loss = loss * self._share_on_device.to(loss.dtype)
            pairs = zip(params, self._gradients_of(loss), strict=True)
            gradients = {param: gradient for param, gradient in pairs if gradient is not None}
            trained[:] = gradients
            views = [self._gradients.views[param] for param in trained]
            store = torch._foreach_add_ if self._plan.accumulation > 1 else torch._foreach_copy_
            store(views, list(gradients.values()))
            return [loss.detach(), scores.detach(), *views]

        def forward() -> list[Tensor]:
            return [self.step(inputs, targets)[1]]

        # Tensors made in inference mode, as torch's own for a graph's random numbers are, fail outside it.
        with nullcontext() if training else torch.inference_mode(False), torch.set_grad_enabled(training):
            inputs, targets = inputs.clone(), targets.clone()
            work, overwritten = (forward_and_backward, self._gradients.blocks) if training else (forward, [])
            beside = next((each.graph for each in self._recordings.values()), None)
            graph, results = record(work, self._network, [inputs, *overwritten], self._stream, beside)
        views = [(param, self._gradients.views[param]) for param in trained]
        return _Recording(graph, NetworkState(self._network), inputs, targets, results, views)

    def _gradients_of(self, loss: Tensor) -> list[Tensor | None]:
        """For each of the network's parameters, the gradient that Lightning and DDP would give it."""
        plan, params = self._plan, list(self._network.parameters())
        with torch.autocast("cuda", enabled=False):
            loss = loss / (plan.accumulation * plan.ranks)
            loss = plan.scaler.scale(loss) if plan.scaler else loss
            found = iter(torch.autograd.grad(loss, [p for p in params if p.requires_grad], allow_unused=True))
        return [next(found) if param.requires_grad else None for param in params]
