"""What a step asks of the device."""

import itertools

import pytest
import torch
import torchvision
from torch.optim.optimizer import register_optimizer_step_post_hook

import wdd
from tests.gpu.runs import CUDA, EAGER, activity_of_each_step
from tests.running import AUGMENTED, curves, fit
from wdd.models.cpu import speed_up


def test_a_default_step_is_one_replay_and_at_most_12_other_operations(simulation):
    with activity_of_each_step(simulation) as steps:
        fit("run", *CUDA, "--trainer.max_epochs", 1, "--data.batch_size", 10)
    for step in steps[2:-1]:  # the first step captures, and the monitors measure the first and the last
        assert step["operations"].pop("replay") == 1
        assert sum(step["operations"].values()) <= 12, str(step)
        assert step["waits"] == {}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        [],
        EAGER,
        ["--optimizer.decay", "scheduled"],
        ["--trainer.precision", "16-mixed"],
        ["--trainer.gradient_clip_val", 0.5, *AUGMENTED],
    ],
)
def test_nothing_waits_inside_an_epoch_even_with_every_step_logged(flags):
    steps = itertools.count(1)

    def refuse_waits_in_the_second_epoch(*_):
        torch.cuda.set_sync_debug_mode("error" if 6 <= next(steps) < 10 else "default")

    try:
        with register_optimizer_step_post_hook(refuse_waits_in_the_second_epoch):
            fit("run", *CUDA, "--trainer.max_epochs", 2, "--trainer.log_every_n_steps", 1, *flags)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(curves("run")["grad_norm/loss"]) == 10


def test_the_cpus_short_cuts_add_no_launches(simulation):
    def launches(network):
        network.to("cuda", memory_format=torch.channels_last)
        images = torch.zeros(2, 3, 32, 32, device="cuda").contiguous(memory_format=torch.channels_last)
        simulation.operations.clear()
        torch.autograd.grad(network(images).sum(), list(network.parameters()))
        return simulation.operations.total()

    ours = wdd.resnet18()
    speed_up(ours)
    assert launches(ours) <= launches(torchvision.models.resnet18(num_classes=10))
