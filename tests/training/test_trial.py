import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wdd
from tests import networks
from wdd.data import Batch, memory
from wdd.errors import InputError
from wdd.training import trial

BATCH = Batch(torch.ones(32, 3, 8, 8), torch.zeros(32, dtype=torch.long), 1.0)


def forward(network, inputs, targets):
    return network(inputs)


@pytest.mark.parametrize("build", [networks.tiny, networks.Aliased, networks.Ghost, networks.viewing_weights])
def test_the_trial_leaves_the_network_and_the_random_state_as_they_were(build):
    network = build(10)
    params, state, random = (
        list(network.parameters()),
        copy.deepcopy(network.state_dict()),
        torch.get_rng_state(),
    )
    trial.try_step(network, forward, BATCH)
    trial.require_room(network, forward, BATCH)
    assert list(map(id, network.parameters())) == list(map(id, params))
    assert all(module.training for module in network.modules())
    torch.testing.assert_close((network.state_dict(), torch.get_rng_state()), (state, random), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("network", "inputs", "message"),
    [
        (networks.tiny(10), torch.ones(4, 3, 9, 9), "inputs of 3×9×9: mat1 and mat2"),
        (
            wdd.gpt(5, context=4, layers=1),
            torch.zeros(4, 6, dtype=torch.long),
            "inputs of 6: 6 tokens do not fit",
        ),
        (wdd.gpt(5, context=4, layers=1), torch.full((4, 4), 5), "inputs of 4: index out of range"),
    ],
)
def test_a_network_that_does_not_suit_the_data(network, inputs, message):
    with pytest.raises(InputError, match=message):
        trial.try_step(network, forward, BATCH._replace(inputs=inputs))


def test_the_bytes_that_an_example_leaves_are_counted():
    class Recomputing(nn.Sequential):
        def forward(self, images):
            forward = super().forward
            return checkpoint(forward, images, use_reentrant=False) if self.training else forward(images)

    # The image, and the inputs of batch norm and of the head. The last is tanh's output, and counts once.
    layers = networks.tiny(10, dropout=0)
    assert trial.kept_per_example(layers, forward, BATCH) == 4 * (3 + 4 + 4) * 8 * 8
    assert trial.kept_per_example(Recomputing(*layers), forward, BATCH) <= 4 * 3 * 8 * 8
    with torch.autocast("cpu", torch.bfloat16):
        assert trial.kept_per_example(layers, forward, BATCH) == 2 * (3 + 4 + 4) * 8 * 8


def test_224_pixel_images_are_given_the_35_to_38_megabytes_that_they_take(monkeypatch):
    network, batch = wdd.resnet18(), BATCH._replace(inputs=torch.ones(1, 3, 224, 224).expand(100, -1, -1, -1))
    monkeypatch.setattr(memory, "free_memory", lambda device: 100 * 37 * 10**6)
    with pytest.raises(InputError, match=r"on 100 examples takes (3\.[89]|4\.0) GB"):
        trial.require_room(network, forward, batch)


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_a_failed_allocation_is_a_refusal(allocate):
    with (
        pytest.raises(InputError, match=r"out of memory.*\n.*batch_size"),
        trial.refusing_failed_allocations(),
    ):
        allocate(2**60)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="negative dimension"), trial.refusing_failed_allocations():
        torch.empty(-1)
