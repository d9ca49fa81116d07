"""Time wdd on a GPU and run the GPU tests, with no data and no network. The report is gpu-check.json.

Each part is a process with a time limit of its own, and the report is rewritten whenever a figure arrives, so
a part that fails or hangs loses nothing else. The default path comes first, and whatever compiles comes last.
Without a GPU the parts run, cut short, on the simulated one, which tries their logic and measures nothing.
"""

# Only the standard library, so that a missing package is reported by the first part.
import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tests import simulated_gpu

REPOSITORY = Path(__file__).parents[1]
Figures = dict[str, Any]


class Work(NamedTuple):
    images: int
    batch_size: int
    epochs: int
    sweep_epochs: int


class Part(NamedTuple):
    """Arguments for Python, the seconds that it may take, and how to read the figures in its files."""

    arguments: list[Any]
    limit: float
    read: Callable[[], Figures] = dict


FULL_SIZE = Work(images=50_000, batch_size=512, epochs=100, sweep_epochs=20)
CUT_SHORT = Work(images=64, batch_size=32, epochs=1, sweep_epochs=1)
_PREPARING = ("imports", "images")


def plan(work: Work, folder: Path) -> dict[str, Part]:
    """The parts, in the order in which they run."""
    data = ["--data.source", folder / "images", "--data.batch_size", work.batch_size]
    tuned = ["-m", "benchmarks.tuned_run", work.images, work.batch_size, work.epochs]
    compiling = ["--model.compile", "true"]

    def fit(name: str, limit: float) -> Part:
        run = ["--config", "adamw.yaml", "--trainer.max_epochs", work.epochs, "--run_dir", folder / name]
        return Part(["-m", "wdd", "fit", *run, *data], limit, partial(_of_fit, folder / name))

    def sweep(name: str, limit: float, workers: int, *flags: str) -> Part:
        study = folder / f"{name}.yaml"
        study.write_text(json.dumps({"configs": ["adamw.yaml"], "seeds": list(range(3 * workers))}))
        runs = ["--trainer.max_epochs", work.sweep_epochs, "--trainer.default_root_dir", folder / name]
        command = ["-m", "wdd", "sweep", study, "--workers", workers, *runs, *data, *flags]
        return Part(command, limit, partial(_of_sweep, folder / name, workers))

    return {
        "imports": Part(["-m", "benchmarks.imports"], 180),
        "images": Part(["-m", "benchmarks.random_images", folder / "images", work.images], 120),
        "fit": fit("fit", 120),
        "tuned_eager": Part(tuned, 120),
        "sweep": sweep("sweep", 90, 1),
        "sweep_3_workers": sweep("sweep_3_workers", 150, 3),
        "tests": Part(_pytest("not compiled"), 300),
        "optimizers": Part(["-m", "benchmarks", "optimizers", "--device", "cuda"], 120),
        "tuned_compiled": Part([*tuned, "--compiled"], 300),
        "sweep_compiled": sweep("sweep_compiled", 300, 1, *compiling),
        "tests_compiled": Part(_pytest("compiled"), 180),
    }


def _pytest(keyword: str) -> list[Any]:
    """Only files with GPU tests are collected, since others import packages that these do not need."""
    files = sorted((REPOSITORY / "tests").rglob("test_*.py"))
    marked = [file for file in files if "mark.gpu" in file.read_text(encoding="utf-8")]
    options = ["-q", "--tb=line", "--continue-on-collection-errors"]
    return ["-m", "pytest", *options, "-m", "gpu", "-k", keyword, *marked]


def _of_fit(folder: Path) -> Figures:
    results = [json.loads(path.read_text()) for path in folder.glob("result.json")]
    return {name: result[name] for result in results for name in ("execution", "precision", "steps")}


def _of_sweep(folder: Path, workers: int) -> Figures:
    """The pace after each worker's first run, which holds its start and any compiling."""
    ends = sorted((path.stat().st_mtime, path) for path in folder.rglob("result.json"))
    if len(ends) <= workers:
        return {}
    seconds = (ends[-1][0] - ends[workers - 1][0]) / (len(ends) - workers)
    return _of_fit(ends[-1][1].parent) | {"runs_an_hour": round(3600 / seconds, 1)}


