"""Where a run trains: the device, the precision, and the processes that share it."""

import atexit
import gc
import os
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from wdd.config.trainer import TrainerConfig
from wdd.errors import InputError, require

_PRECISION_ALIASES = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true")
# Slurm sets these only for a job or step that has GPUs.
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")


def accelerator_of(trainer: TrainerConfig) -> str:
    """`cuda` or `cpu`. CUDA is taken when present."""
    asked = trainer.accelerator
    if asked == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return "cpu" if asked == "cpu" else "cuda"


def precision_of(trainer: TrainerConfig) -> str:
    """The precision's full name: by default bfloat16 autocast on a GPU that has it, and float32 elsewhere."""
    asked = trainer.precision
    if asked is None:
        on_gpu = accelerator_of(trainer) == "cuda" and torch.cuda.is_available()
        return "bf16-mixed" if on_gpu and torch.cuda.get_device_capability()[0] >= 8 else "32-true"
    precision = _PRECISION_ALIASES.get(str(asked), str(asked))
    require(
        precision in _PRECISIONS, f"--trainer.precision must be one of {', '.join(_PRECISIONS)}, not {asked}"
    )
    return precision


class _SrunEnvironment(SLURMEnvironment):
    """Takes `srun --ntasks N` as well as `--ntasks-per-node`."""

    @staticmethod
    def _validate_srun_variables() -> None: ...

    def validate_settings(self, num_devices: int, num_nodes: int) -> None: ...


def launcher() -> tuple[ClusterEnvironment, int, int] | None:
    """The environment, processes a node and nodes, where torchrun or srun has started several processes."""
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return TorchElasticEnvironment(), per_node, int(os.environ["WORLD_SIZE"]) // per_node
    # A batch script has SLURM_NTASKS too, but it is one process, and others would never join it.
    tasks, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{what}", "1")) for what in ("TASKS", "NODES"))
    if tasks > 1:
        require(
            tasks % nodes == 0, f"srun started {tasks} tasks on {nodes} nodes: give each node the same number"
        )
        return _SrunEnvironment(auto_requeue=False), tasks // nodes, nodes
    return None


def placement(trainer: TrainerConfig) -> tuple[dict[str, Any], ClusterEnvironment]:
    """The Trainer's `accelerator`, `devices` and `num_nodes`, and its cluster environment."""
    accelerator, devices, nodes = accelerator_of(trainer), trainer.devices, trainer.num_nodes
    gpus = torch.cuda.device_count()
    granted = any(os.environ.get(name) for name in _SLURM_GPUS)
    require(
        not granted or trainer.accelerator == "cpu" or torch.cuda.is_available(),
        "this Slurm job has asked for a GPU, but torch finds none on this node. Check the driver and torch's "
        "build, or give --trainer.accelerator cpu",
    )
    require(
        accelerator == "cpu" or torch.cuda.is_available(),
        f"--trainer.accelerator {trainer.accelerator}: torch finds no CUDA GPU on this machine",
    )
    require(
        accelerator == "cuda" or trainer.precision != "16-mixed",
        "--trainer.precision 16-mixed needs a CUDA GPU; a CPU has bf16-mixed",
    )
    if isinstance(devices, str) and devices.removeprefix("-").isdecimal():
        devices = int(devices)
    elif isinstance(devices, str) and "," in devices:
        devices = [int(index) for index in devices.split(",") if index.strip().isdecimal()]
    environment: ClusterEnvironment = LightningEnvironment()
    if launched := launcher():
        environment, per_node, nodes = launched
        devices = per_node if devices in ("auto", -1) else devices
        require(
            _count(devices) == per_node,
            f"--trainer.devices is {devices}, but the launcher started {per_node} processes on this node",
        )
    elif nodes > 1 and "MASTER_ADDR" not in os.environ:  # it would wait for nodes that nobody has started
        raise InputError(f"--trainer.num_nodes {nodes} needs srun, torchrun, or MASTER_ADDR and NODE_RANK")
    elif devices == -1 or (devices == "auto" and trainer.strategy != "auto"):
        devices = gpus if accelerator == "cuda" else 2
    elif devices == "auto":
        devices = 1  # sharing a batch changes its statistics, so several GPUs are never taken unasked
    require(_count(devices) > 0, f"--trainer.devices must be auto, a count or a list of GPUs, not {devices}")
    wanted = max(devices) + 1 if isinstance(devices, list) else _count(devices)
    require(
        wanted <= gpus if accelerator == "cuda" else isinstance(devices, int),
        f"--trainer.devices {devices}: this machine has {gpus} CUDA GPUs",
    )
    return {"accelerator": accelerator, "devices": devices, "num_nodes": nodes}, environment


def _count(devices: Any) -> int:
    return len(devices) if isinstance(devices, list) else devices if isinstance(devices, int) else 0


def device_name(device: torch.device, processes: int) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return name if processes == 1 else f"{name} × {processes}"


@atexit.register
def _close_process_groups() -> None:
    """A gloo thread that frees a tensor as Python ends aborts the process. Lightning closes only NCCL."""
    if dist.is_available() and dist.is_initialized():
        gc.collect()  # the threads end with the last reference, and a Trainer is a cycle
        dist.destroy_process_group()
