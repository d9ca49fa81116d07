"""Building the LightningModule that a config describes, and trying it on the data before any training."""

import copy
import inspect
import random
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.nn.modules.batchnorm import _BatchNorm

from wdd.config.run import RunConfig, task_class
from wdd.data.base import Batch, Data, Place
from wdd.errors import require
from wdd.tasks.networks import build_network
from wdd.tasks.task import Task
from wdd.training.optimizers import build_optimizer, takes_any_layout
from wdd.training.trial import require_room, try_step


class DataCache:
    """Loads a config's data, and keeps the latest few for a sweep's later runs."""

    def __init__(self, size: int) -> None:
        self._size, self._kept = size, dict[str, Data]()

    def __call__(self, config: RunConfig) -> Data:
        key = repr((config.task, config.data))  # a user's settings need not be hashable
        data = self._kept.pop(key, None) or load_data(config)
        self._kept = dict([*self._kept.items(), (key, data)][-self._size :])
        return data


def load_data(config: RunConfig, like: dict[str, Any] | None = None) -> Data:
    """The data is the same for every seed, even where a user's task draws it at random.

    Args:
        like: The facts that an earlier run recorded of its data, to prepare this data in the same way.
    """
    _seed_all(0)
    cls = task_class(config.task)
    data = cls.load_data(config.data) if like is None else cls.load_data_like(config.data, like)
    require(isinstance(data, Data), f"--task {config.task}: load_data must return a wdd.TensorData")
    return data


def _seed_all(seed: int) -> None:
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)


def build_task(config: RunConfig, data: Data) -> Task:
    """The module, with the weights of the config's seed. Refuses a network that does not suit the data."""
    cls, model = task_class(config.task), config.model
    options = {"label_smoothing": model.label_smoothing} if model.label_smoothing else {}
    require(
        options.keys() <= inspect.signature(cls).parameters.keys(),
        f"--model.label_smoothing: the task {config.task} does not take it",
    )
    _seed_all(config.seed_everything)
    offered = cls.network_inputs(data, config.data)
    network = build_network(model.network or cls.make_network, model.network_args, offered)
    task = cls(
        network,
        optimizer=lambda _: build_optimizer(config, network),  # groups need the parameters' names
        schedule=config.schedule,
        decay_schedule=config.decay_schedule,
        **options,
    )
    sample = _first_batch(config, data)
    try_step(network, lambda _, *batch: task.check_outputs(*batch, data), sample)
    task.prepare(sample.inputs, may_move_weights=takes_any_layout(config))
    if config.optimizer:
        build_optimizer(config, network)  # Lightning would meet a refusal only after starting the other ranks
    return task


def require_fits_machine(config: RunConfig, task: Task, data: Data, trainer: Trainer) -> int:
    """Refuse a step too large for the host's memory. Returns the bytes that it takes there: 0 on a GPU."""
    device, batch = trainer.strategy.root_device, _first_batch(config, data, trainer.world_size)
    if device.type != "cpu":  # CUDA reports a lack of memory, where a host kills the process
        return 0
    with torch.autocast("cpu", enabled="16" in str(config.trainer.precision)):
        return require_room(task.network, task.step_with, batch)


def ranks_that_matter(config: RunConfig, task: Task, data: Data, trainer: Trainer) -> int:
    """The number of ranks if sharing a batch among them changes the training, and otherwise 1.

    It does where an example's loss depends on the others in its part of the batch, as under batch norm, and
    where the network draws random numbers, as for dropout.
    """
    if trainer.world_size == 1:
        return 1
    network = copy.deepcopy(task.network).train()
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            if not config.trainer.sync_batchnorm:
                return trainer.world_size
            layer.eval()
    inputs, targets = (part[:8] for part in _first_batch(config, data)[:2])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        state = torch.get_rng_state()
        whole = task.step_with(network, inputs, targets)[1]
        halves = [
            task.step_with(network, *half)[1] for half in zip(inputs.chunk(2), targets.chunk(2), strict=True)
        ]
        is_same = torch.equal(state, torch.get_rng_state()) and torch.allclose(
            whole[0], torch.stack(halves).sum(0)[0], rtol=1e-5
        )
    return 1 if is_same else trainer.world_size


def _first_batch(config: RunConfig, data: Data, world_size: int = 1) -> Batch:
    return data.train_batches(config.seed_everything, Place(world_size=world_size)).batch(0, 0)
