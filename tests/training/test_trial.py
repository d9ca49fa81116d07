import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import networks
from wdd.training.network import ModelSettings, build_network
from wdd.training.trial import fit_to_images


@pytest.mark.parametrize("build", [networks.tiny, networks.Aliased, networks.Ghost, networks.viewing_weights])
def test_the_trial_leaves_the_network_as_it_was(build):
    network = build(10)
    params, state = list(network.parameters()), copy.deepcopy(network.state_dict())
    fit_to_images(network, (8, 8), 10)
    assert list(map(id, network.parameters())) == list(map(id, params))
    assert all(module.training for module in network.modules())
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)


def test_maps_that_training_recomputes_take_no_memory():
    class Recomputing(nn.Sequential):
        def forward(self, images):
            forward = super().forward
            return checkpoint(forward, images, use_reentrant=False) if self.training else forward(images)

    assert fit_to_images(networks.tiny(10), (8, 8), 10).kept_values == (3 + 4 + 4) * 8 * 8
    assert fit_to_images(Recomputing(*networks.tiny(10)), (8, 8), 10).kept_values <= 3 * 8 * 8


def test_a_factory_that_shares_its_modules_name_is_found():
    with torch.device("meta"):
        network = build_network(ModelSettings("torchvision.models.alexnet"), num_classes=7)
    assert network.classifier[-1].out_features == 7
