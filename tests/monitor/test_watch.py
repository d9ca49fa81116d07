"""`wdd.watch` in the loops that people write."""

import copy
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_optimizer as pypi
import timm.optim
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.tensorboard import SummaryWriter

import wdd
from tests.monitor.loops import Curves, noise, run, take_steps, weights
from wdd.errors import InputError

AdamW = torch.optim.AdamW


def test_which_steps_are_logged():
    curves = run(
        AdamW(weights()), 12, every=5, before=lambda step, group: group.update(lr=0.1 if step < 7 else 0.01)
    )
    assert list(curves["decay/kept"]) == list(curves["grad_norm/loss"]) == [0, 4, 7, 9]
    assert list(curves["theorem1/bound"]) == [7] and "decay/timescale_epochs" not in curves


@settings(max_examples=15)
@given(
    rates=st.lists(st.tuples(st.floats(0, 0.1), st.sampled_from([0, 0.01, 0.5])), min_size=1, max_size=8),
    kind=st.sampled_from([AdamW, torch.optim.SGD, wdd.Adam, pypi.Lion, pypi.Adan, pypi.Ranger]),
)
def test_kept_is_what_a_change_in_the_first_weights_keeps(rates, kind):
    def schedule(step, group):
        group["lr"], group["weight_decay"] = rates[step]

    (one,), (other,) = weights(dtype=torch.float64), weights(dtype=torch.float64)
    other.data += 1
    watcher = wdd.watch(watched := kind([one], lr=0.1))
    for optimizer in (watched, kind([other], lr=0.1)):
        take_steps(optimizer, range(len(rates)), before=schedule)
    assert watcher.latest["decay/kept"] == pytest.approx((other - one).mean().item(), abs=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda params: wdd.Adam(params, lr=0.1, weight_decay=0.1, decay="fixed"),
        lambda params: pypi.SOAP(params, lr=0.1, weight_decay=0.1),
        lambda params: pypi.MADGRAD(params, lr=0.1, weight_decay=0.1, weight_decouple=True),
        lambda params: pypi.Lookahead(AdamW(params, lr=0.1, weight_decay=0.1)),
    ],
)
def test_a_resume_logs_the_same_and_repeats_no_finding(build, capsys):
    def falling(step, group):
        group["lr"] = 0.1 * 0.5**step

    whole = run(build(weights()), 12, every=2, before=falling)
    findings = capsys.readouterr().out
    optimizer, curves = build(weights()), Curves()
    with wdd.watch(optimizer, log=curves, every=2) as watcher:
        take_steps(optimizer, range(7), before=falling)
        state = json.loads(json.dumps(watcher.state_dict()))
    with wdd.watch(optimizer, log=curves, every=2) as resumed:
        resumed.load_state_dict(state)
        assert resumed.latest == watcher.latest
        take_steps(optimizer, range(7, 12), before=falling)
    assert curves == whole and capsys.readouterr().out == findings


@pytest.mark.parametrize(
    "kind", [AdamW, lambda params: torch.optim.SGD(params, momentum=0.9), timm.optim.Lion]
)
def test_kept_is_unknown_after_a_resume_without_the_state(kind, capsys):
    take_steps(optimizer := kind(weights()), range(2))
    curves = run(optimizer, 2)
    assert "decay/kept" not in curves and "decay/effective" in curves
    assert "decay/kept is unknown" in capsys.readouterr().out


@pytest.mark.parametrize("build", [AdamW, lambda params: pypi.Lookahead(AdamW(params))])
def test_a_scheduler_made_later_works_and_closing_ends_the_watch(build):
    optimizer = build(weights())
    with wdd.watch(optimizer, log=(curves := Curves()), every=1):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        take_steps(optimizer, range(2), after=lambda _: scheduler.step())
    take_steps(optimizer, range(2))
    assert curves["lr"] == {0: 1e-3, 1: 5e-4}


def test_a_copy_of_the_optimizer_is_not_watched():
    watcher = wdd.watch(optimizer := AdamW(weights()))
    take_steps(copy.deepcopy(optimizer), range(1))
    assert watcher.latest == {}


def test_a_global_hook_sees_only_the_real_steps():
    calls, optimizer = [], pypi.Lion(weights(), weight_decay=0.1)
    with register_optimizer_step_post_hook(lambda stepped, *_: calls.append(stepped)):
        run(optimizer, 2)
    assert calls == [optimizer] * 2


