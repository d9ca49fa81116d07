"""`python -m benchmarks [PART ...]` times each part and prints it as JSON. Run nothing beside it."""

import argparse
import json
from pkgutil import resolve_name

import torch

from benchmarks.figures import machine
from wdd.training.process import tuned_process

# Each is a function of the data's source and the device. It is imported only if it is asked for.
PARTS = {
    "epoch": "training:epoch",
    "rules": "training:rules",
    "shapes": "training:shapes",
    "bfloat16": "training:bfloat16",
    "text": "training:text",
    "host": "host:host",
    "optimizers": "optimizers:optimizers",
    "monitors": "monitors:monitors",
    "startup": "commands:startup",
    "studies": "commands:studies",
}


@tuned_process()  # as in `fit`, so that the baselines gain from it too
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
    print(json.dumps({"machine": machine(options.device)}), flush=True)
    for part in options.parts or PARTS:
        measure = resolve_name(f"benchmarks.{PARTS[part]}")
        print(json.dumps({part: measure(options.data, options.device)}), flush=True)


if __name__ == "__main__":
    main()
