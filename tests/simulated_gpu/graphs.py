"""CUDA graphs: a list of the operations of a capture, run again on the same memory."""

import math
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu.tensors import activity, compute, generator


class Graph:
    """Like `torch.cuda.CUDAGraph`, it keeps Python's numbers as they were, and overwrites its outputs."""

    def __init__(self):
        self.is_broken = False
        self._operations = []
        self._overwritten = []

    def __del__(self):
        if activity.capturing and self._operations:  # freeing a graph is not permitted during a capture
            activity.capturing.is_broken = True

    def pool(self):
        return (0, 0)

    def record(self, operation, args, kwargs):
        """The capture's Python needs results of the right shapes, so run the operation, and undo it later."""
        self._overwritten += [(tensor, tensor.clone()) for tensor in _written(operation, args, kwargs)]
        result = compute(operation, args, kwargs)
        if not operation.is_view:
            self._operations.append((operation, args, kwargs, result))
        return result

    def undo(self):
        """A capture runs no kernel: what it wrote to is unchanged, and its results are not there yet."""
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)
        self._overwritten.clear()
        for _, args, kwargs, result in self._operations:
            given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
            for tensor in _tensors(result):
                if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in given:
                    tensor.fill_(math.nan)

    def replay(self):
        activity.operations["replay"] += 1
        with _on_the_host():
            for operation, args, kwargs, result in self._operations:
                for old, new in zip(
                    _tensors(result), _tensors(compute(operation, args, kwargs)), strict=True
                ):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    """Stands in for `torch.cuda.graph`."""
    activity.wait("capture")
    random_state = generator.get_state()
    activity.capturing = graph
    try:
        yield
    finally:
        activity.capturing = None
        generator.set_state(random_state)
        with _on_the_host():
            graph.undo()
        if graph.is_broken:
            generator.is_left_capturing = True  # as torch 2.9 leaves it
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


@contextmanager
def _on_the_host():
    with _disable_current_modes(), torch.inference_mode():
        yield


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written(operation, args, kwargs):
    if operation is torch.ops.aten.native_batch_norm.default:  # its schema hides the running statistics
        return _tensors(args[3:5])
    schema = operation._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return _tensors([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])
