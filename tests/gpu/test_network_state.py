import pytest
import torch
from torch import nn

from tests.networks import tiny
from wdd.training.capture.network_state import NetworkState

EDITS = {
    "mode": lambda network: network[1].eval(),
    "setting": lambda network: setattr(network[4], "p", 0.9),
    "new attribute": lambda network: setattr(network[5], "forward", torch.relu),
    "frozen": lambda network: network[0].requires_grad_(False),
    "moved": lambda network: setattr(network[0].weight, "data", network[0].weight.data.clone()),
    "new parameter": lambda network: setattr(network[5], "bias", nn.Parameter(network[5].bias.data)),
    "new buffer": lambda network: setattr(network[1], "num_batches_tracked", torch.tensor(0)),
    "new plain tensor": lambda network: setattr(network, "scale", torch.ones(())),
    "new layer": lambda network: network.add_module("2", nn.Tanh()),
    "last layer added": lambda network: network.append(nn.Tanh()),
    "bias given": lambda network: setattr(network[0], "bias", nn.Parameter(torch.zeros(4))),
    "hook": lambda network: network[2].register_forward_pre_hook(print),
    "gradient hook": lambda network: network[5].bias.register_post_accumulate_grad_hook(print),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_is_noticed_and_training_is_not(edit):
    network = tiny(10)
    network.scale = torch.ones(())
    state = NetworkState(network)
    network(torch.randn(4, 3, 8, 8)).sum().backward()
    torch.optim.SGD(network.parameters()).step()
    nn.Identity().register_forward_hook(print)
    assert not state.has_changed()
    edit(network)
    assert state.has_changed()
