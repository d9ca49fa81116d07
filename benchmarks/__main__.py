"""`python -m benchmarks [PART ...]` times each part and prints it as JSON. Run nothing beside it."""

import argparse
import json

import torch

from benchmarks import commands, monitors, optimizers, training
from benchmarks.figures import machine
from wdd.training.devices import tune_process

PARTS = {
    "epoch": training.epoch,
    "short_epoch": training.short_epoch,
    "rules": training.rules,
    "shapes": training.shapes,
    "optimizers": optimizers.optimizers,
    "monitors": lambda source, device: monitors.measure(),
    "startup": commands.startup,
    "studies": commands.studies,
    "throughput": commands.throughput,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--data", default="cifar10", help="a --data.source that holds CIFAR-10")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    tune_process()  # as `fit` does, so that the baselines gain from it too
    print(json.dumps({"machine": machine(options.device)}), flush=True)
    for part in options.parts or PARTS:
        print(json.dumps({part: PARTS[part](options.data, options.device)}), flush=True)


if __name__ == "__main__":
    main()
