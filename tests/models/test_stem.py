"""The fused stem against torch's three layers in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import wdd
from tests.models.errors import relative_error
from wdd.models.cpu import speed_up
from wdd.models.cpu.conv import MIN_BATCH
from wdd.models.cpu.stem import fused_stem


@given(batch=st.integers(2, 150), height=st.integers(3, 33), width=st.integers(3, 33), training=st.booleans())
def test_outputs_gradients_and_statistics(batch, height, width, training):
    torch.manual_seed(batch)
    stock = nn.Sequential(nn.Conv2d(3, 5, 7, 2, 3, bias=False), nn.BatchNorm2d(5), nn.MaxPool2d(3, 2, 1))
    for tensor in (stock[1].weight, stock[1].bias, stock[1].running_mean):
        nn.init.normal_(tensor)  # negative scales too, which turn the maximum into a minimum
    fused = copy.deepcopy(stock.double().train(training))
    images = torch.randn(batch, 3, height, width, dtype=torch.float64) + 1
    expected, output = stock(images), fused_stem(images, fused[0], fused[1])
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        (output, torch.autograd.grad(output, list(fused.parameters()), upstream), fused.state_dict()),
        (expected, torch.autograd.grad(expected, list(stock.parameters()), upstream), stock.state_dict()),
    )


@pytest.mark.parametrize("hooked", [False, True])
def test_the_network_is_the_same_with_it_and_keeps_its_hooks(hooked):
    torch.manual_seed(0)
    network, images, calls = wdd.resnet18(), torch.randn(MIN_BATCH, 3, 32, 32), []
    expected = network(images)
    speed_up(network)
    if hooked:
        network.bn1.register_forward_hook(lambda *_: calls.append(1))
    assert relative_error(network(images), expected) < 1e-4
    assert len(calls) == hooked


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("conv1", nn.Conv2d(3, 64, 3, padding=1, bias=False)),
        ("conv1", nn.Conv2d(3, 64, 7, 2, 3)),
        ("conv1", nn.Conv2d(3, 64, 7, 2, 3, dilation=2, bias=False)),
        ("conv1", nn.Conv2d(3, 64, 7, 2, 3, padding_mode="reflect", bias=False)),
        ("bn1", nn.BatchNorm2d(64, momentum=None)),
        ("bn1", nn.BatchNorm2d(64, affine=False)),
        ("bn1", nn.BatchNorm2d(64, track_running_stats=False)),
        ("maxpool", nn.MaxPool2d(2)),
        ("maxpool", nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    ],
)
def test_an_edited_stem_runs_as_edited(name, layer):
    network, images = wdd.resnet18(), torch.randn(MIN_BATCH, 3, 16, 16)
    setattr(network, name, layer)
    expected = network.stem(images)
    speed_up(network)
    assert torch.equal(network.stem(images), expected)
