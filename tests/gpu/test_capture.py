"""The default path on a GPU gives the eager path's run."""

import pytest
import torch

from tests.gpu.runs import ASKED, CUDA, FLOAT32, WATCHED, assert_gives_the_eager_run
from tests.running import AUGMENTED, TINY, assert_same_run, fit, metrics, result, wdd

pytestmark = pytest.mark.gpu
FLOAT16 = ["--trainer.precision", "16-mixed"]
FUSED_ADAMW = ["--optimizer", "torch.optim.AdamW", "--optimizer.fused", "true"]
CASES = {
    "bfloat16": AUGMENTED,
    "float32, with a rule that reads the moments": [*FLOAT32, "--optimizer.decay", "scheduled"],
    "float16": FLOAT16,
    "float16, fused and clipped": [*FLOAT16, *FUSED_ADAMW, "--trainer.gradient_clip_val", 0.5],
    "accumulation": [*FLOAT32, "--trainer.accumulate_grad_batches", 2, "--data.val_size", 40],
    "SGD": ["--optimizer", "wdd.SGD", "--optimizer.momentum", 0.9, "--trainer.num_sanity_val_steps", 1],
    "an optimizer that keeps gradients": ["--optimizer", "tests.gpu.meddling.KeepsGradients"],
    "a callback that edits the network": ["--trainer.callbacks", "tests.gpu.meddling.Edits"],
    "label smoothing": ["--model.label_smoothing", 0.1],
    "a user's network, when asked": ["--model.network", "tests.gpu.meddling.Plain", *ASKED],
}


@pytest.mark.parametrize("flags", CASES.values(), ids=CASES)
def test_a_captured_run_is_the_eager_run(flags, capsys):
    assert_gives_the_eager_run(*flags)
    assert "execution" not in capsys.readouterr().out
    assert metrics("run")[-1]["train/loss"] < metrics("run")[0]["train/loss"]


def test_a_run_on_a_gpu_is_the_run_on_a_cpu():
    flags = [*WATCHED, *FLOAT32, *AUGMENTED, "--model.network_args.dropout", 0]
    on_gpu, on_cpu = metrics(fit("gpu", *flags)), metrics(fit("cpu", *flags, "--trainer.accelerator", "cpu"))
    assert on_gpu == [pytest.approx(row, rel=1e-3) for row in on_cpu]


def test_both_mixed_precisions_end_where_float32_does():
    def final_loss(folder, *flags):
        run = fit(folder, *CUDA, "--model.network_args.dropout", 0, *flags)
        return result(run)["precision"], metrics(run)[-1]["test/loss"]

    _, full = final_loss("full", *FLOAT32)
    assert final_loss("default") == ("bf16-mixed", pytest.approx(full, rel=0.02))
    assert final_loss("float16", *FLOAT16) == ("16-mixed", pytest.approx(full, rel=0.1))  # it may skip a step


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_captured_run_resumes_exactly(precision):
    flags = [*WATCHED, "--trainer.precision", precision]
    stopping = ["--trainer.callbacks", "tests.gpu.meddling.StopsOnce"]
    assert wdd("fit", *TINY, *flags, *stopping, "--run_dir", "run") == 143
    fit("run", *flags, *stopping)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("signal.raise_signal", lambda number: None)
        fit("unbroken", *flags, *stopping)
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(("accelerator", "path"), [("cpu", "compiled"), ("cuda", "compiled and captured")])
def test_a_compiled_run_is_the_eager_run(accelerator, path, monkeypatch):
    # Tracing alone, which needs no C++ compiler. The simulated GPU does not even trace.
    compiler = torch._dynamo.optimize("aot_eager") if accelerator == "cpu" else torch.compile
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda step, **options: compiled.append(step) or compiler(step))
    flags = [*WATCHED, *FLOAT32, "--trainer.accelerator", accelerator, "--model.network_args.dropout", 0]
    fit("run", *flags, "--model.compile", "true")
    assert (result("run")["execution"], len(compiled)) == (path, 1)
    assert metrics("run") == [pytest.approx(row, rel=1e-3) for row in metrics(fit("eager", *flags))]


def test_float32_means_no_tf32_for_the_length_of_the_run():
    allowed = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: allowed.add(torch.backends.cudnn.allow_tf32) if inputs[0].is_cuda else None
    ):
        fit("run", *CUDA, *FLOAT32, "--trainer.max_epochs", 1)
        checkpoint = ["--ckpt_path", "run/checkpoints/last.ckpt", "--model.network", "tests.networks.tiny"]
        assert wdd("test", *checkpoint, *CUDA) == 0
    assert allowed == {False}
    assert torch.backends.cudnn.allow_tf32


def test_the_papers_network_is_captured():
    small = ["--model.network", "wdd.resnet18", "--data.train_size", 32, "--data.test_size", 16]
    assert_gives_the_eager_run(*small, *FLOAT32, "--data.batch_size", 16, "--trainer.max_epochs", 1)
