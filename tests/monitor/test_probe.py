import copy
import inspect
import random

import numpy as np
import pytest
import pytorch_optimizer as pypi
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdd
from tests.monitor.homemade import shrinking
from wdd.decay.rules import Step
from wdd.monitor import reading
from wdd.monitor.probe import loses_small_decay
from wdd.monitor.products import inner_products
from wdd.monitor.reading import DecayReader

LR, DECAY = 3e-3, 0.2
SHRINKS, L2, NONE, UNKNOWN = (LR * DECAY, DECAY), (None, DECAY), (0, 0), (None, None)
TORCH = {
    "ASGD": (LR * (DECAY + 1e-4), DECAY + 1e-4),  # with a second decay of its own, lambd
    "Adadelta": L2,
    "Adafactor": SHRINKS,
    "Adagrad": L2,
    "Adam": L2,
    "AdamW": SHRINKS,
    "Adamax": L2,
    "LBFGS": NONE,
    "Muon": SHRINKS,
    "NAdam": L2,
    "RAdam": L2,
    "RMSprop": L2,
    "Rprop": NONE,
    "SGD": SHRINKS,  # without momentum, L2 is a shrink of lr·λ
    "SparseAdam": NONE,
}


def build(kind, dtype=torch.float32, **options):
    weight = torch.nn.Parameter(torch.ones(3, 5, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    if kind is torch.optim.SparseAdam:
        weight.grad = weight.grad.to_sparse()
    if "weight_decay" in inspect.signature(kind).parameters:
        options.setdefault("weight_decay", DECAY)
    return kind([weight], **{"lr": LR} | options)


def decays(reader):
    """What the reader says of a step, which is not taken."""
    prepared = reader.prepare()
    return reader.settle(
        prepared, [each._replace(active=True) for each in reader.read(prepared, stepped=False)]
    )


def read(optimizer_or_reader):
    is_reader = isinstance(optimizer_or_reader, DecayReader)
    (decay,) = decays(optimizer_or_reader if is_reader else DecayReader(optimizer_or_reader))
    return decay.per_step, decay.effective


def close_to(values):
    return tuple(value and pytest.approx(value, rel=1e-7, abs=0) for value in values)


@pytest.mark.parametrize(
    "name", [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
)
def test_every_torch_optimizer(name):
    assert read(build(getattr(torch.optim, name))) == close_to(TORCH[name])


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, L2),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}, L2),
        (torch.optim.Adam, {"decoupled_weight_decay": True}, SHRINKS),
        (torch.optim.RAdam, {"decoupled_weight_decay": True}, SHRINKS),
        (torch.optim.NAdam, {"decoupled_weight_decay": True}, SHRINKS),
        (torch.optim.AdamW, {"fused": True, "amsgrad": True}, SHRINKS),
        (torch.optim.AdamW, {"capturable": True, "lr": torch.tensor(0.5)}, (0.5 * DECAY, DECAY)),
        (torch.optim.AdamW, {"lr": 0.0}, (0, DECAY)),
        (torch.optim.AdamW, {"lr": 1e-7, "weight_decay": 1e-9}, (1e-16, 1e-9)),
        (torch.optim.ASGD, {"lambd": 0.0}, L2),
        (pypi.Lion, {}, SHRINKS),
        (pypi.Lion, {"weight_decouple": False}, L2),
        (pypi.Lion, {"fixed_decay": True}, (DECAY, DECAY / LR)),
        (pypi.AdaBelief, {}, SHRINKS),
        (pypi.SOAP, {}, NONE),  # its first step only gathers statistics
        (pypi.MADGRAD, {}, L2),
        (pypi.Adan, {}, (1 - 1 / (1 + LR * DECAY), DECAY / (1 + LR * DECAY))),
        (pypi.AdamP, {}, UNKNOWN),
        (pypi.AdamP, {"weight_decay": 0.0}, NONE),
        (pypi.AdamS, {}, UNKNOWN),
        (pypi.LARS, {}, UNKNOWN),
        (pypi.Prodigy, {}, (1e-6 * LR * DECAY, 1e-6 * DECAY)),  # scaled by its first step size, 1e-6
        (pypi.SPlus, {}, UNKNOWN),  # depends on the weight's shape
        (wdd.SGD, {}, SHRINKS),
        (wdd.SGD, {"momentum": 0.9}, L2),
    ],
)
def test_options_and_other_libraries(kind, options, expected):
    assert read(build(kind, **options)) == close_to(expected)


@pytest.mark.parametrize(
    "share",
    [
        lambda _, group, weight: group["weight_decay"] * group["lr"] * weight.norm() / weight.grad.norm(),
        lambda _, group, weight: group["weight_decay"] * group["lr"] * (weight * weight.grad > 0),
        lambda _, group, weight: group["weight_decay"] * group["lr"] * random.random(),
        lambda *_: 1 / 0,
    ],
    ids=["trust ratio", "cautious", "random", "raises"],
)
def test_a_decay_that_is_no_single_share_is_undetermined(share):
    assert read(build(shrinking(share))) == UNKNOWN


def test_a_subclass_is_read_by_what_it_does():
    class ComposerStyle(torch.optim.AdamW):
        def __init__(self, params, lr, weight_decay):
            super().__init__(params, lr=lr, weight_decay=weight_decay)
            self.param_groups[0]["initial_lr"] = lr

        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for weight in group["params"]:
                    weight.mul_(1 - group["weight_decay"] * group["lr"] / group["initial_lr"])

    optimizer = build(ComposerStyle)
    optimizer.param_groups[0]["lr"] = LR / 4
    assert read(optimizer) == pytest.approx((DECAY / 4, DECAY / LR))


