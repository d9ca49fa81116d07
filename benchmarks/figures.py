"""How a timing is taken and summarised, and what it was measured on."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

# Figures with their names, each given as soon as it is measured.
Figures = Iterator[tuple[str, Any]]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    summary = {"median": statistics.median(ordered), "min": ordered[0], "max": ordered[-1]}
    return {name: float(f"{value:.4g}") for name, value in summary.items()}


def ratio(numerators: list[float], denominators: list[float]) -> dict[str, float]:
    """The ratio of timings taken in turn: one for each round, so that the machine's drift cancels."""
    return spread(one / other for one, other in zip(numerators, denominators, strict=True))


def machine(device: str) -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    names = [line.partition(": ")[2] for line in described if line.startswith("model name")]
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "cpu": names[0] if names else platform.processor(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
    } | {library: version(library) for library in ("torch", "torchvision", "lightning")}
