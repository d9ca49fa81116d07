"""Cautious decay, decay toward the initial weights, and rules that read the time, on every optimizer."""

from functools import partial

import numpy as np
import pytest
import timm.optim
import torch
from pytorch_optimizer import Lion

import wdd
from tests.optim.reference import (
    DEVICES,
    DIRECT,
    adam_direction,
    around,
    decayed_sgd,
    lion_direction,
    ones,
    sgd_direction,
    through_a_file,
    train,
    transcription,
)

ADAM = {"betas": (0.8, 0.9), "eps": 1e-6}
OPTIMIZERS = {
    "Adam": (partial(wdd.Adam, **ADAM), partial(adam_direction, False)),
    "SGD": (wdd.SGD, partial(sgd_direction, 0, False)),
    "SGD with momentum": (partial(wdd.SGD, momentum=0.9), partial(sgd_direction, 0.9, False)),
    "Nesterov": (partial(wdd.SGD, momentum=0.9, nesterov=True), partial(sgd_direction, 0.9, True)),
    "Decayed Adam": (around(torch.optim.Adam, **ADAM), partial(adam_direction, False)),
    "Decayed AdamW": (around(torch.optim.AdamW, fused=True, **ADAM), partial(adam_direction, False)),
    "Decayed SGD": (around(torch.optim.SGD), partial(sgd_direction, 0, False)),
    "Decayed Lion": (around(Lion), lion_direction),
    "Decayed timm Lion": (around(timm.optim.Lion, corrected_weight_decay=True), lion_direction),
}
OPTIONS = [
    {},
    {"cautious_decay": True},
    {"decay_toward": "init"},
    {"cautious_decay": True, "decay_toward": "init"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_option_follows_the_equation_under_each_rule(name, options):
    build, direction = OPTIMIZERS[name]
    pairs = [*zip(DIRECT, reversed(DIRECT), strict=True)]
    pairs += [] if "cautious_decay" in options else [("l2", "fixed")]
    pairs += [("scheduled", "fixed" if "cautious_decay" in options else "l2")] if name == "Adam" else []
    for rules in pairs:
        expected = transcription(rules, direction(), sees_u_at_lr_0="Decayed" not in name, **options)
        np.testing.assert_allclose(train(build, rules, **options), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "rule"),
    [("Adam", "scheduled"), ("Adam", "fixed"), ("Nesterov", "fixed"), ("Decayed SGD", "corrected")],
)
def test_both_options_in_float32(name, rule, device):
    build, direction = OPTIMIZERS[name]
    weights = train(build, (rule, rule), torch.float32, device, **OPTIONS[-1])
    np.testing.assert_allclose(
        weights, transcription((rule, rule), direction(), **OPTIONS[-1]), atol=3e-6, rtol=0
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_option_resumes_bit_for_bit(name, options):
    for dtype in (torch.float32, torch.bfloat16):  # in bfloat16, decay is still owed when the state is saved
        run = partial(train, OPTIMIZERS[name][0], ("fixed", "corrected"), dtype, **options)
        np.testing.assert_array_equal(run(resume_at=3), run())


def test_cautious_decay_in_parts_that_fit_the_cache():
    weights = [ones(size, dtype=torch.float32) for size in (2, 2**19 + 2, 2, 2, 2**18, 2**19)]
    for weight in weights:
        weight.grad[::2], weight.grad[1::2] = 1, -1
    wdd.Adam(weights, lr=0.125, eps=0, weight_decay=0.5, decay="absolute", cautious_decay=True).step()
    pairs = torch.cat(weights).detach().view(-1, 2)
    torch.testing.assert_close(pairs, torch.tensor([0.375, 1.125]).expand_as(pairs))


@pytest.mark.parametrize("build", [wdd.SGD, decayed_sgd])
def test_the_mask_sees_an_update_that_is_too_small_to_move_the_weights(build):
    weight = ones(2, dtype=torch.bfloat16)
    weight.grad[0], weight.grad[1] = 1, -1
    build([weight], lr=1e-4, weight_decay=0.5, decay="absolute", cautious_decay=True).step()
    assert weight.tolist() == [0.5, 1]


def test_the_mask_holds_for_float16_values_whose_product_underflows():
    weight = torch.full((2,), 2**-13, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.tensor([2**-13, -(2**-13)], dtype=torch.float16)
    wdd.SGD([weight], lr=0, weight_decay=0.5, decay="absolute", cautious_decay=True).step()
    assert weight.tolist() == [2**-14, 2**-13]


@pytest.mark.parametrize("build", [wdd.Adam, decayed_sgd])
def test_the_initial_weights_are_those_at_the_first_step_even_without_decay(build):
    weight = ones()
    optimizer = build([weight], weight_decay=0, decay="absolute", decay_toward="init")
    weight.data.fill_(3)  # as loading pretrained weights would
    optimizer.step()
    weight.data.fill_(5)
    optimizer.param_groups[0]["weight_decay"] = 0.5
    optimizer.step()
    assert (weight.item(), optimizer.anchor(weight).item()) == (4, 3)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("build", [wdd.Adam, decayed_sgd])
def test_small_decay_is_carried_under_each_option(build, options):
    weight = ones(33, dtype=torch.bfloat16)
    optimizer = build([weight], weight_decay=1e-3, decay="absolute", **options)
    optimizer.step()
    weight.data.copy_(torch.linspace(3, 5, 33))
    for _ in range(400):
        optimizer.step()
    anchor = "decay_toward" in options
    assert weight.float().mean().item() == pytest.approx(anchor + (4 - anchor) * 0.999**400, rel=0.02)


@pytest.mark.parametrize(("dtype", "distance"), [(torch.float32, 2**-16), (torch.bfloat16, 2**-4)])
@pytest.mark.parametrize("cautious", [False, True])
@pytest.mark.parametrize("build", [wdd.Adam, decayed_sgd])
def test_decay_is_not_lost_to_rounding_near_the_initial_weights(build, cautious, dtype, distance):
    weight = ones(dtype=dtype)
    optimizer = build(
        [weight], weight_decay=3e-3, decay="absolute", decay_toward="init", cautious_decay=cautious
    )
    optimizer.step()
    weight.data.add_(distance)
    for _ in range(231):  # which halves the distance, each time by less than the weight's last digit
        optimizer.step()
    assert weight.item() == 1 + distance / 2


class Fading(wdd.Rule):
    def per_step(self, step):
        return step.weight_decay * (1 - step.progress) * (step.index % 2 == 0)


@pytest.mark.parametrize("build", [wdd.Adam, wdd.SGD, decayed_sgd])
def test_a_rule_reads_the_index_and_the_progress_across_a_resume_and_a_new_group(build):
    weight, late = ones(), ones()
    first, second = (build([weight], weight_decay=0.5, decay=Fading(), total_steps=8) for _ in range(2))
    for _ in range(3):
        first.step()
    second.load_state_dict(through_a_file(first.state_dict()))
    second.add_param_group({"params": [late]})
    second.step()
    second.step()
    assert [(step.index, step.progress) for step in second.last_steps] == [(4, 0.5), (4, 0.5)]
    assert (weight.item(), late.item()) == pytest.approx((0.5 * 0.625 * 0.75, 0.75))


@pytest.mark.parametrize("build", [wdd.Adam, wdd.SGD, decayed_sgd])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": Fading()}, "pass total_steps="),
        ({"total_steps": 0}, "total_steps must"),
        ({"total_steps": 2.5}, "total_steps must"),
        ({"peak_lr": -1}, "peak_lr must"),
        ({"decay": "l2", "cautious_decay": True}, "cautious_decay"),
        ({"decay": "fixed", "cautious_decay": "no"}, "true or false"),
        ({"decay_toward": "start"}, "zero or init"),
    ],
)
def test_bad_options_are_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        build([ones()], weight_decay=0.1, **options).step()
