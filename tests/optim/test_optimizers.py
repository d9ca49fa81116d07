import copy
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdd
from tests.optim.reference import DEVICES, DIRECT, SHRINK, adam_direction, sgd_direction, train, transcription
from wdd.optim.shrink import settle


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("rules", [*((rule, rule) for rule in SHRINK), ("scheduled", "l2"), ("fixed", "l2")])
def test_adam_follows_each_equation(rules, amsgrad, device):
    expected = transcription(rules, adam_direction(amsgrad))
    for dtype, tolerance in ((torch.float64, 1e-12 if device == "cpu" else 1e-7), (torch.float32, 3e-6)):
        weights = train(wdd.Adam, rules, dtype, device, betas=(0.8, 0.9), eps=1e-6, amsgrad=amsgrad)
        np.testing.assert_allclose(weights, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("momentum", "nesterov"), [(0.0, False), (0.9, False), (0.9, True)])
@pytest.mark.parametrize("rule", ["l2", *DIRECT])
def test_sgd_follows_each_equation(rule, momentum, nesterov, device):
    weights = train(wdd.SGD, (rule, rule), device=device, momentum=momentum, nesterov=nesterov)
    expected = transcription((rule, rule), sgd_direction(momentum, nesterov))
    np.testing.assert_allclose(weights, expected, atol=1e-12 if device == "cpu" else 1e-6, rtol=0)