def test_a_wrapper_that_no_twin_can_be_made_of_keeps_working(capsys):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, build):
            self.inner = build()
            self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults

        def step(self):
            self.inner.step()

    curves = run(Wrapper(lambda: AdamW(weights())), 3)
    assert len(curves["grad_norm/loss"]) == 3 and "Wrapper cannot be determined" in capsys.readouterr().out
    take_steps(Wrapper(lambda: AdamW(weights())), range(1))


def test_groups_come_and_go():
    first, second = weights((4,), (9,))
    watcher = wdd.watch(optimizer := AdamW([first], lr=0.1, weight_decay=0.1))
    take_steps(optimizer, range(2))
    optimizer.add_param_group({"params": [second], "weight_decay": 0.5})
    take_steps(optimizer, range(2))
    assert watcher.latest["decay/kept"] == watcher.latest["decay/kept/group1"] == pytest.approx(0.95**2)
    optimizer.param_groups.pop()
    take_steps(optimizer, range(2))
    assert watcher.latest["decay/kept"] == pytest.approx(0.99**6)
    assert not any("group" in tag for tag in watcher.latest)


def test_a_group_does_not_inherit_the_share_of_the_one_whose_place_it_takes(capsys):
    optimizer = AdamW([{"params": [weight]} for weight in weights((4,), (9,))])
    watcher = wdd.watch(optimizer)
    take_steps(optimizer, range(2))
    optimizer.param_groups.pop(0)
    take_steps(optimizer, range(2))
    assert "decay/kept" not in watcher.latest and "replaced the weights" in capsys.readouterr().out


def test_the_step_with_which_a_distributed_checkpoint_creates_state_is_not_logged():
    model = torch.nn.Linear(2, 2)
    watcher = wdd.watch(optimizer := AdamW(model.parameters()))
    get_state_dict(model, optimizer)
    assert optimizer.state and watcher.latest == {}
    take_steps(optimizer, range(2))
    assert watcher.latest["decay/kept"] == pytest.approx((1 - 1e-5) ** 2, abs=1e-12)


def test_a_step_that_raises_is_not_counted():
    watcher = wdd.watch(optimizer := AdamW(weights(), lr=0.1, weight_decay=0.1))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    take_steps(optimizer, range(2))
    assert watcher.latest["decay/kept"] == pytest.approx(0.99**2)


def test_twins_do_not_run_an_optimizers_compiled_code():
    shapes = []

    def backend(graph, inputs):
        shapes.append(inputs[-1].shape)
        return graph

    @torch.compile(backend=backend)
    def sign(gradient):
        return gradient.sign()

    class Compiled(AdamW):
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                weight.grad = sign(weight.grad)
            super().step()

    curves = run(Compiled(weights(), lr=0.1, weight_decay=0.1), 2)
    assert shapes == [(6, 8)] and curves["decay/kept"][1] == pytest.approx(0.99**2)


@pytest.mark.parametrize("closure", [None, lambda: torch.ones(())])
def test_a_compiled_step(closure):
    watcher = wdd.watch(optimizer := AdamW(weights(), lr=0.1, weight_decay=0.1))
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    optimizer.param_groups[0]["params"][0].grad = torch.ones(6, 8)
    for _ in range(3):
        optimizer.step(closure)
    assert watcher.latest["decay/kept"] == pytest.approx(0.99**3)


@pytest.mark.parametrize(("kind", "options"), [(AdamW, {}), (AdamW, {"fused": True}), (wdd.Adam, {})])
def test_a_gradient_scaler(kind, options):
    (weight,) = params = weights()
    optimizer, scaler = kind(params, lr=0.1, weight_decay=0.1, **options), torch.amp.GradScaler("cpu")
    watcher = wdd.watch(optimizer, every=1)
    for factor in (1, math.inf, 2):
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert watcher.latest["decay/kept"] == pytest.approx(0.99**2)
    assert watcher.latest["grad_norm/loss"] == pytest.approx(2 * math.sqrt(48))


@pytest.mark.parametrize("early", [False, True])
def test_gradients_before_or_after_clipping(early):
    (weight,) = params = weights()
    watcher = wdd.watch(optimizer := AdamW(params))
    weight.sum().backward()
    if early:
        watcher.read_gradients()
    torch.nn.utils.clip_grad_norm_(params, 0.5)
    optimizer.step()
    assert watcher.latest["grad_norm/loss"] == pytest.approx(math.sqrt(48) if early else 0.5)


