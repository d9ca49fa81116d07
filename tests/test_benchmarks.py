"""The benchmarks' logic, on the least work that exercises it. Nothing here asserts a time."""

import json
import os

import pytest

from benchmarks import gpu_check, scaling, sweeps
from benchmarks.gpu_check import FULL_SIZE, Part, plan, run_part, times_as_fast_as_tuned
from benchmarks.host import host
from benchmarks.random_images import write_images
from benchmarks.training import Case, TakeTurns, short_epoch, time_case
from tests.running import fit, result

pytestmark = pytest.mark.usefixtures("workplace")


def test_wdd_and_each_baseline_get_the_same_rounds():
    case = Case({"data.batch_size": 25}, ("tuned_eager", "plain"), steps=2, rounds=1, denormals=True)
    assert time_case(case, "digits", "cpu")["times_as_fast_as"].keys() == {"tuned_eager", "plain"}
    assert [len(epochs) for epochs in TakeTurns.seconds.values()] == [2, 2, 2]


def test_a_text_is_timed_from_one_evaluation_to_the_next(tmp_path):
    (tmp_path / "text").write_text("to be or not " * 99)
    flags = {
        "data.context": 8,
        "data.test_size": 16,
        "schedule.warmup_steps": 0,
        "trainer.precision": "bf16-mixed",
    }
    time_case(
        Case(flags, ("tuned_eager_bfloat16",), steps=2, rounds=2, text=True), str(tmp_path / "text"), "cpu"
    )
    assert [len(epochs) for epochs in TakeTurns.seconds.values()] == [3, 3]


def test_a_sweep_and_the_tuned_processes_each_give_a_pace():
    flags = {"data.source": "digits"} | short_epoch(steps=1, batch_size=50)
    assert sweeps.swept_runs_an_hour(flags, runs=1) > 0
    assert sweeps.tuned_runs_an_hour(flags, "tuned_eager", processes=2, threads=1) > 0


def test_each_precision_gets_three_seeds():
    errors = sweeps.precisions("digits", "cpu", short_epoch(1, 50) | {"trainer.max_epochs": 1})
    assert {name: len(seeds) for name, seeds in errors.items()} == {"32-true": 3, "bf16-mixed": 3}


@pytest.mark.parametrize("job", ["audit_groups", "fit_epochs", "explain_restarts"])
def test_an_interface_takes_its_job(job):
    assert scaling.seconds_of(job, 4) > 0


def test_every_step_that_the_host_is_timed_on_is_a_replay():
    assert host("digits", "cpu", steps=6, rounds=2)["steps"] == 12


def test_fit_reads_the_random_images(tmp_path):
    source = write_images(tmp_path / "images", 600)
    assert result(fit("run", "--data.source", source, "--data.image_size", 8))["steps"] == 15


@pytest.mark.parametrize(
    ("ending", "limit", "status"),
    [("pass", 60, "passed"), ("1 / 0", 60, "failed"), ("import time; time.sleep(60)", 2, "timed out")],
)
def test_a_part_gives_its_figure_before_it_ends_in_any_way(ending, limit, status):
    notes = []
    run_part(Part(["-c", f"print('{{\"ratio\": 2}}', flush=True); {ending}"], limit), {}, notes.append)
    assert (notes[0], notes[1]["status"]) == ({"ratio": 2}, status)
    assert ("ZeroDivisionError" in str(notes[1]["output"])) == (status == "failed")


def test_the_gpu_check_times_the_default_first_and_compiles_last(tmp_path):
    parts = plan(FULL_SIZE, tmp_path)
    assert list(parts)[:3] == ["imports", "images", "fit"]
    compiles = [
        {"--compiled", "--model.compile", "compiled"} & set(each.arguments) for each in parts.values()
    ]
    assert list(map(bool, compiles)) == [False] * 8 + [True] * 3


def test_the_gpu_check_names_a_missing_package_and_goes_no_further(tmp_path, monkeypatch):
    for name in ("torch", "lightning"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert not gpu_check.check(["imports", "images"], tmp_path / "report.json", tmp_path)
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert list(parts) == ["imports"]
    assert {"torch: torch is broken", "lightning: lightning is broken"} < set(parts["imports"]["output"])


def test_wdd_is_held_against_the_faster_tuned_loop_that_finished():
    parts = {
        "fit": {"status": "passed", "seconds": 20},
        "tuned_eager": {"status": "passed", "seconds": 40, "seconds_a_warm_epoch": {"median": 0.36}},
        "sweep": {"status": "passed", "runs_an_hour": 1500},
        "tuned_compiled": {"status": "timed out", "seconds": 30},
    }
    assert times_as_fast_as_tuned(parts, FULL_SIZE) == {"against": ["tuned_eager"], "fit": 2, "sweep": 3}
    parts["tuned_compiled"] = {"status": "passed", "seconds": 90, "seconds_a_warm_epoch": {"median": 0.18}}
    assert times_as_fast_as_tuned(parts, FULL_SIZE).items() >= {"fit": 2, "sweep": 1.5}.items()
