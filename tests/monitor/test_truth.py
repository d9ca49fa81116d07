"""A logged decay is what the weights really did, or it is absent and a finding says why."""

import math
import random
from functools import partial

import optimi
import pytest
import pytorch_optimizer as pypi
import timm.optim
import torch

import wdd
from tests.monitor import zoo
from tests.monitor.homemade import descent
from tests.monitor.loops import Curves, no_gradient, noise, run, take_steps, weights

AdamW = torch.optim.AdamW


def kept_by_weights(optimizer, steps, **options):
    """The curves, and the share of its size that the first weight really kept under zero gradients."""
    weight = optimizer.param_groups[0]["params"][0]
    size = weight.norm().item()
    return run(optimizer, steps, gradient=no_gradient, **options), weight.norm().item() / size


def decay_tags(curves, since=0):
    return {tag for tag, curve in curves.items() if tag.startswith("decay/") and max(curve) >= since}


@pytest.mark.filterwarnings("ignore")
def test_every_optimizer_of_four_libraries(capsys):
    start = torch.randn(6, 8, generator=torch.Generator().manual_seed(5))
    wrong, shrinking, numbered, tried = [], [], [], 0
    for name, build in zoo.builders().items():
        try:
            path = zoo.train(build, start)
        except Exception:  # it needs a model, second derivatives, sparse gradients or several ranks
            continue
        tried += 1
        shares, is_even = zoo.truth(build, start, path)
        watched = zoo.train(build, start, partial(wdd.watch, log=(curves := Curves()), every=1))
        assert watched.numpy().tobytes() == path.numpy().tobytes(), name
        assert len(curves["weight_norm/total"]) == zoo.STEPS, name
        # An update that grows with the weights, as Adafactor's does, moves the share by a little.
        allowed = 2e-4 if is_even else 1e-2
        wrong += [name for step, kept in curves["decay/kept"].items() if abs(kept - shares[step]) > allowed][
            :1
        ]
        has_number, printed = len(curves["decay/kept"]) == zoo.STEPS, capsys.readouterr().out
        wrong += [name for alarm in ("without this monitor", "Something besides") if alarm in printed]
        assert has_number or "decay/effective" in curves or "wdd, step" in printed, name
        if is_even and shares[-1] < 1 - 1e-5:
            shrinking.append(name)
            numbered += [name] * has_number
    assert wrong == []
    print(f"{tried} tried; {len(numbered)} of the {len(shrinking)} that shrink evenly get a number")
    print("Without one:", *sorted(set(shrinking) - set(numbered)))
    assert tried > 190 and len(numbered) >= 0.9 * len(shrinking)


@pytest.mark.parametrize(
    "build", [partial(timm.optim.MADGRAD, decoupled_decay=True), partial(pypi.MADGRAD, weight_decouple=True)]
)
def test_dual_averaging_undoes_the_shrink(build):
    curves, kept = kept_by_weights(build(weights(), lr=0.01, weight_decay=0.1), 1000, every=500)
    assert curves["decay/kept"][999] == pytest.approx(kept, rel=1e-5) == pytest.approx(0.99, abs=0.002)


def test_prodigys_tiny_first_steps_are_no_fault(capsys):
    curves = run(pypi.Prodigy(weights(), weight_decay=0.01), 5)
    assert len(curves["decay/kept"]) == 5 and capsys.readouterr().out == ""


def test_optimi():
    curves = run(optimi.AdamW(weights(), lr=0.1, weight_decay=0.1), 10)
    assert list(curves["decay/kept"].values()) == pytest.approx([0.99**t for t in range(1, 11)])


def test_watching_optimi_from_its_second_step():
    optimizer = optimi.AdamW(weights(), lr=0.1, weight_decay=0.1)
    take_steps(optimizer, range(1))
    assert run(optimizer, 2)["decay/per_step"] == pytest.approx({0: 0.01, 1: 0.01})


