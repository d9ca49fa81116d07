"""`python -m benchmarks.imports` imports what the GPU check needs, and prints what it runs on."""

import json
from importlib import import_module
from importlib.util import find_spec

from tests import simulated_gpu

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

    if not torch.cuda.is_available() and (obstacle := simulated_gpu.obstacle()):
        raise SystemExit(f"torch finds no GPU, and {obstacle}.")
    # The timings need none of these, so they go ahead.
    missing = [name for name in ("pytest", "hypothesis") if not find_spec(name)]
    described = machine("cuda" if torch.cuda.is_available() else "cpu")
    print(json.dumps(described | {"missing_for_the_tests": missing}))


if __name__ == "__main__":
    main()
