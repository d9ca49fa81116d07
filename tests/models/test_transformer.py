"""A transformer with the CPU's kernels against itself without them, in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import wdd
from tests.models.errors import relative_error
from wdd.models.cpu import speed_up


def sped_up(network):
    speed_up(network := copy.deepcopy(network))
    return network


def step(network, tokens, bfloat16=False):
    """The logits, and all gradients as one vector."""
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        logits = network(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten())
    return logits, torch.cat(
        [each.flatten() for each in torch.autograd.grad(loss, list(network.parameters()))]
    )


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = wdd.gpt(layers=1)
    with torch.no_grad():
        network.blocks[0].attention.qkv.weight.mul_(8)  # attention as sharp as a trained network's
    return network


@given(batch=st.integers(1, 9), length=st.integers(1, 70), bias=st.booleans(), transposed=st.booleans())
def test_a_linear_layer_of_any_shape(batch, length, bias, transposed):
    torch.manual_seed(0)
    stock, inputs = nn.Linear(131, 257, bias), torch.randn(batch, length, 131, requires_grad=True)
    results = []
    for layer, dtype in ((sped_up(stock), torch.float32), (stock.double(), torch.float64)):
        output = layer(inputs.to(dtype).transpose(0, int(transposed))).tanh_()
        results.append([output, *torch.autograd.grad(output.sum(), [inputs, *layer.parameters()])])
    assert max(map(relative_error, *results)) < 1e-5


def test_the_gpt_in_float32(network):
    tokens = torch.randint(65, (12, 64))
    assert max(map(relative_error, step(sped_up(network), tokens), step(network.double(), tokens))) < 1e-5


@pytest.mark.parametrize("length", [1, 33, 64])
def test_the_gpt_in_bfloat16_rounds_within_one_and_a_half_times_torchs_kernels(network, length):
    tokens = torch.randint(65, (12, length))
    ours, stock = (step(each, tokens, bfloat16=True) for each in (sped_up(network), network))
    for actual, theirs, exact in zip(ours, stock, step(network.double(), tokens), strict=True):
        assert relative_error(actual, exact) < 1.5 * relative_error(theirs, exact)


def test_attention_keeps_its_dropout_in_bfloat16():
    attention, stream = sped_up(wdd.gpt(layers=1, dropout=0.5)).blocks[0].attention, torch.randn(2, 8, 128)
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(attention(stream), attention(stream))


def test_it_compiles_to_one_graph(network):
    tokens = torch.randint(65, (12, 64))
    compiled = torch.compile(sped_up(network), backend="eager", fullgraph=True)
    assert torch.equal(compiled(tokens), network(tokens))
