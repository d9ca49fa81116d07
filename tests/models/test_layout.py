import copy

import pytest
import torch

from tests import networks
from wdd.models.layout import fastest_layout, lay_out

IMAGES = torch.ones(4, 3, 8, 8)


@pytest.mark.parametrize("build", [networks.tiny, networks.Aliased])
def test_channels_last_is_found_without_touching_the_network(build):
    network = build(10)
    state, random = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    assert fastest_layout(network, IMAGES) == torch.channels_last
    assert all(param.is_contiguous() for param in network.parameters())
    lay_out(network, torch.channels_last)
    assert next(network.parameters()).is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close((network.state_dict(), torch.get_rng_state()), (state, random), rtol=0, atol=0)


@pytest.mark.parametrize(
    "network", [networks.Viewing(), networks.ViewingInTraining(), networks.viewing_weights(10)]
)
def test_a_network_that_calls_view_keeps_the_usual_layout(network):
    assert fastest_layout(network, IMAGES) == torch.contiguous_format
