"""A whole run of the tuned baseline on a GPU, as a program of its own, so that its cold start counts."""

import argparse
import json
from functools import partial

import torch
from torchvision.models import resnet18

from benchmarks.baselines import Tuned
from benchmarks.figures import spread, timed
from benchmarks.random_images import CLASSES, random_splits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("images", "batch_size", "epochs"):
        parser.add_argument(name, type=int)
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    tensors = [torch.from_numpy(array) for split in random_splits(options.images).values() for array in split]
    network = partial(resnet18, num_classes=CLASSES)
    loop = Tuned(*tensors, options.batch_size, network, "cuda", compiled=options.compiled)
    seconds = []
    for _ in range(options.epochs):
        seconds.append(timed(loop.epoch))
        # After each epoch, so that a run that is cut short still has a figure. The first half is warm-up.
        print(json.dumps({"seconds_a_warm_epoch": spread(seconds[len(seconds) // 2 :])}), flush=True)


if __name__ == "__main__":
    main()
