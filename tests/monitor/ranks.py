"""Trains one network unsharded, and sharded in several ways over two processes."""

import json
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import wdd
from tests.monitor.loops import Curves, take_steps, weights
from wdd.errors import InputError

OPTIONS = {"lr": 0.01, "weight_decay": 0.5}


def network():
    """Its largest weight is sampled and not copied whole, and two ranks cannot share its last evenly."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(301, 302), nn.Tanh(), nn.Linear(302, 6), nn.LayerNorm(6), nn.Linear(6, 1)
    ).double()


def train(model, optimizer):
    batch = torch.randn(4, 301, generator=torch.Generator().manual_seed(1)).double()
    with wdd.watch(optimizer, model, log=(curves := Curves()), every=1, per_layer=True) as watcher:
        for step in range(3):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (1 + step)
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    return {"logged": curves, "latest": watcher.latest}


def ways(kind):
    model = network()
    yield "plain", train(model, kind(wdd.decay_groups(model), **OPTIONS))
    for name, mesh in [("fsdp2", ((2,), ("shard",))), ("replicas", ((2, 1), ("replicate", "shard")))]:
        model = fully_shard(network(), mesh=init_device_mesh("cpu", mesh[0], mesh_dim_names=mesh[1]))
        yield name, train(model, kind(wdd.decay_groups(model), **OPTIONS))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(), init_device_mesh("cpu", (2,)), plan)
    yield "tensor parallel", train(model, kind(wdd.decay_groups(model), **OPTIONS))
    model = network()
    yield "zero", train(model, ZeroRedundancyOptimizer(wdd.decay_groups(model), kind, **OPTIONS))


class Subclass(torch.optim.AdamW):
    """Not torch's own, so it is shadowed and replayed."""


class Averaging(torch.optim.AdamW):
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            dist.all_reduce(weight.grad)
        return super().step(closure)


def watched_by_one_rank(rank):
    """Copies of an optimizer that communicates must not: the other rank has none to answer them."""
    optimizer = Averaging(weights(), **OPTIONS)
    with wdd.watch(optimizer, every=1) if rank == 0 else nullcontext():
        take_steps(optimizer, range(3))
    return optimizer.param_groups[0]["params"][0].tolist()


def shrunk_on_one_rank(rank):
    """The ranks come to different findings, and must still make the same all-reduces."""
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    optimizer, part = Subclass(model.parameters(), **OPTIONS), model[0].weight.detach().to_local()
    optimizer.register_step_post_hook(lambda *_: part.mul_(1 - rank / 2))
    return "decay/kept" in train(model, optimizer)["latest"]


def main(rank, folder):
    sys.stdout = (folder / f"{rank}.txt").open("w", buffering=1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    results = {kind.__name__: dict(ways(kind)) for kind in (wdd.Adam, Subclass)}
    results |= {"weights": watched_by_one_rank(rank), "has kept": shrunk_on_one_rank(rank)}
    model, results["refusals"] = network(), []
    wdd.watch(watched_first := torch.optim.AdamW(model.parameters()))
    flat = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    for call in (watched_first.step, lambda: wdd.watch(torch.optim.AdamW(flat.parameters()))):
        try:
            call()
        except InputError as error:
            results["refusals"].append(str(error))
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