@pytest.mark.parametrize("parent", [AdamW, wdd.Adam])
def test_a_subclass_that_decays_toward_the_first_weights(parent, capsys):
    class Anchored(parent):
        @torch.no_grad()
        def step(self, closure=None):
            (group,) = self.param_groups
            anchors = vars(self).setdefault("anchors", [param.clone() for param in group["params"]])
            decay, group["weight_decay"] = group["weight_decay"], 0.0
            for param, anchor in zip(group["params"], anchors, strict=True):
                param.lerp_(anchor, group["lr"] * decay)
            super().step(closure)
            group["weight_decay"] = decay

    assert decay_tags(run(Anchored(weights(), lr=0.1, weight_decay=0.5), 5)) == set()
    assert "Anchored cannot be determined" in capsys.readouterr().out


@pytest.mark.parametrize("parent", [AdamW, wdd.Adam])
def test_a_subclass_that_calls_its_parent_takes_one_step(parent):
    class Counting(parent):
        def step(self, closure=None):
            return super().step(closure)

    parent(weights())  # so that the parent's `step` has hooks too
    curves, kept = kept_by_weights(Counting(weights(), lr=0.1, weight_decay=0.1), 3)
    assert curves["decay/kept"] == pytest.approx({0: 0.99, 1: 0.99**2, 2: kept})


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_listed_twice(capsys):
    assert decay_tags(run(AdamW(2 * weights(), lr=0.1, weight_decay=0.1), 20)) == set()
    assert "listed twice" in capsys.readouterr().out


def test_a_group_of_mixed_types(capsys):
    params = [*weights((8, 8)), *weights((7, 8), (7, 8), dtype=torch.bfloat16)]
    assert decay_tags(run(AdamW(params, lr=1e-3, weight_decay=1.0), 30)) == set()
    assert "but bfloat16 resolves only" in capsys.readouterr().out
    carrying = wdd.Adam(weights(dtype=torch.bfloat16), lr=1e-3, weight_decay=1.0)
    curves, kept = kept_by_weights(carrying, 30)
    assert curves["decay/kept"][29] == pytest.approx(kept, abs=3e-3)


@pytest.mark.parametrize(
    "share",
    [lambda t, _: t > 30, lambda t, _: t < 30, lambda t, _: t > 3, lambda t, _: 16 * (t % 16 == 0)],
    ids=["starts late", "stops", "opening steps", "every 16th step"],
)
def test_a_decay_that_changes_with_the_optimizers_own_count(share):
    curves, kept = kept_by_weights(descent(share)(weights()), 40, every=20)
    assert curves["decay/kept"][39] == pytest.approx(kept, rel=1e-5) and kept < 0.95


def test_no_group_keeps_a_rule_that_the_optimizer_has_left():
    groups = [{"params": [weight]} for weight in weights(*[(4, 4)] * 6)]
    optimizer = descent(lambda t, _: t < 20)(groups)
    with wdd.watch(optimizer) as watcher:
        take_steps(optimizer, range(30))
    kept = [value for tag, value in watcher.latest.items() if tag.startswith("decay/kept")]
    assert 0 < len(kept) < 7 and kept == pytest.approx([0.99**19] * len(kept))


def test_a_late_change_is_seen_by_a_monitor_that_came_late(capsys):
    optimizer = descent(lambda t, _: t < 20)(weights())
    take_steps(optimizer, range(30))
    assert decay_tags(run(optimizer, 3)) == set()
    assert "one tensor lost 0 of its size in a step, where 0.01 was predicted" in capsys.readouterr().out


@pytest.mark.parametrize("size", [16, 200])
@pytest.mark.parametrize(
    "share", [lambda _, weight: weight.ndim > 1, lambda _, weight: not hasattr(weight, "exempt")]
)
def test_an_optimizer_that_exempts_some_weights(share, size, capsys):
    params = weights((size, size), (size,))
    params[1].exempt = True
    assert decay_tags(run(descent(share)(params), 3)) == set()
    assert "does not decay the real weights as it does the small test weights" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [pypi.SOAP, pypi.Lion, pypi.Adan, timm.optim.Muon, timm.optim.Adafactor])
