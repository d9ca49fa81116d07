"""Tensors that say they are on a GPU, and the one function that runs every operation on them."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map

# Operations whose result, or the shape of whose result, the host must read from the device.
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "is_nonzero"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The fused updates, and how many lists of like tensors each takes.
_FUSED = {"_fused_adam_": 5, "_fused_adamw_": 5, "_fused_sgd_": 3}


@dataclass
class Activity:
    """What the device has been asked to do. Clear the counters, do some work, and read them.

    Attributes:
        operations: By name, each operation that is more than a view, with `replay` and the collectives.
        waits: By name, each time that the host waited for the device.
    """

    operations: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    current_device: int = 0
    refuses_waits: bool = False
    capturing: object = None

    def wait(self, name):
        self.waits[name] += 1
        if self.refuses_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        if self.capturing:
            self.capturing.is_broken = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {name}")


class Generator:
    """The device's random numbers, which are apart from the host's as a GPU's are."""

    def __init__(self):
        self._source = torch.Generator()
        self.is_left_capturing = False

    def __getattr__(self, name):
        return getattr(self._source, name)

    def clone_state(self):
        return self._source.clone_state()

    def graphsafe_set_state(self, source):
        self._source, self.is_left_capturing = source, False

    @contextmanager
    def drawing(self):
        """CPU kernels draw from torch's default generator, so lend it this one's state."""
        if self.is_left_capturing:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        hosts = torch.get_rng_state()
        torch.set_rng_state(self._source.get_state())
        try:
            yield
        finally:
            self._source.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


activity, generator = Activity(), Generator()


class DeviceTensor(torch.Tensor):
    """A tensor on `cuda:index`, whose values are in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, index):
        device = torch.device("cuda", index)
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    # These methods read a tensor's memory without going through the dispatcher.

    def __repr__(self):
        return f"{self.host!r} on {self.device}"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host


def on_host(value):
    """The CPU's counterpart of an operation's argument."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    return value.host if isinstance(value, DeviceTensor) else value


def compute(operation, args, kwargs):
    """Run an operation on CPU tensors as the device would."""
    with generator.drawing() if torch.Tag.nondeterministic_seeded in operation.tags else nullcontext():
        return operation(*args, **kwargs)


def _dispatch(operation, args, kwargs):
    name = operation._schema.name.partition("::")[2]
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    source = next((tensor.device for tensor in tensors if isinstance(tensor, DeviceTensor)), None)
    target = args[0].device if name == "copy_" else kwargs.get("device") or source
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    if source is None and (target is None or target.type != "cuda"):
        return operation(*args, **kwargs)
    # Inference mode hands over operations such as `linear` whole, where autograd would have split them.
    if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        with _Dispatcher():
            return operation.decompose(*args, **kwargs)

    _check(name, args, kwargs, tensors, target)
    if not operation.is_view and not name.startswith(("empty", "new_empty", "_unsafe_view")):
        activity.operations[name] += 1
    run = activity.capturing.record if activity.capturing else compute
    result = run(operation, *tree_map(on_host, (args, kwargs)))

    returns = operation._schema.returns
    changes_shape = torch.Tag.inplace_view in operation.tags
    if returns and returns[0].alias_info and returns[0].alias_info.is_write and not changes_shape:
        return kwargs.get("out", args[0])
    if target.type != "cuda":
        return result
    index = activity.current_device if target.index is None else target.index
    # A view is an inference tensor if its base is, whatever the mode.
    with torch.inference_mode(args[0].is_inference()) if operation.is_view else nullcontext():
        result = tree_map(lambda leaf: DeviceTensor(leaf, index) if torch.is_tensor(leaf) else leaf, result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if changes_shape else result


def _check(name, args, kwargs, tensors, target):
    """Count a wait, or raise, where a GPU would."""
    if name in ("copy_", "_to_copy"):
        non_blocking = kwargs.get("non_blocking") or any(args[2:])
        if tensors[-1].device.type != target.type and not non_blocking:
            activity.wait(f"copy to {target.type}")
    elif name in _WAITING:
        activity.wait(name)
    elif name in _INDEXING:
        if any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1]):
            activity.wait(name)
    elif len(devices := {t.device for t in tensors if t.is_cuda or t.ndim or name in _FUSED}) > 1:
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {devices}")
    for column in args[1 : _FUSED.get(name, 0)]:
        for param, tensor in zip(args[0], column, strict=False):  # a list that is not needed is empty
            axes = zip(param.shape, param.stride(), tensor.stride(), strict=True)
            if tensor.dtype != param.dtype or any(size > 1 and one != other for size, one, other in axes):
                raise RuntimeError(f"{name}: the tensors must have the same dtype, device, and layout")


class _Dispatcher(TorchDispatchMode):
    """Sees the operations that have no `DeviceTensor` yet, such as `torch.zeros(3, device="cuda")`."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def is_active():
    return any(isinstance(mode, _Dispatcher) for mode in _get_current_dispatch_mode_stack())


@contextmanager
def dispatching():
    vars(activity).update(vars(Activity()))
    generator.graphsafe_set_state(torch.Generator())
    with _Dispatcher():
        yield
