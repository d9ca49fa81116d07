"""The benchmarks' logic, on the least work that exercises it. Nothing here asserts a time."""

import pytest

from benchmarks.gpu_check import run_part
from benchmarks.training import Case, TakeTurns, time_case


@pytest.mark.usefixtures("workplace")
def test_wdd_and_each_baseline_get_the_same_rounds():
    case = Case({"data.batch_size": 25}, ("tuned_eager", "plain"), steps=2, rounds=1, denormals=True)
    assert time_case(case, "digits", "cpu")["times_as_fast_as"].keys() == {"tuned", "plain"}
    assert [len(epochs) for epochs in TakeTurns.seconds.values()] == [2, 2, 2]


def test_a_part_of_the_gpu_check_that_fails_or_hangs_is_recorded():
    assert run_part(["-c", "print('{\"ratio\": 2}')"], 60).items() >= {"status": "passed", "ratio": 2}.items()
    failed = run_part(["-c", "1 / 0"], 60)
    assert (failed["status"], "ZeroDivisionError" in failed["output"]) == ("failed", True)
    assert run_part(["-c", "import time; time.sleep(60)"], 0.2)["status"] == "timed out"