def test_large_weights_whose_update_a_piece_cannot_repeat_raise_no_alarm(kind, capsys):
    def pulled(step, param):
        return param.detach() + noise(step, param) / 10

    options = {"scale_parameter": False} if kind is timm.optim.Adafactor else {}
    optimizer = kind(weights((80, 70), (70,), (9, 70)), lr=0.01, weight_decay=0.1, **options)
    assert len(run(optimizer, 8, gradient=pulled)["decay/kept"]) == 8
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("share", "words"), [(0, "is not applying it"), (-1, "has the wrong sign")])
def test_a_decay_that_is_ignored_or_reversed(share, words, capsys):
    curves, kept = kept_by_weights(descent(lambda *_: share)(weights()), 5)
    assert curves["decay/kept"][4] == pytest.approx(kept) and words in capsys.readouterr().out


def test_a_random_decay_gets_no_number():
    assert decay_tags(run(descent(lambda *_: random.random())(weights()), 3)) == set()


@pytest.mark.parametrize("kind", [AdamW, wdd.Adam])
@pytest.mark.parametrize(
    ("place", "since"), [("pre", 0), ("post", 0), ("late pre", 1), ("late post", 0), ("loop", 1)]
)
def test_a_shrink_from_outside_the_optimizer(kind, place, since, capsys):
    (weight,) = params = weights()
    optimizer = kind(params, weight_decay=0.1)

    def shrink(*_):
        weight.data.mul_(0.97)

    def register(when):
        if place.startswith("late") == (when == "late") and place != "loop":
            getattr(optimizer, f"register_step_{place.split()[-1]}_hook")(shrink)

    register("early")
    wdd.watch(optimizer, log=(curves := Curves()), every=1)
    register("late")
    if place == "pre":  # before the first step, it only changes the starting weights
        since = 1
    take_steps(optimizer, range(4), after=shrink if place == "loop" else None)
    assert decay_tags(curves, since) == set() and "they lost 3% in a hook" in capsys.readouterr().out


def test_a_hook_that_sets_the_decay():
    optimizer = AdamW(weights(), lr=0.1, weight_decay=0)
    watcher = wdd.watch(optimizer)
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(weight_decay=0.5))
    take_steps(optimizer, range(3))
    assert watcher.latest["decay/kept"] == pytest.approx(0.95**3)


@pytest.mark.parametrize(
    "change",
    [
        lambda step, weight: weight.copy_(noise(step + 99, weight)),
        lambda step, weight: weight.lerp_(noise(99, weight), 0.02),
        lambda step, weight: weight.mul_(0.98).add_(noise(step + 99, weight), alpha=0.02),
        lambda step, weight: weight.mul_(0.98),
    ],
    ids=["loaded", "pulled to an anchor", "shrunk and perturbed", "shrunk"],
)
def test_a_change_that_begins_between_logged_steps_is_noticed_before_the_next(change, capsys):
    (weight,) = params = weights()
    curves = run(AdamW(params), 20, every=10, after=lambda step: step > 3 and change(step, weight.data))
    assert list(curves["decay/kept"]) == [0] and "step 9: Something besides" in capsys.readouterr().out


def test_another_optimizer_of_the_same_weights(capsys):
    other = AdamW(params := weights(), lr=0.1)
    curves = run(AdamW(params), 3, after=lambda _: other.step())
    assert list(curves["decay/kept"]) == [0] and len(curves["decay/per_step"]) == 3
    assert "or another optimizer" in capsys.readouterr().out


def test_weights_that_are_swapped_out_and_back_are_unchanged(capsys):
    optimizer = pypi.ScheduleFreeAdamW(weights(), lr=0.1, weight_decay=0.1)
    optimizer.train()
    curves = run(optimizer, 20, after=lambda _: (optimizer.eval(), optimizer.train()))
    assert len(curves["decay/kept"]) == 20 and capsys.readouterr().out == ""


