"""NCCL, whose bytes gloo carries over loopback, and DDP's reducer, which needs real CUDA events."""

import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulated_gpu.tensors import activity, on_host


def _start_gloo(start, backend=None, device_id=None, **options):
    return start("gloo", **options)


def _refuse_group(*args, **kwargs):
    raise RuntimeError("gloo cannot resolve this node's hostname, as on many clusters where NCCL works")


def _collective(name, real, *args, **kwargs):
    own = torch.device("cuda", activity.current_device)
    if any(isinstance(leaf, torch.Tensor) and leaf.device != own for leaf in tree_leaves((args, kwargs))):
        raise RuntimeError(f"NCCL's {name} takes only tensors on this rank's GPU")
    activity.operations[name] += 1
    return real(*tree_map(on_host, args), **tree_map(on_host, kwargs))


def _wrap(self, module, **options):
    torch.nn.Module.__init__(self)
    self.module, self.static_graph, self._comm_hooks, self.broadcast_buffers = module, False, [], True
    self.require_backward_grad_sync = self.require_forward_param_sync = True
    _broadcast(module.parameters())
    # As in the real reducer, the hooks sit on autograd's nodes, and last as long as the wrapper.
    trained = [param for param in module.parameters() if param.requires_grad]
    self.nodes = [torch.autograd.graph.get_gradient_edge(param).node for param in trained]
    for node, param in zip(self.nodes, trained, strict=True):
        node.register_hook(partial(_average, weakref.ref(self), param))
    self.is_reducing = False


def _average(wrapper, param, *gradients):
    if wrapper() and wrapper().is_reducing:
        dist.all_reduce(param.grad.div_(dist.get_world_size()))


def _forward(self, *args, **kwargs):
    if self.require_forward_param_sync:
        _broadcast(self.module.buffers())
    self.is_reducing = torch.is_grad_enabled() and self.require_backward_grad_sync
    self.require_forward_param_sync = self.is_reducing
    return self.module(*args, **kwargs)


def _broadcast(tensors):
    for tensor in tensors:
        dist.broadcast(tensor.detach(), 0)


@contextmanager
def replaced():
    collectives = ("all_reduce", "all_gather", "broadcast")
    with (
        mock.patch.multiple(
            dist,
            init_process_group=partial(_start_gloo, dist.init_process_group),
            new_group=_refuse_group,
            barrier=lambda *args, real=dist.barrier, **options: real(),
            **{name: partial(_collective, name, getattr(dist, name)) for name in collectives},
        ),
        mock.patch.multiple(
            DistributedDataParallel, __init__=_wrap, forward=_forward, _get_ddp_logging_data=lambda self: {}
        ),
    ):
        yield
