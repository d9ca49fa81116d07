"""Brings tensors to the host in order, without waiting for a CUDA device."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Receiver = Callable[[dict[str, Any]], None]


class _Transfer(NamedTuple):
    copies: dict[str, Tensor]
    events: list[torch.cuda.Event]
    receiver: Receiver


class Transfers:
    """A queue of copies to the host. Each receiver gets its tensors as numbers and lists."""

    def __init__(self) -> None:
        self._queue: deque[_Transfer] = deque()

    def send(self, tensors: dict[str, Tensor], receiver: Receiver) -> None:
        """Start the copies, and deliver all that has arrived. On a CPU that includes these."""
        copies = {name: tensor.to("cpu", non_blocking=tensor.is_cuda) for name, tensor in tensors.items()}
        self._queue.append(_Transfer(copies, _events(tensors), receiver))
        while self._queue and all(event.query() for event in self._queue[0].events):
            self._deliver_oldest()

    def wait(self) -> None:
        """Deliver everything."""
        while self._queue:
            for event in self._queue[0].events:
                event.synchronize()
            self._deliver_oldest()

    def _deliver_oldest(self) -> None:
        copies, _, receiver = self._queue.popleft()
        receiver({name: copy.tolist() for name, copy in copies.items()})


def _events(tensors: dict[str, Tensor]) -> list[torch.cuda.Event]:
    devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    return [torch.cuda.current_stream(device).record_event() for device in devices]
