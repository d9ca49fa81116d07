"""Each fast path against the eager one. On a CPU `cuda_graph` runs the same logic on the same buffers."""

import signal
from statistics import mean

import pytest
import torch

from tests.running import AUGMENTED, TINY, checkpoint, curves, fit, metrics, result, wdd
from wdd.decay.rules import RULES
from wdd.training.graph import CapturedStep
from wdd.training.module import Classifier

pytestmark = pytest.mark.usefixtures("workplace")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
GRAPH = ["--model.cuda_graph", "true"]


@pytest.fixture(params=["cpu", CUDA])
def on_device(request, monkeypatch):
    """Flags for a float32 run whose lr changes at every step, all of them logged."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return [
        *("--trainer.accelerator", request.param, "--trainer.precision", "32-true", *AUGMENTED),
        *("--schedule.interval", "step", "--trainer.log_every_n_steps", 1),
    ]


def assert_close_runs(one, other):
    weights = [checkpoint(folder)["state_dict"] for folder in (one, other)]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    assert curves(one).keys() == curves(other).keys()
    for tag, points in curves(one).items():
        tolerance = {"abs": 0.011} if tag.endswith("error") else {"rel": 1e-3}  # one image may change sides
        assert dict(points) == pytest.approx(dict(curves(other)[tag]), **tolerance), tag


@pytest.mark.parametrize(
    "optimizer",
    [
        *(["--optimizer.decay", rule, "--optimizer.weight_decay", 0.01] for rule in RULES),
        ["--optimizer", "wdd.SGD", "--optimizer.lr", 0.05, "--optimizer.momentum", 0.9],
        ["--optimizer", "torch.optim.AdamW", "--trainer.gradient_clip_val", 0.5],
    ],
)
def test_a_captured_run_is_the_eager_run(on_device, optimizer, monkeypatch):
    # Compiled dropout draws other numbers than eager dropout.
    flags = [*on_device, *optimizer, "--model.network_args.dropout", 0]
    sizes, record = [], CapturedStep._record
    monkeypatch.setattr(
        CapturedStep, "_record", lambda self, *batch: sizes.append(len(batch[0])) or record(self, *batch)
    )
    assert_close_runs(fit("captured", *flags, *GRAPH), fit("eager", *flags))
    assert sizes == [32, 22]


def test_a_captured_run_follows_freezing_and_modes(on_device, monkeypatch):
    def change(module):
        convolution, norm, *_, head = module.network
        convolution.requires_grad_(module.current_epoch > 0)
        head.requires_grad_(module.current_epoch != 1)
        norm.train(module.current_epoch < 2)

    monkeypatch.setattr(Classifier, "on_train_epoch_start", change)
    flags = [*on_device, "--model.network_args.dropout", 0]
    assert_close_runs(fit("captured", *flags, *GRAPH), fit("eager", *flags))


def test_a_captured_run_resumes(on_device, monkeypatch):
    fit("unbroken", *on_device, *GRAPH)

    def stop_once(module, *args):
        if module.global_step == 7:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Classifier, "on_train_batch_end", stop_once)
    assert wdd("fit", *TINY, *on_device, *GRAPH, "--run_dir", "run") == 143
    assert_close_runs(fit("run", *on_device, *GRAPH), "unbroken")


@pytest.mark.parametrize(
    "flags", [["--trainer.accumulate_grad_batches", 2, *GRAPH], ["--model.compile", "true"]]
)
def test_a_compiled_run_is_the_eager_run_with_plain_keys(on_device, flags, monkeypatch):
    if "cpu" in on_device:  # tracing, without the C++ compiler that a bare machine lacks
        compile_with = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda step, **options: compile_with(step, backend="aot_eager", **options)
        )
    common = [*on_device, "--model.network_args.dropout", 0, *flags[:-2]]
    assert_close_runs(fit("compiled", *common, *flags[-2:]), fit("eager", *common))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", [[], GRAPH, ["--optimizer.decay", "scheduled", "--optimizer.weight_decay", 0.01]]
)
def test_nothing_waits_for_the_device_inside_an_epoch(flags, monkeypatch):
    def watch(module, *args):
        inside = module.current_epoch > 0 and not module.trainer.is_last_batch
        torch.cuda.set_sync_debug_mode("error" if inside else "default")

    monkeypatch.setattr(Classifier, "on_train_batch_end", watch)
    try:
        folder = fit("run", "--trainer.accelerator", "cuda", "--trainer.log_every_n_steps", 1, *flags)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(curves(folder)["grad_norm/loss"]) == 15


@pytest.mark.gpu
def test_float16_with_a_fused_optimizer_and_clipping():
    fused = [
        "--optimizer",
        "torch.optim.AdamW",
        "--optimizer.fused",
        "true",
        "--trainer.gradient_clip_val",
        0.5,
    ]
    rows = metrics(fit("run", "--trainer.accelerator", "cuda", "--trainer.precision", "16-mixed", *fused))
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="six whole runs take minutes on the simulated GPU")
@pytest.mark.parametrize("flags", [[], GRAPH])
def test_resnet18_ends_in_bfloat16_where_it_does_in_float32(flags):
    def mean_error(name, *more):
        for seed in range(3):  # one seed's two errors can differ by 0.02 by chance
            arguments = ["--run_dir", f"{name}{seed}", "--seed_everything", seed, *more]
            assert wdd("fit", "--config", "demo.yaml", *arguments) == 0
        return mean(result(f"{name}{seed}")["final_test_error"] for seed in range(3))

    full = mean_error("full", "--trainer.precision", "32-true")
    assert mean_error("half", *flags) == pytest.approx(full, abs=0.02)
    assert result("half0")["precision"] == "bf16-mixed"
