import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_sharded_runs_log_what_the_unsharded_run_does(tmp_path):
    command = [sys.executable, "-m", "tests.monitor.ranks", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("wdd, step") == done.stdout.count("Averaging cannot be determined") == 1
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert ["cannot run under FullyShardedDataParallel" in each for each in first.pop("refusals")] == [
        True
    ] * 2
    assert first.pop("weights") == second["weights"]
    assert (first.pop("has kept"), second["has kept"]) == (True, False)
    for kind, ways in first.items():
        plain = ways.pop("plain")
        assert {"decay/kept", "decay/to_update", "theorem1/bound", "layers/0.weight/angle"} < set(
            plain["logged"]
        )
        for way, sharded in ways.items():
            expected = {tag: pytest.approx(curve, rel=1e-6) for tag, curve in plain["logged"].items()}
            assert sharded["logged"] == expected, (kind, way)
            assert second[kind][way] == {"logged": {}, "latest": pytest.approx(plain["latest"], rel=1e-6)}
