"""The simulated device refuses what a GPU refuses. The other GPU tests would prove little otherwise."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_a_fused_update_needs_like_layouts():
    weight = torch.zeros(3, 3, device="cuda", requires_grad=True)
    weight.grad = torch.ones(3, 3, device="cuda").t()
    with pytest.raises(RuntimeError, match="same dtype, device, and layout"):
        torch.optim.Adam([weight], fused=True).step()


def test_a_graph_runs_nothing_until_replayed_then_keeps_its_numbers_and_draws_anew():
    total, graph, factor = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), 2
    with torch.cuda.graph(graph):
        total.add_(factor)
        noise = torch.rand(4, device="cuda")
    assert total.tolist() == [0] * 4
    factor, draws = 10, []
    for _ in range(2):
        graph.replay()
        draws.append(noise.tolist())
    assert total.tolist() == [4] * 4
    assert draws[0] != draws[1]


def test_reading_a_value_is_a_wait():
    value = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            value.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