def run_part(part: Part, environment: dict[str, str], note: Callable[[Figures], None]) -> None:
    """Run a part, and give `note` each line of JSON that it prints, and then how it ended."""
    began, output = time.monotonic(), deque[str](maxlen=40)
    with subprocess.Popen(
        [sys.executable, *map(str, part.arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=REPOSITORY,
        env=os.environ | environment,
        start_new_session=True,  # so that its workers and compilers can be ended with it
    ) as process:
        timer = threading.Timer(part.limit, _kill_group, [process.pid])
        timer.start()
        try:
            for line in process.stdout or ():
                if line.startswith('{"'):
                    note(json.loads(line))
                else:
                    output.append(line.rstrip())
            process.wait()
        finally:
            timer.cancel()
            _kill_group(process.pid)
    seconds = time.monotonic() - began
    status = "passed" if not process.returncode else "timed out" if seconds >= part.limit else "failed"
    note({"status": status, "seconds": round(seconds, 1), **part.read(), "output": list(output)})


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def times_as_fast_as_tuned(parts: dict[str, Figures], work: Work) -> Figures:
    """Against the faster of the tuned loops so far. `against` says which of them ran to the end."""
    tuned = {name: part for name, part in parts.items() if name.startswith("tuned") and _passed(part)}
    if not tuned:
        return {}
    cold = min(part["seconds"] for part in tuned.values())
    warm = work.sweep_epochs * min(part["seconds_a_warm_epoch"]["median"] for part in tuned.values())
    ratios = {
        name: part["runs_an_hour"] * warm / 3600 for name, part in parts.items() if "runs_an_hour" in part
    }
    if _passed(parts.get("fit", {})):
        ratios["fit"] = cold / parts["fit"]["seconds"]
    return {"against": list(tuned)} | {name: round(ratio, 2) for name, ratio in ratios.items()}


def _passed(part: Figures) -> bool:
    return part.get("status") == "passed"


def check(names: list[str], out: Path, folder: Path) -> bool:
    parts: dict[str, Figures] = {}
    work, simulation = FULL_SIZE, {}

    def note(name: str, figures: Figures) -> None:
        parts.setdefault(name, {}).update(figures)
        caveat = {"simulated": "There was no GPU. No time here says anything of one."} if simulation else {}
        report = caveat | {"times_as_fast_as_tuned": times_as_fast_as_tuned(parts, work), "parts": parts}
        out.write_text(json.dumps(report, indent=1) + "\n")

    for name in names:
        # Empty caches make every start cold.
        caches = {f"{tool}_CACHE_DIR": str(folder / f"{name}_cache") for tool in ("TORCHINDUCTOR", "TRITON")}
        environment = caches | {"WDD_CACHE_DIR": str(folder / "cache")}
        if not name.startswith("tests"):  # they use every GPU, and install the simulation for themselves
            first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
            environment |= {"CUDA_VISIBLE_DEVICES": first_gpu} | simulation
        part = plan(work, folder)[name]
        run_part(
            part._replace(limit=5 * part.limit) if simulation else part, environment, partial(note, name)
        )
        ended = parts[name]
        print(f"{name}: {ended['status']} in {ended['seconds']} s", flush=True)
        if not _passed(ended):
            print(*ended["output"], sep="\n", flush=True)
            if name in _PREPARING:
                return False
        if name == "imports" and ended["device"] == "CPU":
            print("There is no GPU, so the parts run on the simulated one.", flush=True)
            work, simulation = CUT_SHORT, simulated_gpu.environment(devices=1)
    return all(map(_passed, parts.values()))


def main() -> int:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # which ends the part too
    with tempfile.TemporaryDirectory() as folder:
        known = list(plan(FULL_SIZE, Path(folder)))
        parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
        parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(known)} (default: all)")
        parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
        options = parser.parse_args()
        if unknown := set(options.parts) - set(known):
            parser.error(f"no such part: {', '.join(unknown)}")
        names = [name for name in known if name in (*_PREPARING, *(options.parts or known))]
        return int(not check(names, options.out, Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
