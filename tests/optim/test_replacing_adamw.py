"""What code written for torch's optimizers does, and what it then gets from wdd's."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from timm.scheduler import CosineLRScheduler
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import CosineAnnealingLR, CyclicLR, LambdaLR

import wdd
from tests.optim.reference import decayed_sgd, ones, train

EACH = pytest.mark.parametrize("build", [wdd.Adam, wdd.SGD, decayed_sgd])


def largest_shrink(optimizer, weight, move_lr):
    largest = 0
    for step in range(10):
        before = weight.item()
        optimizer.step()
        largest = max(largest, 1 - weight.item() / before)
        move_lr(step)
    return largest


def cyclic(optimizer):
    scheduler = CyclicLR(optimizer, base_lr=1e-5, max_lr=1e-3, step_size_up=4, cycle_momentum=False)
    return lambda step: scheduler.step()


def by_hand(optimizer):
    return lambda step: optimizer.param_groups[0].update(lr=1e-3 * min(1, (step + 1) / 4))


def doubling(optimizer):
    scheduler = LambdaLR(optimizer, lambda step: min(100, 4**step))
    return lambda step: scheduler.step()


@EACH
@pytest.mark.parametrize("schedule", [cyclic, by_hand, doubling])
def test_a_peak_that_cannot_be_known_is_asked_for(build, schedule):
    def run(decay, **options):
        optimizer = build([weight := ones()], lr=1e-5, weight_decay=1e-4, decay=decay, **options)
        return largest_shrink(optimizer, weight, schedule(optimizer))

    for decay in ("independent", "fixed", "corrected"):
        with pytest.raises(ValueError, match="peak_lr="):
            run(decay)
    assert run("independent", peak_lr=1e-3) == pytest.approx(1e-4)
    assert (run("decoupled"), run("absolute")) == pytest.approx((1e-7, 1e-4))  # which need no peak


@EACH
def test_the_peak_follows_timms_layer_scale(build):
    groups = [{"params": [ones()], "lr_scale": scale} for scale in (1.0, 0.1)]
    optimizer = build(groups, lr=1e-3, weight_decay=0.5, decay="independent")
    CosineLRScheduler(optimizer, t_initial=10)
    optimizer.step()
    assert [group["params"][0].item() for group in groups] == pytest.approx([0.5, 0.5])


@EACH
def test_one_peak_is_not_taken_for_groups_of_different_lr(build):
    def groups(**second):
        return [{"params": [ones()]}, {"params": [ones()], "lr": 1e-4, **second}]

    options = {"lr": 1e-3, "weight_decay": 0.1, "peak_lr": 1e-2}
    with pytest.raises(ValueError, match="give each group its own peak_lr"):
        build(groups(), decay="fixed", **options)
    with pytest.raises(ValueError, match="give each group its own peak_lr"):
        build(groups()[:1], decay="fixed", **options).add_param_group(groups()[1])
    build(groups(), decay="decoupled", **options)  # which needs no peak
    optimizer = build(groups(peak_lr=1e-3), decay="fixed", **options)
    optimizer.step()
    assert [group["params"][0].item() for group in optimizer.param_groups] == pytest.approx([0.999, 0.9999])


@EACH
@pytest.mark.parametrize("built_at", [0, 1e-5, 0.1])
def test_the_peak_is_the_lr_that_the_scheduler_started_from(build, built_at):
    optimizer = build([weight := ones()], lr=built_at, weight_decay=1e-4, decay="independent")
    optimizer.param_groups[0]["lr"] = 1e-3
    scheduler = CosineAnnealingLR(optimizer, 10)
    assert largest_shrink(optimizer, weight, lambda step: scheduler.step()) == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (wdd.Adam, torch.optim.AdamW),
        (partial(wdd.Adam, decay="l2"), torch.optim.Adam),
        (partial(wdd.SGD, momentum=0.9), partial(torch.optim.SGD, momentum=0.9)),
    ],
)
def test_a_group_can_maximize(ours, theirs):
    def one_group_up(build):
        return train(lambda groups: build([groups[0] | {"maximize": True}, groups[1]]))

    np.testing.assert_allclose(one_group_up(ours), one_group_up(theirs), atol=1e-12, rtol=0)
    np.testing.assert_allclose(train(ours, maximize=True), train(theirs, maximize=True), atol=1e-12, rtol=0)


def test_adamws_arguments_are_taken():
    def build(optimizer_class, **options):
        return lambda groups: optimizer_class(groups, 1e-3, (0.8, 0.9), 1e-3, 0.1, True, **options)

    ours = train(build(wdd.Adam, fused=True, foreach=False, capturable=True, differentiable=False))
    np.testing.assert_allclose(ours, train(build(torch.optim.AdamW)), atol=1e-12, rtol=0)
    with pytest.raises(ValueError, match="differentiable"):
        wdd.Adam([ones()], differentiable=True)


@EACH
def test_a_compiled_step_runs(build):
    optimizer = build([weight := ones()], weight_decay=0.5, decay="absolute")
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    step()
    step()
    assert weight.item() == pytest.approx(0.25)


@pytest.mark.parametrize(
    "build",
    [
        partial(wdd.Adam, decay="scheduled"),
        partial(wdd.Adam, decay="fixed", decay_toward="init"),
        partial(wdd.SGD, decay="absolute", momentum=0.9),
        partial(decayed_sgd, decay="absolute", decay_toward="init"),
        lambda params, **options: wdd.Combined([wdd.Adam([p], decay="fixed", **options) for p in params]),
    ],
)
def test_distributed_checkpoints_leave_the_weights_alone_and_resume(build):
    def advance(model, optimizer):
        for _ in range(2):
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.weight.detach().clone()

    def start():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        return model, build(model.parameters(), weight_decay=0.5)

    plain, asked, resumed = start(), start(), start()
    get_state_dict(*asked)
    assert torch.equal(asked[0].weight, plain[0].weight)
    assert torch.equal(advance(*asked), advance(*plain))
    model_state, optimizer_state = get_state_dict(*asked)
    set_state_dict(*resumed, model_state_dict=model_state, optim_state_dict=optimizer_state)
    assert torch.equal(advance(*resumed), advance(*plain))


@EACH
def test_a_first_step_of_ones_own_at_lr_0_does_decay(build):
    optimizer = build([weight := ones()], lr=0, weight_decay=0.5, decay="absolute")
    optimizer.step()
    assert weight.item() == 0.5


@dataclass(frozen=True)
class Capped(wdd.Rule):
    limit: float

    def per_step(self, step):
        return step.weight_decay * min(step.peak_lr, self.limit * step.lr)


class Staged(wdd.Rule):
    def __init__(self, factors):
        self._factors = factors

    def per_step(self, step):
        return step.weight_decay * self._factors.get(step.index, 0)


@EACH
@pytest.mark.parametrize(
    ("saved", "loading"),
    [
        (Staged({0: 0.1}), Staged({0: 0.2})),
        (wdd.PowerRule(1, 0.5), wdd.PowerRule(0, 3)),
        (Capped(2), Capped(4)),
        ("fixed", Capped(2)),
        (Capped(2), "fixed"),
    ],
)
def test_the_state_of_another_rule_is_refused(build, saved, loading):
    state = build([ones()], decay=saved).state_dict()
    with pytest.raises(ValueError, match="saved with the rule"):
        build([ones()], decay=loading).load_state_dict(state)


@pytest.mark.parametrize(
    "build",
    [
        torch.optim.AdamW,  # the reference
        partial(wdd.Adam, decay=Capped(2)),
        wdd.SGD,
        decayed_sgd,
        lambda params, **options: wdd.Combined([decayed_sgd(params, **options)]),
    ],
)
def test_state_dict_hooks_run_once_around_the_whole_of_saving_and_loading(build):
    saver, loader, calls = build([ones()], lr=0.25), build([ones()], lr=0.5), []
    plain = saver.state_dict()
    saver.register_state_dict_pre_hook(calls.append)
    saver.register_state_dict_post_hook(lambda _, state: {"outer": state})
    saver.register_state_dict_post_hook(lambda _, state: state.update(note=1), prepend=True)
    loader.register_load_state_dict_pre_hook(lambda _, state: state.pop("outer"))
    loader.register_load_state_dict_post_hook(lambda own: calls.append(own.param_groups[0]["lr"]))
    for _ in range(2):
        saved = saver.state_dict()
        loader.load_state_dict(saved)
        assert saved == {"outer": plain | {"note": 1}}
    assert calls == [saver, 0.25] * 2


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("adam_fixed", wdd.Adam),
        ("adam_scheduled", wdd.Adam),
        ("adam_cyclic", wdd.Adam),
        ("adam_power", partial(wdd.Adam, decay=wdd.PowerRule(1, 0.5))),
        ("sgd_independent", wdd.SGD),
    ],
)
def test_format_1_state_goes_on_as_it_did(name, build):
    """The file holds release 0.1's state and weights after 3 of these steps, and its weights after 12."""
    stored = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=True)[name]
    optimizer = build([weight := stored["weights"].requires_grad_()])
    optimizer.load_state_dict(stored["state"])
    for step in range(3, 12):
        optimizer.param_groups[0]["lr"], weight.grad = 0.01 / (1 + step), torch.arange(4.0) * (step + 1) / 100
        optimizer.step()
    torch.testing.assert_close(weight, stored["after_12_steps"], atol=2e-7, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        wdd.Adam,
        partial(wdd.Adam, decay="scheduled"),
        partial(wdd.Adam, cautious_decay=True, decay_toward="init"),
        partial(wdd.SGD, momentum=0.9, decay="fixed"),
        partial(wdd.SGD, momentum=0.9, decay="fixed", nesterov=True),
    ],
)
def test_an_overflow_skips_update_and_decay_without_a_wait(build, unscale_first):
    weights = [ones(3, dtype=torch.float32, device=device) for device in ("cuda", "cpu")]
    scaled, plain = (build([weight], lr=0.1, weight_decay=0.5) for weight in weights)
    scaler = torch.amp.GradScaler("cuda")
    for factor in (torch.inf, 1, torch.inf, -3, 2):
        weights[0].grad = scaler.scale(torch.full_like(weights[0], factor))
        torch.cuda.set_sync_debug_mode("error")
        try:
            if unscale_first:
                scaler.unscale_(scaled)
            scaler.step(scaled)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        scaler.update()
        if factor != torch.inf:
            weights[1].grad.fill_(factor)
            plain.step()
    torch.testing.assert_close(weights[0].cpu(), weights[1])


@pytest.mark.gpu
def test_lightning_still_clips_under_mixed_precision():
    weight = ones(dtype=torch.float32, device="cuda")
    weight.grad.fill_(5)
    MixedPrecision("16-mixed", "cuda").clip_gradients(wdd.Adam([weight]), clip_val=2)
    assert weight.grad.item() == pytest.approx(2)


@pytest.mark.gpu
def test_a_step_is_not_frozen_into_a_graph():
    optimizer = wdd.Adam([ones(dtype=torch.float32, device="cuda")], weight_decay=0.1, capturable=True)
    optimizer.step()
    with pytest.raises(ValueError, match="outside the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
