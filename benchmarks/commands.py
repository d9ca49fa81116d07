"""Whole commands, each in a new process, as users start them."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.figures import spread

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


def time_wdd(*arguments: object, until: str = "") -> float:
    return _seconds("-m", "wdd", *arguments, until=until)


def startup(source: str, device: str) -> dict[str, Any]:
    """`fit` prints its device just before its first step."""
    with tempfile.TemporaryDirectory() as folder:
        fit = ["fit", "--config", "adamw.yaml", "--data.source", source, "--trainer.fast_dev_run", "true"]
        fit += ["--data.test_size", "100", "--trainer.default_root_dir", folder]
        time_wdd(*fit)
        lightning = ["-uc", "import lightning; print('done')"]
        extra = [time_wdd(*fit, until="device") - _seconds(*lightning, until="done") for _ in range(_REPEATS)]
        decoding = [
            float(subprocess.check_output([sys.executable, "-c", _DECODE, source, f"{folder}/{repeat}"]))
            for repeat in range(3)
        ]
    explain = "explain --decay fixed --lr 1e-3 --weight_decay 1e-2 --epochs 100 --steps_per_epoch 98".split()  # noqa: SIM905
    return {
        "first_step_after_importing_lightning": spread(extra),
        "first_decoding": spread(decoding),
        "help": spread(time_wdd("--help") for _ in range(_REPEATS)),
        "explain": spread(time_wdd(*explain) for _ in range(_REPEATS)),
    }


def time_sweep(folder: Path, study: dict[str, Any], *arguments: object) -> float:
    """Sweep `adamw.yaml` as `study` says, into `folder`."""
    folder.mkdir(exist_ok=True)
    (folder / "study.yaml").write_text(json.dumps({"configs": ["adamw.yaml"]} | study))
    return time_wdd("sweep", folder / "study.yaml", "--trainer.default_root_dir", folder, *arguments)
