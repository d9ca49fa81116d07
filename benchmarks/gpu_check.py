"""The GPU tests and the GPU timings in one go, in under nine minutes, written to gpu-check.json.

Each part is a process with a time limit of its own, so that one that fails or hangs does not stop the rest.
Without a GPU the parts run, cut short, on the CPU, and the file says so.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

REPOSITORY = Path(__file__).parents[1]
LIMITS = {"tests": 170, "epoch": 150, "throughput": 170, "optimizers": 30}
_ON_A_CPU = {"epoch": "short_epoch"}


def run_part(arguments: list[str], limit: float) -> dict[str, Any]:
    """How a Python process ended, and the JSON lines that it printed or else the end of its output."""
    began = time.monotonic()
    command = [sys.executable, *arguments]
    process = psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=REPOSITORY
    )
    try:
        output = process.communicate(timeout=limit)[0]
        status = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        output, status = process.communicate()[0], "timed out"
    figures = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    report = {"status": status, "seconds": round(time.monotonic() - began)}
    report |= {name: value for line in figures for name, value in line.items()}
    return report if figures and status == "passed" else report | {"output": output[-4000:]}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--data", required=True, help="a folder that holds CIFAR-10")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    options = parser.parse_args()
    source = str(Path(options.data).resolve()) if Path(options.data).exists() else options.data
    has_gpu = (
        subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode
        == 0
    )
    on_gpu = ["-m", "gpu", "--continue-on-collection-errors"]
    tests = on_gpu if has_gpu else ["tests/training/test_fast_paths.py"]
    report: dict[str, Any] = {"device": "cuda" if has_gpu else "cpu"}
    for part, limit in LIMITS.items():
        timing = ["-m", "benchmarks", part if has_gpu else _ON_A_CPU.get(part, part), "--data", source]
        report[part] = run_part(
            ["-m", "pytest", "-q", "--tb=line", *tests] if part == "tests" else timing, limit
        )
        print(f"{part}: {report[part]['status']} in {report[part]['seconds']} s", flush=True)
        options.out.write_text(json.dumps(report, indent=1))
    return int(any(report[part]["status"] != "passed" for part in LIMITS))


if __name__ == "__main__":
    sys.exit(main())
