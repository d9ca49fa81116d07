"""Brings tensors to the CPU in order, without waiting for a CUDA device."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Receiver = Callable[[dict[Any, Any]], None]


class _Transfer(NamedTuple):
    copies: dict[Any, Any]
    events: list[torch.cuda.Event]
    receiver: Receiver


class Transfers:
    """A queue of copies to the host. Each receiver gets what was sent, with every tensor in it on the CPU."""

    def __init__(self) -> None:
        self._queue: deque[_Transfer] = deque()

    def send(self, tensors: dict[Any, Any], receiver: Receiver) -> None:
        """Start the copies, and deliver all that has arrived. On a CPU that includes these."""
        devices: set[torch.device] = set()

        def copy(tensor: Tensor) -> Tensor:
            devices.add(tensor.device)
            return tensor.to("cpu", non_blocking=tensor.is_cuda)

        copies = tree_map_only(Tensor, copy, tensors) if tensors else {}
        self._queue.append(_Transfer(copies, _events(devices), receiver))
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
        receiver(copies)


def _events(devices: set[torch.device]) -> list[torch.cuda.Event]:
    return [torch.cuda.current_stream(device).record_event() for device in devices if device.type == "cuda"]
