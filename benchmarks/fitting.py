"""The real `wdd fit`, in this process."""

import io
import tempfile
from contextlib import redirect_stdout
from typing import Any

from wdd.cli import main


def fit_quietly(flags: dict[str, Any], config: str = "adamw.yaml") -> None:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        if status := main(["fit", "--config", config, "--run_dir", folder, *words]):
            raise RuntimeError(f"fit exited with status {status}")
