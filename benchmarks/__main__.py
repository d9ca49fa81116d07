"""`python -m benchmarks [PART ...]` times each part and prints it as JSON. Run nothing beside it."""

import argparse
import json
from pkgutil import resolve_name

import torch

from benchmarks.figures import machine
from wdd.training.process import tuned_process

# Each is a function of the data's source and the device. It returns its figures or, if they are slow to
# come, yields each with its name. It is imported only if it is asked for.
PARTS = {
    "epoch": "training:epoch",
    "cifar_stem": "training:cifar_stem",
    "transformers": "training:transformers",
    "sweep": "sweeps:sweep",
    "optimizers": "optimizers:optimizers",
    "scaling": "scaling:scaling",
    "precisions": "sweeps:precisions",
    "plain": "training:plain",
    "rules": "training:rules",
    "shapes": "training:shapes",
    "host": "host:host",
    "monitors": "monitors:monitors",
    "startup": "commands:startup",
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
        figures = resolve_name(f"benchmarks.{PARTS[part]}")(options.data, options.device)
        for name, figure in figures.items() if isinstance(figures, dict) else figures:
            print(json.dumps({f"{part}/{name}": figure}), flush=True)


if __name__ == "__main__":
    main()
