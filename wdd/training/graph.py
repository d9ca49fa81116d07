"""The forward and backward pass, captured once for each batch shape and replayed as one CUDA graph.

The update stays outside. It is one fused launch that the host queues while the graph runs, and so lr, d and β
remain plain numbers, any optimizer works, and hooks see the gradients beside the weights that gave them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

StepFunction = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
Outputs = list[Tensor | None]

_WARM_UP_PASSES = 3


class _Recording(NamedTuple):
    images: Tensor
    labels: Tensor
    params: list[Tensor]
    outputs: Outputs
    replay: Callable[[], None]


class CapturedStep:
    """Runs `step` and its backward pass from fixed buffers. A short last batch gets a graph of its own."""

    def __init__(self, network: nn.Module, step: StepFunction) -> None:
        self._network, self._step = network, step
        self._params, self._modules = list(network.parameters()), list(network.modules())
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._grads: list[tuple[Tensor, Tensor | None]] = []

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the scores, with no autograd history. `hand_over_gradients` stands in for backward."""
        # A callback may freeze a layer or change its mode, which a graph would not notice.
        key = (
            *images.shape,
            *(param.requires_grad for param in self._params),
            *(module.training for module in self._modules),
        )
        if key not in self._recordings:
            self._recordings[key] = self._record(images.clone(), labels.clone())
        recording = self._recordings[key]
        recording.images.copy_(images)
        recording.labels.copy_(labels)
        recording.replay()
        scores, *grads = recording.outputs
        self._grads = list(zip(recording.params, grads, strict=True))
        assert scores is not None
        scores = scores.clone()  # the next replay overwrites it
        return scores[0], scores

    def hand_over_gradients(self) -> None:
        for param, grad in self._grads:
            param.grad = grad

    def _record(self, images: Tensor, labels: Tensor) -> _Recording:
        params: list[Tensor] = [param for param in self._params if param.requires_grad]

        def forward_and_backward() -> Outputs:
            loss, scores = self._step(self._network, images, labels)
            with torch.autocast(images.device.type, enabled=False):
                grads = torch.autograd.grad(loss, params, allow_unused=True)
            return [scores, *(_laid_out_like(*pair) for pair in zip(params, grads, strict=True))]

        with _leaving_no_trace(self._network, images.device):
            outputs, replay = (_capture if images.is_cuda else _rehearse)(forward_and_backward)
        return _Recording(images, labels, params, outputs, replay)


def _laid_out_like(param: Tensor, grad: Tensor | None) -> Tensor | None:
    return grad if grad is None or grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)


@contextmanager
def _leaving_no_trace(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Warm-up passes move batch statistics and random numbers. Graphs hold addresses: restore in place."""
    saved = [(buffer, buffer.clone()) for buffer in network.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    for buffer, value in saved:
        buffer.copy_(value)


def _capture(work: Callable[[], Outputs]) -> tuple[Outputs, Callable[[], None]]:
    # Compilation and cuDNN's search happen in the warm-up, which must not be on the default stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_PASSES):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # The graph needs a cuBLAS workspace in its own pool: other code, such as Inductor, frees the shared ones.
    torch._C._cuda_clearCublasWorkspaces()
    with torch.cuda.graph(graph, stream=stream):
        outputs = work()
    torch._C._cuda_clearCublasWorkspaces()
    return outputs, graph.replay


def _rehearse(work: Callable[[], Outputs]) -> tuple[Outputs, Callable[[], None]]:
    """A CPU has no graphs. It overwrites the same buffers by recomputing, so that a config runs anywhere."""
    outputs = work()

    def replay() -> None:
        for output, value in zip(outputs, work(), strict=True):
            if output is not None and value is not None:
                output.copy_(value)

    return outputs, replay
