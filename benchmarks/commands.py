"""Whole commands, each in a new process, as users start them."""

import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from benchmarks.figures import spread
from tests.report.synthetic import settings, write_sweep

_REPEATS = 5
_DECODE = """
import sys, time
from wdd.data import ImageSettings, load_images
began = time.perf_counter()
load_images(ImageSettings(sys.argv[1], cache_dir=sys.argv[2]))
print(time.perf_counter() - began)
"""


def _seconds(*arguments: object, until: str = "") -> float:
    """The time until Python with these arguments prints a line that starts with `until`, or else ends."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None
        marks = [time.perf_counter() for line in process.stdout if until and line.startswith(until)]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return (marks[0] if until else time.perf_counter()) - began


def _wdd(*arguments: object, until: str = "") -> float:
    return _seconds("-m", "wdd", *arguments, until=until)


def startup(source: str, device: str) -> dict[str, Any]:
    """`fit` prints its device just before its first step."""
    with tempfile.TemporaryDirectory() as folder:
        fit = ["fit", "--config", "adamw.yaml", "--data.source", source, "--trainer.fast_dev_run", "true"]
        fit += ["--data.test_size", "100", "--trainer.default_root_dir", folder]
        _wdd(*fit)
        lightning = ["-uc", "import lightning; print('done')"]
        extra = [_wdd(*fit, until="device") - _seconds(*lightning, until="done") for _ in range(_REPEATS)]
        decoding = [
            float(subprocess.check_output([sys.executable, "-c", _DECODE, source, f"{folder}/{repeat}"]))
            for repeat in range(3)
        ]
    explain = "explain --decay fixed --lr 1e-3 --weight_decay 1e-2 --epochs 100 --steps_per_epoch 98".split()  # noqa: SIM905
    return {
        "first_step_after_importing_lightning": spread(extra),
        "first_decoding": spread(decoding),
        "help": spread(_wdd("--help") for _ in range(_REPEATS)),
        "explain": spread(_wdd(*explain) for _ in range(_REPEATS)),
    }


def _sweep(folder: Path, study: dict[str, Any], *arguments: object) -> float:
    folder.mkdir(exist_ok=True)
    (folder / "study.yaml").write_text(json.dumps({"configs": ["adamw.yaml"]} | study))
    return _wdd("sweep", folder / "study.yaml", "--trainer.default_root_dir", folder, *arguments)


def _ends(folder: Path) -> list[float]:
    return sorted(path.stat().st_mtime for path in folder.rglob("result.json"))


def studies(source: str, device: str) -> dict[str, Any]:
    """A sweep's own costs. Its runs here are of one step, so their time bounds what it adds to a run."""
    one_step = {"data.train_size": 16, "data.test_size": 16, "trainer.max_epochs": 1}
    axes = {f"optimizer.{name}": {"from": 1e-5, "to": 1e-2, "points": 100} for name in ("lr", "weight_decay")}
    cells = product(("l2", "decoupled"), range(20), range(10), range(5))
    runs = [
        (settings(rule, 1e-4 * 1.4**a, 1e-4 * 2**b, seed), 0.2 + (a + b + seed) / 500)
        for rule, a, b, seed in cells
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _sweep(folder / "short", {"set": one_step, "seeds": list(range(11))}, "--data.source", source)
        return {
            "one_step_run": spread(later - earlier for earlier, later in pairwise(_ends(folder))),
            "plan_20000_runs": _sweep(
                folder / "large", {"grid": axes, "seeds": [0, 1]}, "--dry_run", "--data.source", source
            ),
            "report_2000_runs": _wdd("report", write_sweep(folder / "finished", runs, epochs=100)),
        }
