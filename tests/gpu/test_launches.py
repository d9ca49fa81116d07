"""What a step asks of the device, as the simulated one counts it."""

import pytest

from tests.gpu.runs import CUDA, EAGER, activity_of_each_step
from tests.running import curves, fit

# Of the second epoch's five steps, those that follow another step and no test pass.
INSIDE_AN_EPOCH = slice(6, 10)


def steps_of(simulation, *flags):
    with activity_of_each_step(simulation) as steps:
        fit("run", *CUDA, "--trainer.max_epochs", 2, *flags)
    return steps[INSIDE_AN_EPOCH]


def test_a_default_step_is_one_replay_and_at_most_12_other_operations(simulation):
    for step in steps_of(simulation)[:-1]:  # the monitors measure the last step of an epoch
        assert step["operations"].pop("replay") == 1
        assert sum(step["operations"].values()) <= 12, str(step)
        assert step["waits"] == {}


@pytest.mark.parametrize(
    "flags",
    [
        [],
        EAGER,
        ["--optimizer.decay", "scheduled"],
        ["--trainer.precision", "16-mixed"],
        ["--trainer.gradient_clip_val", 0.5, "--data.flip", "true", "--data.crop_padding", 1],
    ],
)
def test_nothing_waits_inside_an_epoch_even_with_every_step_logged(simulation, flags):
    steps = steps_of(simulation, "--trainer.log_every_n_steps", 1, *flags)
    assert [step["waits"] for step in steps] == [{}] * 4
    assert len(curves("run")["grad_norm/loss"]) == 10