def test_a_constructor_that_takes_a_model():
    class FromModel(torch.optim.AdamW):
        def __init__(self, model, config):
            super().__init__(model.parameters(), **config)

    assert read(FromModel(torch.nn.Linear(2, 2), {"lr": LR, "weight_decay": DECAY})) == pytest.approx(SHRINKS)


def test_an_argument_that_cannot_be_copied_is_not_replaced_by_its_default():
    class Warped(shrinking(lambda self, group, _: (self.warp or abs)(group["weight_decay"]))):
        def __init__(self, params, lr, weight_decay, warp=None):
            super().__init__(params, lr, weight_decay)
            self.warp = warp

    assert read(build(Warped, warp=lambda decay: decay / 2)) == UNKNOWN


def test_a_changed_attribute_or_group_key_is_followed():
    kind = shrinking(lambda self, group, _: group["weight_decay"] * group["boost"] * (1 if self.raw else 0.5))
    optimizer = build(kind)
    optimizer.raw, optimizer.param_groups[0]["boost"] = True, 1.0
    reader = DecayReader(optimizer)
    assert read(reader)[0] == pytest.approx(DECAY)
    optimizer.raw = False
    assert read(reader)[0] == pytest.approx(DECAY / 2)
    optimizer.param_groups[0]["boost"] = 3.0
    assert read(reader)[0] == pytest.approx(DECAY * 1.5)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, pypi.Lion, pypi.Adan])
def test_lr_and_decay_are_followed_as_the_optimizer_applies_them(kind):
    optimizer = build(kind, torch.float64)
    reader, (group,) = DecayReader(optimizer), optimizer.param_groups
    (weight,) = group["params"]
    for group["lr"], group["weight_decay"] in [(0.0, 0.1), (0.1, 0.1), (1e-3, 0.1), (1e-3, 0.0), (0.5, 0.7)]:
        weight.grad, before = torch.zeros_like(weight), weight[0, 0].item()
        shrink, _ = read(reader)
        optimizer.step()
        assert shrink == pytest.approx(1 - weight[0, 0].item() / before, abs=1e-14)


@pytest.fixture
def probes(monkeypatch):
    calls, probe = [], reading.probe
    monkeypatch.setattr(reading, "probe", lambda *args: calls.append(args) or probe(*args))
    return calls


def test_groups_that_are_alike_share_a_probe(probes):
    groups = [
        {"params": [torch.ones(2, requires_grad=True)], "name": str(i), "decoupled_weight_decay": i == 7}
        for i in range(20)
    ]
    found = decays(DecayReader(torch.optim.Adam(groups, weight_decay=DECAY)))
    assert [i for i, decay in enumerate(found) if decay.per_step] == [7]
    assert len(probes) == 2


@pytest.mark.parametrize("kind", [torch.optim.AdamW, pypi.ScheduleFreeSGD, pypi.Prodigy])
def test_a_schedule_needs_one_probe(kind, probes):
    optimizer = build(kind)
    getattr(optimizer, "train", lambda: None)()
    scheduler, reader = torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, 20), DecayReader(optimizer)
    for _ in range(10):
        decays(reader)
        optimizer.step()
        scheduler.step()
    assert len(probes) == 1


def test_twins_leave_the_random_numbers_alone():
    def noisy(*_):
        return 0 * (random.random() + np.random.random() + torch.rand(()).item())

    def snapshot():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = snapshot()
    assert read(build(shrinking(noisy))) == NONE
    assert snapshot() == before


@pytest.mark.parametrize("wrap", [lambda inner: inner, pypi.Lookahead])
def test_the_original_is_never_stepped(wrap):
    inner = build(torch.optim.AdamW)
    torch.optim.lr_scheduler.StepLR(inner, 1)  # which binds a `step` of its own to the instance
    inner.step()
    weight = inner.param_groups[0]["params"][0]
    before = copy.deepcopy((weight, inner.state[weight]))
    read(wrap(inner))
    torch.testing.assert_close((weight, inner.state[weight]), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "dtype", "lost"),
    [
        (torch.optim.AdamW, torch.float32, True),
        (torch.optim.AdamW, torch.bfloat16, True),
        (torch.optim.SGD, torch.float32, False),  # adds λθ to the gradient, before the one rounding
    ],
)
def test_small_decay_lost_to_rounding(kind, dtype, lost):
    optimizer = build(kind, dtype)
    shrink = 1e-3 * 1e-5
    assert (
        loses_small_decay(optimizer, optimizer.param_groups[0], dtype, Step(1e-5, 1e-3, 1e-3), shrink) == lost
    )


@given(
    sizes=st.lists(st.sampled_from([0, 1, 7, 300, 2**14 + 1]), max_size=5),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.complex64]),
    layout=st.sampled_from(["plain", "channels_last", "transposed", "sparse", "none"]),
)
def test_inner_products_match_numpy(sizes, dtype, layout):
    torch.manual_seed(0)
    dense = [(100 * torch.randn(2, size, 2, 2, 2, dtype=dtype)).unbind() for size in sizes]
    for _, b in dense:
        b[:: 1 if layout == "none" else 2] = 0
    arrange = {
        "plain": lambda a, b: (a, b),
        "channels_last": lambda a, b: (a.contiguous(memory_format=torch.channels_last), b),
        "transposed": lambda a, b: (a, b.mT.contiguous().mT),
        "sparse": lambda a, b: (a, b.to_sparse(1)),
        "none": lambda a, b: (a, None),
    }[layout]
    arrays = [[t.to(torch.complex128).numpy() for t in pair] for pair in dense]
    expected = [sum(np.vdot(pair[i], pair[j]).real for pair in arrays) for i, j in [(0, 0), (0, 1), (1, 1)]]
    found = inner_products([arrange(*pair) for pair in dense], torch.device("cpu"))
    assert found.tolist() == pytest.approx(expected, rel=1e-10)
