"""A simulated CUDA device, so that the GPU tests run on any machine with a CUDA build of torch.

Its tensors say `cuda:0`, take CUDA's real autocast and compute on the CPU. It refuses what a GPU refuses (a
mix of devices, a fused update of unlike layouts, a CPU tensor in NCCL, a wait during a capture), records and
replays graphs, and counts operations and waits. It cannot show cuDNN's and cuBLAS's kernels, streams, memory,
compilation, NCCL, DDP's reducer, or time.

In a test, the mark `gpu` takes a real GPU if there is one, and this otherwise. The fixture `simulation`
always takes this, and gives its `Activity`. Elsewhere:

    with simulated_gpu.installed() as activity: ...    # also in the Python processes that the block starts
    python -m tests.simulated_gpu -m wdd fit --config demo.yaml --trainer.devices 2

| File | What it stands in for |
|---|---|
| tensors.py | Tensors on the device, and the operations on them |
| graphs.py | CUDA graphs |
| runtime.py | `torch.cuda`, and the driver |
| distributed.py | NCCL and DistributedDataParallel |
| startup/ | Nothing: it installs the simulation in a new process, when that imports torch |
"""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

# The number of simulated devices, for the processes that are started inside `installed`.
DEVICES_VARIABLE = "WDD_SIMULATED_GPUS"


def obstacle():
    """Why this build of torch cannot host the simulation, or None if it can."""
    import torch

    if torch.version.cuda is None or os.name != "posix":
        return "the simulated GPU needs a CUDA build of torch for Linux"
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        return f"the simulated GPU needs a device guard that torch {torch.__version__} lacks"
    if torch.cuda._device_count_nvml() > 0:
        return "the simulated GPU cannot share a process with a real one"
    return None


def environment(devices=2):
    """The variables that give a new Python process the simulation."""
    here = Path(__file__).parent
    paths = [here / "startup", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        DEVICES_VARIABLE: str(devices),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "GLOO_SOCKET_IFNAME": "lo",
    }


@contextmanager
def installed(devices=2):
    """Simulate `devices` GPUs for the length of the block, and give their `Activity`."""
    from tests.simulated_gpu import distributed, runtime, tensors

    if DEVICES_VARIABLE in os.environ and tensors.is_active():
        yield tensors.activity
        return
    with (
        mock.patch.dict(os.environ, environment(devices)),
        runtime.replaced(devices),
        distributed.replaced(),
        tensors.dispatching(),
    ):
        yield tensors.activity