@pytest.mark.parametrize("is_unscaled", [False, True])
def test_gradients_that_are_read_early_never_carry_the_loss_scale(is_unscaled):
    (weight,) = params = weights()
    optimizer, scaler = AdamW(params), torch.amp.GradScaler("cpu")
    watcher = wdd.watch(optimizer, log=(curves := Curves()), every=1)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        watcher.read_gradients()
        scaler.unscale_(optimizer)
        if is_unscaled:
            watcher.read_gradients()
        torch.nn.utils.clip_grad_norm_(params, 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert curves["grad_norm/loss"] == pytest.approx({1: math.sqrt(48), 2: math.sqrt(48)})


def test_the_regularised_gradient_of_an_optimizer_that_maximises():
    (weight,) = params = weights()
    expected = (0.5 * weight - noise(0, weight)).norm().item()
    assert run(AdamW(params, weight_decay=0.5, maximize=True), 1)["grad_norm/regularized"][
        0
    ] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("named", "name"), [("model", "weight"), ("optimizer", "weight"), (None, "group0.0")]
)
def test_layers_are_named(named, name):
    model = torch.nn.Linear(3, 2)
    optimizer = AdamW(model.named_parameters() if named == "optimizer" else model.parameters())
    watcher = wdd.watch(optimizer, model if named == "model" else None, per_layer=True, prefix="a")
    size = model.weight.norm().item()
    take_steps(optimizer, range(1))
    assert watcher.latest[f"a/layers/{name}/weight_norm"] == pytest.approx(size)


def test_no_copy_of_a_large_model_is_made():
    optimizer = torch.optim.SGD(weights((2000, 1000), (1000, 1000)), weight_decay=0.1)
    take_steps(optimizer, range(1))
    sizes = []

    class Allocations(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
                sizes.append(result.numel())
            return result

    def large_allocations():
        sizes.clear()
        with Allocations():
            optimizer.step()
        return sum(size for size in sizes if size > 2**17)

    alone = large_allocations()
    with wdd.watch(optimizer):
        assert large_allocations() == alone
    with wdd.watch(optimizer, per_layer=True):
        assert large_allocations() >= alone + 3e6


def test_a_summary_writer_gets_the_tags_the_dashboard_and_the_findings(tmp_path):
    optimizer = AdamW(weights(), lr=1.0, weight_decay=0.9)
    with wdd.watch(optimizer, log=SummaryWriter(tmp_path), every=2):
        take_steps(optimizer, range(4))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {event.step: event.value for event in events.Scalars("decay/kept")} == pytest.approx(
        {0: 0.1, 1: 0.01, 3: 1e-4}
    )
    assert set(events.Tags()["tensors"]) == {"custom_scalars__config__", "findings/too_strong/text_summary"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda optimizer: wdd.watch(torch.nn.Linear(1, 1)), "expected a torch optimizer, not Linear"),
        (lambda optimizer: wdd.watch(optimizer, every=0), "every must be"),
        (lambda optimizer: wdd.watch(optimizer, log="runs"), "log must be a SummaryWriter"),
        (lambda optimizer: wdd.watch(optimizer, print), "model must be a torch module"),
        (lambda optimizer: wdd.watch(optimizer).load_state_dict(optimizer.state_dict()), "not the state of"),
        (lambda optimizer: wdd.watch(optimizer).load_state_dict({"format": 3, "meters": []}), "newer wdd"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(InputError, match=words):
        call(AdamW(weights()))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [AdamW, wdd.Adam, pypi.Lion])
def test_on_cuda_only_a_logged_step_waits(kind):
    def on_device(step, param):
        return gradients[step]

    params = [torch.nn.Parameter(weights()[0].detach().cuda())]
    gradients = [noise(step, params[0]).cuda() for step in range(6)]
    watcher = wdd.watch(optimizer := kind(params, lr=0.1, weight_decay=0.1), every=6)
    take_steps(optimizer, range(1), on_device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        take_steps(optimizer, range(1, 5), on_device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    take_steps(optimizer, [5], on_device)
    on_cpu = run(kind(weights(), lr=0.1, weight_decay=0.1), 6, every=6)
    assert watcher.latest == pytest.approx({tag: curve[5] for tag, curve in on_cpu.items()}, rel=1e-4)


def test_it_imports_only_torch_and_numpy():
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['lightning', 'rich', 'yaml']))\n"  # torch may import them itself
        "import numpy, torch\n"
        "optimizer = torch.optim.AdamW((model := torch.nn.Linear(2, 2)).parameters())\n"
        "model(torch.ones(2)).sum().backward()\n"
        "optimizer.step()\n"
        "before = {name.split('.')[0] for name in sys.modules}\n"
        "import wdd\n"
        "wdd.watch(optimizer), repr(wdd.audit(optimizer, model)), optimizer.step()\n"
        "print({name.split('.')[0] for name in sys.modules} - before - sys.stdlib_module_names)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert done.stdout.endswith("{'wdd'}\n"), done.stdout + done.stderr
