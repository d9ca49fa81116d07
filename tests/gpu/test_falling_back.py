"""Where a graph fails, is wrong or could be, the run says so in one line and ends as the eager run does."""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch

from tests.gpu.runs import ASKED, CUDA, assert_gives_the_eager_run
from tests.running import TINY, fit, result, wdd

pytestmark = pytest.mark.gpu


def assert_falls_back(capsys, cause, *flags):
    assert_gives_the_eager_run(*flags, execution="eager")
    (notice,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("execution")]
    assert cause in notice


def during_captures(monkeypatch, act):
    """Calls `act` with the number of the capture, from 1, just before each capture ends."""
    real, graphs = torch.cuda.graph, []

    @contextmanager
    def capture(graph, *args, **options):
        graphs.append(weakref.ref(graph))
        with real(graph, *args, **options):
            yield
            act(len(graphs))

    monkeypatch.setattr(torch.cuda, "graph", capture)
    return graphs


# The graphs are those of a full batch, of the short last batch, and of the test pass.
@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_capture_that_breaks(failing, monkeypatch, capsys):
    during_captures(monkeypatch, lambda number: number == failing and torch.ones(1, device="cuda").item())
    # Three batches a step put the short batch in the middle of a sum of gradients.
    assert_falls_back(capsys, "the CUDA graph failed", "--trainer.accumulate_grad_batches", 3)


@pytest.mark.parametrize("spoiled", ["gradients", "statistics", "nothing runs"])
def test_a_replay_that_is_wrong(spoiled, monkeypatch, capsys):
    replay, stores, norms = torch.cuda.CUDAGraph.replay, [], []
    store, normalise = torch._foreach_copy_, torch.nn.functional.batch_norm
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *args: stores.append(args[0]) or store(*args))
    monkeypatch.setattr(
        torch.nn.functional, "batch_norm", lambda *args: norms.append(args[1]) or normalise(*args)
    )

    def wrong_replay(graph):
        if spoiled != "nothing runs":
            replay(graph)
            (stores[-1][0] if spoiled == "gradients" else norms[-1]).mul_(1.01)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", wrong_replay)
    assert_falls_back(capsys, "disagreed with the eager step")


@pytest.mark.parametrize(
    ("flag", "name", "asked", "cause"),
    [
        ("--model.network", "Random", [], "Random might act differently"),
        ("--model.network", "Counting", [], "Counting might act differently"),
        ("--model.network", "normed", [], "_Scaled might act differently"),
        ("--model.network", "hooked", [], "has hooks"),
        ("--trainer.callbacks", "HooksLater", [], "has hooks"),
        ("--trainer.callbacks", "ClipsInHooks", ASKED, "gradient hooks"),
        ("--model.network", "Reading", ASKED, "synchronizing"),
        ("--model.network", "Remembering", ASKED, "replaces its own attributes"),
    ],
)
def test_a_network_that_a_graph_would_get_wrong(flag, name, asked, cause, capsys):
    assert_falls_back(capsys, cause, flag, f"tests.gpu.meddling.{name}", *asked)


@pytest.mark.parametrize("name", ["SmoothsLater", "ClampsEachBatch"])
def test_a_callbacks_changes_reach_the_captured_step(name):
    flags = ["--trainer.callbacks", f"tests.gpu.meddling.{name}", "--trainer.accumulate_grad_batches", 2]
    assert_gives_the_eager_run(*flags)


def test_a_network_that_changes_at_every_step_is_not_captured_for_ever(monkeypatch):
    graphs = during_captures(monkeypatch, lambda number: None)
    editing = ["--trainer.callbacks", "tests.gpu.meddling.EditsAlways"]
    fit("run", *CUDA, *editing, "--data.batch_size", 3, "--trainer.max_epochs", 1)
    assert (result("run")["execution"], len(graphs)) == ("eager", 32)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--trainer.callbacks", "tests.gpu.meddling.StopsOnce"], 143),
        (["--optimizer", "wdd.SGD", "--optimizer.lr", "1e38"], 3),
    ],
)
def test_a_stopped_or_diverged_run_leaves_no_graph_for_a_later_capture_to_free(flags, status, monkeypatch):
    graphs = during_captures(monkeypatch, lambda number: None)
    gc.disable()
    try:
        assert wdd("fit", *TINY, *CUDA, *flags) == status
        assert len(graphs) == 4
        assert not any(graph() for graph in graphs)
    finally:
        gc.enable()


def test_garbage_is_not_collected_during_a_capture(monkeypatch):
    collects = []
    during_captures(monkeypatch, lambda number: collects.append(gc.isenabled()))
    fit("run", *CUDA, "--trainer.max_epochs", 1)
    assert (collects, gc.isenabled()) == ([False] * 4, True)
