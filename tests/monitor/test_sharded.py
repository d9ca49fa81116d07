import json

import pytest

from tests.monitor import ranks
from tests.running import fork_call, join


def test_sharded_runs_log_what_the_unsharded_run_does(tmp_path):
    join(*(fork_call(ranks.main, rank, tmp_path) for rank in (0, 1)))
    (finding,) = "".join((tmp_path / f"{rank}.txt").read_text() for rank in (0, 1)).splitlines()
    assert "Averaging cannot be determined" in finding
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
