"""The logged values, against the equations and against what the weights really do."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import wdd
from tests.callbacks.project import Project, batches, fit, flat, using
from wdd.callbacks import NormMonitor, WeightDecayMonitor

LR, DECAY = 0.02, 0.3
SHRINKS = {
    "decoupled": lambda s: LR * s * DECAY,
    "fixed": lambda s: LR * DECAY,
    "absolute": lambda s: DECAY,
    "independent": lambda s: s * DECAY,
    "corrected": lambda s: LR * s * s * DECAY,
}


def falling(step):
    return 1 / (1 + step)


class NoGradient(Project):
    def loss(self, batch):
        return 0 * super().loss(batch)


@pytest.mark.parametrize("rule", SHRINKS)
def test_every_tag_of_a_rule(rule):
    module = Project(using(wdd.Adam, lr=LR, weight_decay=DECAY, decay=rule), schedule=falling)
    log = fit(module)
    rates, shrinks = [LR * falling(t) for t in range(8)], [SHRINKS[rule](falling(t)) for t in range(8)]
    factors = [d / lr for d, lr in zip(shrinks, rates, strict=True)]
    sizes = [weights.norm().item() for weights, _ in module.seen]
    expected = {
        "lr": rates,
        "decay/per_step": shrinks,
        "decay/effective": factors,
        "decay/kept": [math.prod(1 - d for d in shrinks[: t + 1]) for t in range(8)],
        "decay/timescale_steps": [1 / d for d in shrinks],
        "decay/timescale_epochs": [1 / d / 4 for d in shrinks],
        "grad_norm/loss": [grads.norm().item() for _, grads in module.seen],
        "grad_norm/regularized": [(g + factors[t] * w).norm().item() for t, (w, g) in enumerate(module.seen)],
        "weight_norm/total": sizes,
        "theorem1/bound": [abs(factors[t] - factors[t - 1]) * sizes[t] / 2 for t in range(1, 8)],
    }
    ends = [*(weights for weights, _ in module.seen[1:]), flat(module.parameters())]
    moves = zip(shrinks, module.seen, ends, strict=True)
    ratios = [(d * w.norm() / ((1 - d) * w - end).norm()).item() for d, (w, _), end in moves]
    assert log.curves.pop("decay/to_update") == pytest.approx(dict(enumerate(ratios)), rel=1e-4)
    assert log.curves.keys() == expected.keys()
    for tag, values in expected.items():
        assert log[tag] == pytest.approx(values, rel=1e-9, abs=1e-14), tag


@pytest.mark.parametrize("kind", [wdd.Adam, torch.optim.AdamW, torch.optim.SGD])
def test_kept_counts_the_steps_that_are_not_logged(kind):
    module = NoGradient(using(kind, lr=LR, weight_decay=DECAY), schedule=falling)
    monitor = WeightDecayMonitor()
    fit(module, monitors=[monitor], logger=False, log_every_n_steps=50, precision="64-true")
    kept = flat(module.parameters()).norm() / module.seen[0][0].norm()
    assert monitor.latest["decay/kept"] == pytest.approx(kept.item(), rel=1e-12)


def test_the_scheduled_rule_uses_this_steps_second_moment():
    module = Project(using(wdd.Adam, lr=LR, weight_decay=0.01, decay="scheduled"))
    log, moment, factors = fit(module), 0.0, []
    for t, (_, grads) in enumerate(module.seen):
        moment = 0.999 * moment + 0.001 * grads.square().mean().item()
        factors.append(0.01 / math.sqrt(moment / (1 - 0.999 ** (t + 1))))
    assert log["decay/effective"] == pytest.approx(factors, rel=1e-4)
    norms = [(g + factor * w).norm().item() for factor, (w, g) in zip(factors, module.seen, strict=True)]
    assert log["grad_norm/regularized"] == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize(("kind", "options"), [(wdd.Adam, {"decay": "l2"}), (torch.optim.Adam, {})])
def test_l2_has_a_factor_and_no_d(kind, options):
    log = fit(Project(using(kind, weight_decay=DECAY, **options)))
    assert [tag for tag in log.curves if tag.startswith("decay/")] == ["decay/effective"]
    assert set(log["decay/effective"]) == {DECAY}


def test_lr_is_the_one_that_the_step_used():
    module = Project(using(torch.optim.SGD, lr=LR), schedule=falling)
    log = fit(module, precision="64-true")
    moves = zip(module.seen, module.seen[1:], strict=False)
    assert log["lr"][:-1] == pytest.approx(
        [((w - new).norm() / g.norm()).item() for (w, g), (new, _) in moves]
    )


def test_an_infinite_factor_is_left_out():
    optimizer = using(wdd.Adam, lr=LR, weight_decay=DECAY, decay="fixed")
    log = fit(Project(optimizer, schedule=lambda step: float(step != 2)), max_epochs=1)
    assert list(log.curves["decay/effective"]) == list(log.curves["grad_norm/regularized"]) == [0, 1, 3]
    assert log["decay/per_step"] == pytest.approx([LR * DECAY] * 4)
    assert all(math.isfinite(value) for tag in log.curves for value in log[tag])


@pytest.mark.parametrize(
    ("schedule", "steps", "bounds"),
    [
        (None, [0, 4, 7, 9], []),
        (lambda step: 0.5 ** (step // 7), [0, 4, 7, 9], [7]),
        (lambda step: 1.0 if step < 2 else 0.1, [0, 2, 4, 7, 9], [2]),
        (falling, [0, 1, 4, 7, 9], [1, 4, 7, 9]),
    ],
)
def test_which_steps_are_logged(schedule, steps, bounds):
    log = fit(Project(using(torch.optim.AdamW), schedule=schedule), batches(7), log_every_n_steps=5)
    assert list(log.curves["decay/effective"]) == list(log.curves["grad_norm/regularized"]) == steps
    assert list(log.curves.get("theorem1/bound", [])) == bounds


@pytest.mark.parametrize(("epochs", "is_there"), [(2, True), (3, False)])
def test_latest_keeps_a_bound_for_its_epoch_only(epochs, is_there):
    monitor = NormMonitor(prefix="p")
    module = Project(using(torch.optim.AdamW), schedule=lambda step: 1.0 if step < 4 else 0.1)
    fit(module, monitors=[monitor], max_epochs=epochs)
    assert ("p/theorem1/bound" in monitor.latest) == is_there


@settings(max_examples=25)
@given(
    multipliers=st.lists(st.floats(1e-3, 1), min_size=4, max_size=4),
    decay=st.floats(1e-4, 0.9),
    rule=st.sampled_from(sorted(SHRINKS)),
    seed=st.integers(0, 1000),
)
def test_the_logged_bound_holds(multipliers, decay, rule, seed):
    torch.manual_seed(seed)
    optimizer = using(wdd.SGD, lr=0.1, weight_decay=decay, decay=rule)
    module = Project(optimizer, nn.Linear(4, 3), schedule=lambda step: multipliers[step % 4])
    log = fit(module, max_epochs=1)
    bounds = log.curves.get("theorem1/bound", {})
    assert list(bounds) == [t for t in (1, 2, 3) if 0.1 * multipliers[t] != 0.1 * multipliers[t - 1]]
    for step, bound in bounds.items():
        weights, grads = module.seen[step]
        under_previous_factor = (grads + log["decay/effective"][step - 1] * weights).norm().item()
        assert max(log["grad_norm/regularized"][step], under_previous_factor) >= bound * (1 - 1e-9)


def test_the_bound_is_tight_and_the_norm_survives_cancellation():
    class Balanced(Project):
        def loss(self, batch):  # ∇ℓ = −pull·θ
            return -self.pull * sum(param.square().sum() for param in self.parameters()) / 2

    optimizer = using(wdd.SGD, lr=0.1, weight_decay=1.0, decay="fixed")
    module = Balanced(optimizer, nn.Linear(300, 300), schedule=lambda step: 0.5**step)
    module.pull = 1.5  # halfway between the factors 1 and 2
    log = fit(module, max_steps=2)
    assert log["theorem1/bound"][0] == pytest.approx(log["grad_norm/regularized"][1], rel=1e-6)
    module = Balanced(optimizer, nn.Linear(300, 300))
    module.pull = 1 + 2**-14
    log = fit(module, max_steps=1)
    assert log["grad_norm/regularized"][0] == pytest.approx(2**-14 * log["weight_norm/total"][0], rel=1e-4)


def test_extreme_settings_do_not_end_the_run():
    annealed = Project(using(wdd.Adam, weight_decay=0.1, decay="fixed"), schedule=lambda step: 1e-200**step)
    assert fit(annealed, max_steps=2)["theorem1/bound"][0] > 1e150
    frictionless = Project(using(torch.optim.SGD, momentum=1.0, weight_decay=0.1))
    log = fit(frictionless, monitors=[NormMonitor(per_layer=True)], max_steps=1)
    assert not [tag for tag in log.curves if tag.endswith("angle_equilibrium")]


def test_groups():
    def grouped(network):
        first, _, last = network
        groups = [
            {"params": [first.weight], "weight_decay": 0.0, "name": "free"},
            {"params": [last.bias], "weight_decay": 0.5, "lr": 0.1},
            {"params": [first.bias, last.weight], "name": "rest"},
        ]
        return torch.optim.AdamW(groups, lr=LR, weight_decay=DECAY)

    module, monitors = Project(grouped), [WeightDecayMonitor("mine"), NormMonitor("mine_")]
    log = fit(module, monitors=monitors)
    assert log["mine/decay/kept"] == log["mine/decay/kept/rest"]
    assert [log[f"mine/decay/effective/{name}"][0] for name in ("free", "group1", "rest")] == [0, 0.5, DECAY]
    assert (log["mine/lr"][0], log["mine/lr/group1"][0]) == (LR, 0.1)
    weights, grads = module.seen[-1]
    factors = torch.tensor([0] * 24 + [0.5] + [DECAY] * 12)
    assert log["mine_grad_norm/regularized"][-1] == pytest.approx((grads + factors * weights).norm().item())
    assert monitors[0].latest | monitors[1].latest == {tag: log[tag][-1] for tag in log.curves}


def test_per_layer_values():
    module = Project(using(torch.optim.AdamW, lr=1e-5, weight_decay=DECAY))
    log = fit(module, monitors=[NormMonitor(per_layer=True)])
    (old, grad), (new, _) = ((weights[:24], grads[:24]) for weights, grads in module.seen[2:4])
    expected = {
        "weight_norm": old.norm(),
        "grad_norm": grad.norm(),
        "grad_to_weight": grad.norm() / old.norm(),
        "relative_update": (new - old).norm() / old.norm(),
        "angle": (new / new.norm() - old / old.norm()).norm(),
        "angle_equilibrium": math.sqrt(2 * 1e-5 * DECAY * 0.1 / 1.9),
    }
    for quantity, value in expected.items():
        assert log[f"layers/network.0.weight/{quantity}"][2] == pytest.approx(float(value), rel=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [
        using(torch.optim.AdamW, lr=0.02, betas=(0.5, 0.9), weight_decay=0.5),
        using(torch.optim.SGD, lr=0.5, momentum=0.5, weight_decay=0.01),
        using(wdd.SGD, lr=0.5, momentum=0.5, weight_decay=0.02, decay="decoupled"),
    ],
)
def test_a_scale_invariant_layer_settles_at_the_predicted_angle(optimizer):
    class RandomWalk(Project):
        def loss(self, batch):
            weight = self.network.weight
            return (weight / weight.norm() * torch.randn_like(weight)).sum()

    module = RandomWalk(optimizer, nn.Linear(30, 30, bias=False))
    log = fit(module, batches(300), [NormMonitor(per_layer=True)], max_epochs=1, log_every_n_steps=100)
    angle, predicted = (log[f"layers/network.weight/{tag}"][-1] for tag in ("angle", "angle_equilibrium"))
    assert angle == pytest.approx(predicted, rel=0.1)