@pytest.mark.parametrize(
    ("ours", "rule", "theirs", "options"),
    [
        (wdd.Adam, "l2", torch.optim.Adam, {}),
        (wdd.Adam, "decoupled", torch.optim.AdamW, {"amsgrad": True}),
        (wdd.SGD, "l2", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (wdd.SGD, "decoupled", torch.optim.SGD, {}),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.float64, 1e-12),
        (torch.float32, 2e-6),
        (torch.complex64, 2e-6),
        (torch.float16, 2e-2),
        (torch.bfloat16, 0.1),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_matches_torch(ours, rule, theirs, options, dtype, tolerance):
    weights = train(ours, dtype=dtype, decay=rule, **options)
    reference = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    np.testing.assert_allclose(weights, train(theirs, dtype=reference, **options), atol=tolerance, rtol=0)


@pytest.mark.parametrize("optimizer_class", [wdd.Adam, wdd.SGD])
@pytest.mark.parametrize("size", [16 * 3 + 5, 1000])
def test_16_bit_weights_move_in_every_element(optimizer_class, size):
    weight = torch.ones(size, dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer_class([weight], lr=0.25).step()
    assert weight.tolist() == [0.75] * size


@pytest.mark.parametrize("optimizer_class", [wdd.Adam, wdd.SGD])
def test_decay_below_float32_rounding_is_applied(optimizer_class):
    start = torch.linspace(1, 2, 257)  # every position between two powers of two
    weight = start.clone().requires_grad_()
    weight.grad = torch.zeros_like(weight)
    optimizer = optimizer_class([weight], lr=1e-3, weight_decay=2.5e-5, decay="decoupled")
    assert np.float32(1 - 2.5e-8) == 1
    for _ in range(20_000):
        optimizer.step()
    realised = 1 - weight.detach().double() / start
    np.testing.assert_allclose(realised, 1 - (1 - 2.5e-8) ** 20_000, rtol=0.02)


def test_bfloat16_weights_get_the_decay_that_torch_loses():
    weights = [torch.linspace(1, 2, 129).bfloat16().requires_grad_() for _ in range(2)]
    for weight, optimizer_class in zip(weights, (wdd.Adam, torch.optim.AdamW), strict=True):
        weight.grad = torch.zeros_like(weight)
        optimizer = optimizer_class([weight], lr=1e-3, weight_decay=0.5)
        for _ in range(2000):
            optimizer.step()
    assert weights[0].float().mean().item() == pytest.approx(1.5 * (1 - 5e-4) ** 2000, rel=0.03)
    assert weights[1].float().mean().item() == 1.5


@given(st.lists(st.floats(-10, -0.1).map(lambda exponent: 10**exponent), min_size=1, max_size=50))
def test_what_is_paid_and_owed_is_what_was_asked(shrinks):
    owed, kept = 0.0, 1.0
    for shrink in shrinks:
        paid, owed = settle(owed, shrink, torch.float32)
        assert float(np.float32(1 - paid)) == 1 - paid
        assert abs(owed) < 4e-6
        kept *= 1 - paid
    assert kept * (1 - owed) == pytest.approx(math.prod(1 - shrink for shrink in shrinks), rel=1e-12)


@given(st.floats(-3e-6, 3e-6), st.floats(0, 0.5))
def test_settling_on_a_device_is_settling_on_the_host(owed, shrink):
    on_device = settle(owed, torch.tensor(shrink, dtype=torch.float64), torch.float32)
    assert [value.item() for value in on_device] == list(settle(owed, shrink, torch.float32))


def stepped(param, grad, optimizer_class, **options):
    optimizer = optimizer_class([param], lr=0.1, weight_decay=0.1, **options)
    for _ in range(3):
        param.grad = grad
        optimizer.step()
    return param.detach()


@pytest.mark.parametrize(("optimizer_class", "options"), [(wdd.Adam, {}), (wdd.SGD, {"momentum": 0.9})])
@pytest.mark.parametrize("layout", ["channels_last", "transposed", "with_gaps", "sparse_gradient"])
def test_layout_does_not_change_the_update(optimizer_class, options, layout):
    weight, grad = torch.randn(2, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    param = {
        "channels_last": weight.contiguous(memory_format=torch.channels_last),
        "transposed": weight.transpose(0, 3).contiguous().transpose(0, 3),
        "with_gaps": weight.repeat_interleave(2, dim=3)[..., ::2],
        "sparse_gradient": weight.clone(),
    }[layout]
    result = stepped(
        param, grad.to_sparse() if layout == "sparse_gradient" else grad, optimizer_class, **options
    )
    torch.testing.assert_close(result, stepped(weight.clone(), grad, optimizer_class, **options))


def test_sgd_on_tensors_too_large_for_one_pass_through_the_cache():
    weights = [torch.ones(size, requires_grad=True) for size in (2**19, 3, 2**19, 2**19)]
    optimizer = wdd.SGD(weights, lr=0.125, momentum=0.5, weight_decay=0.5, decay="absolute")
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.step()
    assert torch.cat(weights).unique().tolist() == [(0.5 - 0.125) * 0.5 - 0.125 * 1.5]


def test_scheduled_reads_the_true_moments_after_steps_under_another_rule():
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    optimizer = wdd.Adam([weight], weight_decay=0.1)
    for step, rule in enumerate(["scheduled", "decoupled", "scheduled", "scheduled"], start=1):
        optimizer.param_groups[0]["decay"], weight.grad = rule, torch.full_like(weight, step)
        optimizer.step()
    mean = optimizer.state[weight]["exp_avg_sq"].mean().item() / (1 - 0.999**4)
    assert optimizer.last_steps[0].second_moment == pytest.approx(mean, rel=1e-12)


def test_the_closure_sees_the_weights_before_their_decay():
    weight = torch.tensor([2.0], requires_grad=True)

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    assert wdd.SGD([weight], lr=0.125, weight_decay=0.5, decay="absolute").step(closure) == 4
    assert weight.item() == 2 - 0.5 * 2 - 0.125 * 4


def test_a_parameter_without_a_gradient_is_skipped():
    used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    used.grad = torch.zeros(2)
    wdd.Adam([used, unused], weight_decay=0.5, decay="absolute").step()
    assert (used.tolist(), unused.tolist()) == ([0.5, 0.5], [1, 1])


def test_the_peak_is_a_schedulers_max_lr():
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    optimizer = wdd.SGD([weight], lr=1e-3, weight_decay=0.1, decay="fixed")
    torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.5, total_steps=10)
    optimizer.step()
    assert weight.item() == pytest.approx(0.95, abs=1e-15)


class Halved(wdd.Rule):
    def per_step(self, step):
        return step.weight_decay * step.peak_lr / 2


@pytest.mark.parametrize("decay", ["fixed", "scheduled", Halved(), wdd.PowerRule(1, 3)])
def test_state_resumes_exactly_and_loads_with_weights_only(decay):
    def advance(optimizer, steps):
        for step in steps:
            optimizer.param_groups[0]["lr"] = 1e-2 / (1 + step)
            optimizer.param_groups[0]["params"][0].grad = torch.full((4,), 1e-2 * (step + 1))
            optimizer.step()

    weight = torch.ones(4, requires_grad=True)
    first = wdd.Adam([weight], lr=1e-2, weight_decay=1e-5, decay=decay)
    advance(first, range(5))
    torch.save(first.state_dict(), file := io.BytesIO())
    second = wdd.Adam([resumed := copy.deepcopy(weight)], lr=123e-4, decay=decay)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    advance(first, range(5, 200))
    advance(second, range(5, 200))
    assert torch.equal(weight, resumed)


def test_takes_over_from_torchs_state():
    weights = [torch.ones(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    weights[0].grad = weights[1].grad = torch.tensor([1.0, -2.0, 3.0], dtype=torch.float64)
    theirs = torch.optim.AdamW(weights[:1], lr=0.1, weight_decay=0.2)
    theirs.step()
    weights[1].data.copy_(weights[0])
    ours = wdd.Adam(weights[1:])
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    theirs.step()
    ours.step()
    torch.testing.assert_close(*weights)


def test_torchs_weight_decay_is_not_taken_for_another_rules():
    weights = [torch.ones(1, requires_grad=True)]
    ours = wdd.Adam(weights, weight_decay=1e-5, decay="independent")
    ours.load_state_dict(torch.optim.AdamW(weights, weight_decay=1e-2).state_dict())
    assert (ours.param_groups[0]["decay"], ours.param_groups[0]["weight_decay"]) == ("independent", 1e-5)
    with pytest.raises(ValueError, match="dampening"):
        wdd.SGD(weights).load_state_dict(torch.optim.SGD(weights, momentum=0.9, dampening=0.5).state_dict())


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [
        (wdd.Adam, {"weight_decay": 1.0, "decay": "absolute"}, "d = 1"),
        (wdd.SGD, {"lr": 0.5, "weight_decay": 4, "decay": "decoupled"}, "d = 2"),
        (wdd.Adam, {"weight_decay": -1}, "weight_decay must be at least 0"),
        (wdd.Adam, {"weight_decay": math.nan}, "weight_decay must"),
        (wdd.Adam, {"weight_decay": None}, "weight_decay must"),
        (wdd.Adam, {"lr": math.inf}, "lr must"),
        (wdd.Adam, {"betas": (0.9, 1.0)}, "betas must be at least 0 and under 1"),
        (wdd.Adam, {"decay": "decoupeld"}, "one of l2, decoupled"),
        (wdd.SGD, {"decay": "scheduled"}, "needs Adam"),
        (wdd.SGD, {"nesterov": True}, "momentum"),
    ],
)
def test_bad_settings_are_refused(optimizer_class, options, message):
    with pytest.raises(ValueError, match=message):
        optimizer_class([torch.ones(1, requires_grad=True)], **options)


@pytest.mark.parametrize("decay", ["decoupled", "scheduled"])
def test_a_step_that_would_erase_the_weights_is_refused_before_any_moves(decay):
    weights = [torch.ones(1, requires_grad=True) for _ in range(2)]
    optimizer = wdd.Adam(
        [{"params": weights[:1], "decay": "l2"}, {"params": weights[1:]}], weight_decay=1, decay=decay
    )
    optimizer.param_groups[1]["lr"] = 2.0
    for weight in weights:
        weight.grad = torch.ones(1)
    with pytest.raises(ValueError, match="d < 1"):
        optimizer.step()
    assert [weight.item() for weight in weights] == [1, 1]
