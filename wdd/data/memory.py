"""Whether data fits in the host's memory or on the device, and moving it there."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal
from torch import Tensor

from wdd.errors import require

# The most of a device's free memory that one split may take.
# The rest is for the model, its activations, the other splits and a sweep's other runs.
DEVICE_SHARE = 0.25

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def require_host_memory(size: int, subject: str, advice: str) -> None:
    """Refuse beforehand, because Linux grants too large an allocation and kills the process that uses it."""
    free = free_memory(torch.device("cpu"))
    require(
        size <= free, f"{subject} takes {decimal(size)}, but this host has {decimal(free)} free.\n{advice}"
    )


def keep_near(values: Tensor, device: torch.device) -> Tensor:
    """`values` on the device if they fit there easily, and otherwise where they are."""
    return values.to(device) if values.nbytes <= DEVICE_SHARE * free_memory(device) else values


def send(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    if device.type == "cuda" and not values.is_cuda:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """A container or a Slurm job sees the whole machine's memory, but is killed at its own limit."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        if name is None:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = _CGROUP_ROOT / controller / folder / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)