def test_a_flag_that_flips_after_another_setting_has_changed_at_every_step():
    def change(step, group):
        group.update(eps=1e-8 * (1 + step), decoupled_weight_decay=step < 8)

    curves = run(AdamW(weights(), weight_decay=0.5), 10, before=change)
    assert list(curves["decay/kept"]) == list(range(8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("times", [0.45, 0.75, 1.03, 2.5, 4.1, 6])
def test_a_decay_near_the_resolution_of_16_bit_weights(dtype, times, capsys):
    shrink = times * torch.finfo(dtype).eps / 2
    params = weights((50, 50), dtype=dtype)
    size = params[0].detach().float().norm()
    optimizer = torch.optim.Muon(params, lr=0.01, weight_decay=100 * shrink)
    (row,) = wdd.audit(optimizer, torch.nn.ParameterList(params)).rows
    assert row["notes"] == (["lost to rounding"] if times < 4 else [])
    curves = run(optimizer, 40, every=40, gradient=no_gradient)
    if times < 4:
        has_shrunk = params[0].detach().float().norm() < size
        assert ("distorted by rounding" if has_shrunk else "lost to rounding") in capsys.readouterr().out
        assert decay_tags(curves) == set() and has_shrunk == (times > 0.5)
    else:
        real = math.log(params[0].detach().float().norm() / size)
        assert math.log(curves["decay/kept"][39]) == pytest.approx(real, rel=0.05)


def test_an_optimizer_with_another_name_for_lambda_and_no_closure(capsys):
    class Homemade(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1, wd=0.1):
            super().__init__(params, {"lr": lr, "wd": wd})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for weight in group["params"]:
                    weight.mul_(1 - group["lr"] * group["wd"]).sub_(weight.grad.sign(), alpha=group["lr"])

    model = torch.nn.Linear(8, 6)
    optimizer = Homemade([{"params": [model.weight], "wd": 0.0}, {"params": [model.bias]}])
    assert [row["status"] for row in wdd.audit(optimizer, model).rows] == ["exempt", "unknown"]
    curves = run(optimizer, 3)
    assert curves["decay/kept"][2] == pytest.approx(0.99**3) and len(curves["decay/to_update"]) == 3
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "build",
    [
        lambda params: wdd.Decayed(pypi.Lion(params, lr=0.1), 0.1),
        lambda params: wdd.Decayed(AdamW(params, lr=0.1, weight_decay=0), 0.01, "independent"),
        lambda params: wdd.Combined(
            [torch.optim.Muon(params[:1], 0.1), wdd.Adam(params[1:], weight_decay=1)]
        ),
    ],
)
def test_wdds_wrappers(build, capsys):
    def falling(step, group):
        group["lr"] *= 0.9

    curves, kept = kept_by_weights(build(weights((6, 8), (8,))), 5, before=falling)
    assert curves["decay/kept"][4] == pytest.approx(kept) and kept < 0.97
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("option", [{"cautious_decay": True}, {"decay_toward": "init"}])
def test_cautious_decay_and_decay_toward_the_first_weights(option, capsys):
    (weight,) = params = weights()
    first, optimizer = weight.detach().clone(), wdd.Adam(params, lr=0.1, weight_decay=0.5, **option)
    watcher = wdd.watch(optimizer, every=1)
    take_steps(optimizer, range(3))
    before = weight.detach().clone()
    take_steps(optimizer, [3])
    latest = watcher.latest
    assert latest["decay/per_step"] == pytest.approx(0.05)
    assert latest["weight_norm/total"] == pytest.approx(before.norm().item())
    assert (
        not {"decay/kept", "decay/to_update"} & set(latest)
        and "decay/kept is left out" in capsys.readouterr().out
    )
    pulled = (noise(3, weight) + 0.5 * (before - first)).norm().item()
    assert latest.get("grad_norm/regularized") == (
        pytest.approx(pulled) if "decay_toward" in option else None
    )


def test_the_size_of_the_decay_beside_the_update_of_a_large_group():
    params = weights((700, 300), (64, 64, 3, 3), (500,))
    size = math.hypot(*(param.norm().item() for param in params))
    curves = run(AdamW(params, lr=0.01, weight_decay=0.3), 1)
    # Adam's first update is ±lr for every weight.
    expected = 0.3 * size / math.sqrt(sum(param.numel() for param in params))
    assert curves["decay/to_update"][0] == pytest.approx(expected, rel=0.02)
