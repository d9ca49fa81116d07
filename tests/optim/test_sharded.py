"""Under ZeRO and FSDP2 on two ranks, an optimizer gives the unsharded run's weights, or refuses."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

import wdd

BOTH = {"cautious_decay": True, "decay_toward": "init"}
OPTIMIZERS = [
    partial(wdd.Adam, weight_decay=0.5, decay="fixed"),
    partial(wdd.Adam, weight_decay=0.5, decay="corrected", **BOTH),
    partial(wdd.SGD, momentum=0.9, weight_decay=0.5),
    partial(wdd.SGD, momentum=0.9, weight_decay=0.5, decay="decoupled", **BOTH),
    lambda params, lr: wdd.Decayed(torch.optim.RMSprop(params, lr), 0.5, **BOTH),
]


def trained(build, sharding=None):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(0)
    # One rank's share of the last layer is empty.
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    if sharding == "FSDP2":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    if sharding == "ZeRO":
        build = partial(ZeroRedundancyOptimizer, optimizer_class=build)
    optimizer = build(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    return [param.full_tensor() if sharding == "FSDP2" else param for param in model.parameters()]


def check_one_rank(rank, meeting):
    dist.init_process_group("gloo", init_method=meeting, rank=int(rank), world_size=2)
    for sharding in ("ZeRO", "FSDP2"):
        for build in OPTIMIZERS:
            torch.testing.assert_close(trained(build, sharding), trained(build))
        with pytest.raises(ValueError, match="each rank has only a part"):
            trained(partial(wdd.Adam, decay="scheduled"), sharding)
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks meet on Linux's loopback interface")
def test_two_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    meeting = (tmp_path / "meeting").as_uri()
    ranks = [subprocess.Popen([sys.executable, __file__, rank, meeting], env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    check_one_rank(*sys.argv[1:])
