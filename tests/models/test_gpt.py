"""`gpt` against torch's own transformer layers."""

import pytest
import torch
from torch import nn

import wdd
from wdd.errors import InputError

STOCK_NAMES = {
    "attention_norm.weight": "norm1.weight",
    "attention.qkv.weight": "self_attn.in_proj_weight",
    "attention.out.weight": "self_attn.out_proj.weight",
    "mlp_norm.weight": "norm2.weight",
    "mlp_in.weight": "linear1.weight",
    "mlp_out.weight": "linear2.weight",
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("length", [1, 5, 7])
def test_it_is_a_causal_pre_norm_transformer_with_a_tied_head(length):
    network = wdd.gpt(11, context=7, layers=2, heads=3, width=12).double()
    for weight in network.parameters():
        nn.init.normal_(weight, std=0.5)
    tokens, embedding = torch.randint(11, (4, length)), network.token_embedding.weight
    stream = embedding[tokens] + network.position_embedding.weight[:length]
    mask = nn.Transformer.generate_square_subsequent_mask(length, dtype=torch.float64)
    for block in network.blocks:
        stock = nn.TransformerEncoderLayer(
            12, 3, 48, 0, "gelu", batch_first=True, norm_first=True, bias=False
        )
        stock.double().load_state_dict(
            {STOCK_NAMES[name]: value for name, value in block.state_dict().items()}
        )
        stream = stock(stream, mask)
    torch.testing.assert_close(network(tokens), network.norm(stream) @ embedding.T)


def test_initial_weights_follow_the_recipe():
    for name, weight in wdd.gpt().named_parameters():
        if weight.ndim == 1:
            assert weight.eq(1).all()
        else:
            deviation = 0.02 / 8**0.5 if "attention.out" in name or "mlp_out" in name else 0.02
            assert weight.std().item() == pytest.approx(deviation, rel=0.03)


def test_dropout_acts_only_in_training():
    network, tokens = wdd.gpt(layers=1, dropout=0.5), torch.arange(8)[None]
    assert not torch.equal(network(tokens), network(tokens))
    assert torch.equal(network.eval()(tokens), network(tokens))


@pytest.mark.parametrize(("name", "value"), [("heads", 3), ("layers", 0), ("width", 1.5), ("dropout", 1)])
def test_refuses_bad_arguments(name, value):
    with pytest.raises(InputError, match=name):
        wdd.gpt(**{name: value})
