"""Two GPUs: one run on both under DDP, and a sweep with a worker on each."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.gpu.runs import CUDA, EAGER, FLOAT32, WATCHED, assert_close_runs
from tests.running import TINY, checkpoint, finish, launch, result, wdd


@pytest.fixture
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.gpu
def test_two_ranks(two_gpus):
    # 151 images leave the ranks unequal shares of the last batch, and 97 leave one rank no last test batch.
    uneven = [*WATCHED, *FLOAT32, "--data.train_size", 151, "--data.test_size", 97]
    accumulating = [*uneven, "--trainer.accumulate_grad_batches", 2]
    long = [*CUDA, "--data.batch_size", 5, "--trainer.max_epochs", 1, "--trainer.deterministic", "true"]
    stopping = [*uneven, "--trainer.callbacks", "tests.gpu.meddling.StopsOnce", "--trainer.max_epochs", 3]
    plan = {
        "captured": [*uneven, "--trainer.max_epochs", 3],
        "eager": [*uneven, "--trainer.max_epochs", 3, *EAGER],
        "accumulating": accumulating,
        "accumulating_eagerly": [*accumulating, *EAGER],
        "one_fails": accumulating,
        "stopped": stopping,
        "stopped:resumed": stopping,
        "long": long,
    }
    Path("plan.json").write_text(json.dumps(plan))
    out, _ = finish(launch("python", "-m", "tests.gpu.ranks", "plan.json"))
    report = json.loads(Path("rank0.json").read_text())
    assert {name: run["status"] for name, run in report.items()} == dict.fromkeys(plan, 0) | {"stopped": 143}

    assert_close_runs("captured", "eager")
    assert_close_runs("accumulating", "accumulating_eagerly")
    assert_close_runs("one_fails", "accumulating_eagerly")
    resumed, unbroken = (checkpoint(folder)["state_dict"] for folder in ("stopped", "captured"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert [result(name)["execution"] for name in ("captured", "one_fails")] == ["captured", "eager"]
    assert out.count("another rank could not use its CUDA graph") == 1

    if "Simulated" in result("long")["device"]:  # a real GPU counts nothing
        steps = [step for step in report["long"]["steps"] if not step["waits"]]
        assert len(steps) > len(report["long"]["steps"]) / 2, "the ranks vote too often"
        ((usual, _),) = Counter(json.dumps(step["operations"]) for step in steps).most_common(1)
        operations = json.loads(usual)
        assert (operations.pop("replay"), operations.pop("all_reduce")) == (1, 1)
        assert sum(operations.values()) <= 12, operations


def test_a_sweep_gives_each_gpu_a_worker(simulation):
    study = {"configs": [{"config": TINY[1::2]}], "seeds": [0, 1]}
    Path("study.yaml").write_text(json.dumps(study))
    # Neither run can begin until both have, so that the worker that is ready first does not do both.
    assert wdd("sweep", "study.yaml", *CUDA, "--trainer.callbacks", "tests.gpu.meddling.WaitsForTwin") == 0
    results = [result(path.parent) for path in Path("lightning_logs").rglob("result.json")]
    assert [each["execution"] for each in results] == ["captured"] * 2
    assert {each["device"] for each in results} == {"Simulated GPU 0", "Simulated GPU 1"}
