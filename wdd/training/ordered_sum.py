"""A DDP gradient average that does not depend on how the gradients are packed."""

import torch
import torch.distributed as dist
from torch import Tensor


def ordered_average(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Add the ranks' gradients in rank order.

    A ring adds each element in an order that depends on its place in the bucket, and DDP repacks its buckets
    after a launch's first step. From three ranks up, a resumed run would then round differently.
    """
    own = bucket.buffer()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    gathering = dist.all_gather(parts, own, async_op=True).get_future()
    return gathering.then(lambda _: own.copy_(sum(parts[1:], parts[0])).div_(len(parts)))
