"""Try the training step on an example or two, to refuse what would fail or exhaust the host later."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.batchnorm import _BatchNorm

from wdd.data.base import Batch
from wdd.data.memory import require_host_memory
from wdd.errors import InputError

# Takes the network, the inputs and the targets through a forward pass and the loss.
Step = Callable[[nn.Module, Tensor, Tensor], object]

# A step's peak memory over what autograd keeps for the backward pass. Gradients, the kernels' scratch space
# and the heap's gaps come on top: this is the ratio for ResNet-18 on 224-pixel images.
PEAK_OVER_KEPT = 1.8

_SMALLER = "Give a smaller --data.batch_size, or smaller examples with --data.image_size or --data.context."


def try_step(network: nn.Module, step: Step, batch: Batch) -> None:
    """Refuse a network that fails on two examples of the batch. Lazy layers get their weights here."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad(), refusing_failed_allocations():
            step(network, batch.inputs[:2].clone(), batch.targets[:2].clone())
    except InputError:
        raise
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        shape = "×".join(map(str, batch.inputs.shape[1:])) or "1"
        raise InputError(f"--model.network fails on this data's inputs of {shape}: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training


def require_room(network: nn.Module, step: Step, batch: Batch) -> int:
    """The bytes that a step takes. Refuses a batch too large for the host, as one of full-size photos is."""
    count = len(batch.inputs)
    size = round(PEAK_OVER_KEPT * count * kept_per_example(network, step, batch))
    require_host_memory(size, f"A step of this network on {count:,} examples", _SMALLER)
    return size


def kept_per_example(network: nn.Module, step: Step, batch: Batch) -> int:
    """The bytes that each example leaves for the backward pass, or 0 if the step needs a larger batch."""
    try:
        # The copy has its own buffers, which training may change, and shares the weights.
        trial = copy.deepcopy(network, {id(param): param for param in network.parameters()})
        for module in trial.modules():
            if isinstance(module, _BatchNorm):
                module.eval()  # in training mode it would keep as much, but refuse a single example
        with torch.random.fork_rng(devices=[]):
            one, two = (_kept(trial, step, batch, count) for count in (1, 2))
    except Exception:  # a real fault shows in training
        return 0
    return two - one  # the weights are in both


def _kept(network: nn.Module, step: Step, batch: Batch, count: int) -> int:
    seen: WeakSet[torch.UntypedStorage] = WeakSet()
    sizes = []

    def count_and_drop(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    with torch.enable_grad(), saved_tensors_hooks(count_and_drop, lambda dropped: dropped):
        step(network, batch.inputs[:count].clone(), batch.targets[:count].clone())
    return sum(sizes)


@contextmanager
def refusing_failed_allocations() -> Iterator[None]:
    """Turn a lack of memory, on the host or a device, into a refusal that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has a class for a GPU's failure. For the host's it raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            cause = str(error).partition("\n")[0]
            raise InputError(f"The run is out of memory. {cause}\n{_SMALLER}") from error
        raise
