"""Capturing one CUDA graph, and checking that its replay gives what the eager step gives."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from wdd.training.capture.network_state import NetworkState, Rewind, with_stand_in_parameters

# How far a replay may be from the eager step, for each tensor: a share of its norm, and a multiple of the
# distance between two eager steps, which differ where a kernel adds in no fixed order.
_SHARE_OF_NORM = 1e-3
_TIMES_THE_NOISE = 4

Work = Callable[[], list[Tensor]]


class CaptureError(Exception):
    """There is no graph that can be relied on, for the reason given."""


def record(
    work: Work,
    network: nn.Module,
    overwritten: list[Tensor],
    stream: torch.cuda.Stream,
    beside: torch.cuda.CUDAGraph | None,
) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    """A checked graph of `work`, and the tensors in which each replay leaves the results of `work`.

    The network, `overwritten` and the random generators end as they began, also after an error.

    Args:
        overwritten: What `work` may write to, beside the network's buffers.
        beside: A graph to share memory with. Each replay then spoils the results of the other.
    """
    buffers = list(network.buffers())
    rewind = Rewind([*buffers, *overwritten], next(network.parameters()).device)

    def outcome(results: list[Tensor]) -> list[Tensor]:
        values = [tensor.clone() for tensor in (*results, *buffers)]
        rewind()
        return values

    try:
        with with_stand_in_parameters(network), _on(stream), _no_cached_casts():
            state = NetworkState(network)
            first = outcome(work())  # compilation and cuDNN's search happen here
            with _refusing_waits():  # a wait would break the capture, which is harder to recover from
                second = outcome(work())
            if state.has_changed_beyond_numbers():
                raise CaptureError("the network replaces its own attributes as it runs")
            graph, results = _capture(work, stream, beside)
        for _ in range(2):  # a graph that leans on what its memory held goes wrong only the second time
            graph.replay()
            replayed = outcome(results)
    finally:
        rewind()
    if not _agrees(replayed, first, second):
        raise CaptureError("a replay of the CUDA graph disagreed with the eager step")
    return graph, results


def _capture(
    work: Work, stream: torch.cuda.Stream, beside: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    spare_state = generator.clone_state()
    # The graph needs a cuBLAS workspace in its own memory: other code, such as Inductor, frees shared ones.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # Other threads, such as NCCL's watchdog, may go on calling CUDA meanwhile.
        capturing = torch.cuda.graph(graph, beside.pool() if beside else None, stream, "thread_local")
        with _no_garbage_collection(), capturing:
            return graph, work()
    except Exception:
        generator.graphsafe_set_state(spare_state)  # a broken capture can leave it unable to draw
        raise
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _agrees(replayed: list[Tensor], first: list[Tensor], second: list[Tensor]) -> bool:
    verdicts = []
    for tensors in zip(replayed, first, second, strict=True):
        # float16 gradients may overflow, and must then do so on both sides.
        verdicts.append(tensors[0].isfinite().all() == tensors[2].isfinite().all())
        ours, eager, again = (tensor.double().nan_to_num(0, 0, 0) for tensor in tensors)
        allowed = _SHARE_OF_NORM * again.norm() + _TIMES_THE_NOISE * (eager - again).norm()
        verdicts.append((ours - again).norm() <= allowed)
    return bool(torch.stack(verdicts).all())


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Neither a capture nor its warm-up may use the default stream."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


def _no_cached_casts() -> torch.autocast:
    """Autocast's cache would give the graph half-precision copies of the weights that are never renewed."""
    return torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The collector could free an old graph, and doing that during a capture is a CUDA error."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
