"""A language model has all that an image run has."""

import math
import random
import signal
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import wdd as package
from tests.running import (
    assert_same_run,
    checkpoint,
    config_of,
    curves,
    finish,
    fork,
    launch,
    metrics,
    result,
    save_files_of,
    wait_for,
    wdd,
)

SMALL = [
    *("--config", "gpt.yaml", "--data.source", "text.txt", "--data.context", 16, "--data.batch_size", 5),
    *("--model.network_args", "{layers: 1, heads: 2, width: 16}", "--trainer.accelerator", "cpu"),
    *("--trainer.max_steps", 20, "--trainer.val_check_interval", 8, "--schedule.warmup_steps", 2),
]


@pytest.fixture(autouse=True)
def text(workplace):
    words = random.Random(0).choices(["decay", "weight", "rate", "step", "λ"], k=900)
    Path("text.txt").write_text(" ".join(words), encoding="utf-8")
    return " ".join(words)


def fit(folder, *arguments):
    assert wdd("fit", *SMALL, "--run_dir", folder, *arguments) == 0
    return Path(folder)


def test_the_result_is_the_loss_on_the_whole_held_out_text(text, capsys):
    recorded = result(fit("run"))
    tokens = torch.tensor([sorted(set(text)).index(letter) for letter in text[int(0.9 * len(text)) :]])
    windows = tokens.unfold(0, 17, 16)
    model = package.LanguageModel.load_from_checkpoint("run/checkpoints/last.ckpt").eval()
    loss = cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).item()
    assert recorded["final_test_loss"] == recorded["final_test_metric"] == pytest.approx(loss, rel=1e-5)
    assert (recorded["metric"], recorded["final_test_error"], recorded["counts_steps"]) == (
        "loss",
        None,
        True,
    )
    assert [row["step"] for row in metrics("run")] == [7, 15, 19]
    assert wdd("test", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    assert capsys.readouterr().out.endswith(f"test loss  {loss:.4f}\n")


def test_how_often_it_is_scored_changes_no_weight():
    dropout = ["--model.network_args.dropout", 0.1, "--trainer.accumulate_grad_batches", 2]
    one, other = fit("one", *dropout), fit("other", *dropout, "--trainer.val_check_interval", 3)
    torch.testing.assert_close(checkpoint(one)["state_dict"], checkpoint(other)["state_dict"], rtol=0, atol=0)
    assert result(one)["identity"] == result(other)["identity"]


def test_fixed_decay_explodes_step_by_step():
    arguments = ["--optimizer.decay", "fixed", "--schedule.floor", 0, "--schedule.warmup_steps", 0]
    factors = curves(fit("run", *arguments, "--trainer.log_every_n_steps", 1))["decay/effective"]
    assert factors == [(step, pytest.approx(0.2 / (1 + math.cos(math.pi * step / 20)))) for step in range(20)]


def test_a_killed_run_resumes_bit_identically(capsys):
    arguments = ["--model.network_args.dropout", 0.1, "--trainer.max_steps", 300]
    process = fork("fit", *SMALL, *arguments, "--run_dir", "run", "--checkpoint_seconds", 0.05)
    wait_for(Path("run/checkpoints/last.ckpt").exists)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert wdd("fit", "--run_dir", "run", "--trainer.val_check_interval", 9) == 2
    assert "scored every 8 steps" in capsys.readouterr().err
    assert wdd("fit", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    assert_same_run("run", fit("unbroken", *arguments))


def test_two_ranks_give_one_ranks_weights():
    one = fit("one", "--trainer.precision", 64)
    finish(
        launch("wdd", "fit", *SMALL, "--trainer.precision", 64, "--trainer.devices", 2, "--run_dir", "two")
    )
    torch.testing.assert_close(
        checkpoint("two")["state_dict"], checkpoint(one)["state_dict"], rtol=0, atol=1e-9
    )
    assert result("two")["identity"] == result(one)["identity"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--trainer.max_epochs", 3], "--trainer.max_steps"),
        (["--schedule.warmup_steps", 0, "--schedule.warmup_epochs", 1], "epochs"),
        (["--data.flip", "true"], "--data.flip is not a setting"),
    ],
)
def test_settings_of_other_tasks_are_refused(capsys, arguments, cause):
    assert wdd("fit", *SMALL, *arguments) == 2
    assert cause in capsys.readouterr().err


def test_the_manuals_larger_model_is_valid():
    save_files_of("docs/tasks.md")
    assert wdd("fit", "--config", "gpt.yaml", "--config", "larger.yaml", "--print_config") == 0
    assert config_of("--config", "gpt.yaml", "--config", "larger.yaml").data.context == 256


def test_the_manuals_muon_is_torchs_muon_beside_adamw():
    save_files_of("docs/ideas.md")
    arguments = ["--config", "muon.yaml", "--schedule.warmup_steps", 0, "--schedule.floor", 1]
    config = config_of(*SMALL)
    data = package.LanguageModel.load_data(config.data)
    batches = data.train_batches(0, package.data.Place())
    torch.manual_seed(0)
    network = package.gpt(data.num_outputs, 16, layers=1, heads=2, width=16)
    hidden = [param for param in network.blocks.parameters() if param.ndim == 2]
    norms = [param for param in network.parameters() if param.ndim == 1]
    embeddings = [network.token_embedding.weight, network.position_embedding.weight]
    optimizers = [
        torch.optim.Muon(hidden, lr=0.02, weight_decay=0.1),
        torch.optim.AdamW(
            [{"params": embeddings}, {"params": norms, "weight_decay": 0}], 1e-3, (0.9, 0.99), 1e-8, 0.1
        ),
    ]
    for step in range(3):
        inputs, targets, _ = batches.batch(0, step)
        network.zero_grad()
        cross_entropy(network(inputs).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    weights = checkpoint(fit("run", *arguments, "--trainer.max_steps", 3))["state_dict"]
    # Muon works in bfloat16, which magnifies a difference in float32's last bit.
    torch.testing.assert_close(weights, package.LanguageModel(network).state_dict(), rtol=0, atol=5e-4)
    assert metrics("run")[-1]["decay/effective/hidden"] == pytest.approx(0.1)
