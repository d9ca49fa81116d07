"""`torch.cuda`, and the few other places where torch would ask the driver."""

import ctypes
import os
import re
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # it lists torch's functions as it loads, and must find the real ones

from tests.simulated_gpu import graphs
from tests.simulated_gpu.tensors import activity, generator

_MEMORY = 80 << 30


class Event:
    """Arrives a few looks late, as work on a busy GPU does."""

    def __init__(self, **options):
        self._looks_left = 3

    def record(self, stream=None): ...

    def query(self):
        self._looks_left -= 1
        return self._looks_left < 0

    def synchronize(self):
        if self._looks_left >= 0:
            activity.wait("event")
        self._looks_left = 0


class Stream:
    def __init__(self, device=None): ...

    def wait_stream(self, other): ...

    def record_event(self):
        return Event()


def _nothing(*args, **kwargs): ...


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return activity.current_device if index is None else index


def _cuda_functions(devices):
    def visible():
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(devices))))
        return [name for name in listed.split(",") if name]

    return {
        "is_available": lambda: bool(visible()),
        "device_count": lambda: len(visible()),
        "current_device": lambda: activity.current_device,
        "set_device": lambda device: setattr(activity, "current_device", _index(device)),
        "get_device_name": lambda device=None: f"Simulated GPU {visible()[_index(device)]}",
        "get_device_capability": lambda device=None: (9, 0),
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
        "_lazy_init": _nothing,
        "empty_cache": _nothing,
        "synchronize": lambda device=None: activity.wait("synchronize"),
        "get_sync_debug_mode": lambda: 2 * activity.refuses_waits,
        "set_sync_debug_mode": lambda mode: setattr(activity, "refuses_waits", mode in ("error", 2)),
        "default_generators": (generator,) * devices,
        "manual_seed": lambda seed: generator.manual_seed(seed),
        "manual_seed_all": lambda seed: generator.manual_seed(seed),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(states[0]),
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": lambda stream: nullcontext(),
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
        "is_current_stream_capturing": lambda: activity.capturing is not None,
    }


def _make_then_move(make, data, *args, device=None, requires_grad=False, **kwargs):
    """`torch.tensor` and `torch.as_tensor` reach the device without going through the dispatcher."""
    if device is not None and torch.device(device).type == "cuda":
        tensor = make(data, *args, **kwargs).to(device)
    else:
        tensor = make(data, *args, device=device, **kwargs)
    return tensor.requires_grad_() if requires_grad else tensor


def _swap_tensors(one, other):
    """Moves a parameter and keeps its identity, as `param.data = ...` does between real devices."""
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    torch._C._swap_tensor_impl(one, other)


@contextmanager
def _claiming_a_context():
    """Before a backward pass, autograd asks the driver for a context, in C++. Answer in the driver's place.

    The question is a virtual method of torch's `CUDAHooks`, so this gives that object another method table.
    """
    package = Path(torch.__file__).parent
    header = (package / "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
    # The table follows the order of the declarations, and the destructor takes two places.
    slot = re.findall(r"^\s*virtual [^(]*?(\w+)\(", header, re.MULTILINE).index("hasPrimaryContext") + 1
    table_type = ctypes.POINTER(ctypes.c_void_p)
    get_hooks = ctypes.CDLL(package / "lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    original = hooks[0]
    say_yes = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda self, device: True)
    table = (ctypes.c_void_p * 80)(*ctypes.cast(original, table_type)[:80])  # more than the class has
    table[slot] = ctypes.cast(say_yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table)
    try:
        yield
    finally:
        hooks[0] = original


@contextmanager
def replaced(devices):
    torch._C._ensureCUDADeviceGuardSet()  # one that does nothing, as torch's own fake tensors use
    replacements = [
        mock.patch.multiple(torch.cuda, **_cuda_functions(devices)),
        mock.patch.multiple(
            torch,
            tensor=partial(_make_then_move, torch.tensor),
            as_tensor=partial(_make_then_move, torch.as_tensor),
            compile=lambda function, **options: function,
        ),
        mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", _nothing),
        mock.patch.object(torch.accelerator, "is_available", lambda: False),
        mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
        mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True),
        mock.patch.object(torch.utils, "swap_tensors", _swap_tensors),
        torch.autograd.set_multithreading_enabled(False),
        _claiming_a_context(),
    ]
    with ExitStack() as stack:
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        for replacement in replacements:
            stack.enter_context(replacement)
        yield
