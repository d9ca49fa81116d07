"""Whether a data set fits: in the host's memory, on the cache's disk, on the device."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal

from wdd.errors import require

# The rest is for the model, its activations, the other splits and a sweep's other runs.
DEVICE_SHARE = 0.25

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def require_host_memory(size: int, subject: str) -> None:
    free = free_memory(torch.device("cpu"))
    require(
        size <= free,
        f"{subject} takes {decimal(size)} decoded, but this host has {decimal(free)} of free memory.\n"
        "Give a smaller --data.image_size, or a source with fewer images.",
    )


def require_disk(size: int, folder: Path) -> None:
    free = shutil.disk_usage(folder).free
    require(
        size <= free,
        f"The decoded images take {decimal(size)}, but {folder} has {decimal(free)} free.\n"
        "Give another --data.cache_dir, or a smaller --data.image_size.",
    )


def storage_device(size: int, device: torch.device) -> torch.device:
    """Where to keep `size` bytes of images that `device` will train on."""
    return device if size <= DEVICE_SHARE * free_memory(device) else torch.device("cpu")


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
