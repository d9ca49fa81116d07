"""`python -m benchmarks.imports` imports what the GPU check needs, and prints what it runs on."""

import json
from importlib import import_module

_NEEDED = (
    "torch",
    "torchvision",
    "lightning",
    "jsonargparse",
    "tensorboard",
    "pyarrow",
    "PIL",
    "wdd.sweep.launch",
)


def main() -> None:
    failures = []
    for name in _NEEDED:
        try:
            import_module(name)
        except ImportError as error:
            failures.append(f"{name}: {error}")
    if failures:
        raise SystemExit("\n".join([*failures, 'Run `pip install ".[dev]"` first.']))
    import torch

    from benchmarks.figures import machine

    print(json.dumps(machine("cuda" if torch.cuda.is_available() else "cpu")))


if __name__ == "__main__":
    main()
