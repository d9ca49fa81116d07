"""A GPT-2-style language model with no biases. Its defaults are those of nanoGPT's recipe for a CPU."""

import math

from torch import Tensor, nn
from torch.nn import functional as F

from wdd.errors import require

_INITIAL_STD = 0.02


class Attention(nn.Module):
    """Each position gathers from itself and from the positions before it."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, stream: Tensor) -> Tensor:
        # Each of the three is (batch, heads, positions, width / heads).
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(stream).chunk(3, dim=2)
        )
        return self.out(self.attend(query, key, value).transpose(1, 2).flatten(2))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)


class Block(nn.Module):
    """Attention, then a two-layer perceptron. Each reads the normalised stream, and adds to the stream."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention = Attention(width, heads, dropout)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, stream: Tensor) -> Tensor:
        stream = stream + self.dropout(self.attention(self.attention_norm(stream)))
        return stream + self.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(stream)))))


class GPT(nn.Module):
    """The network that `gpt` builds."""

    def __init__(
        self, num_classes: int, context: int, layers: int, heads: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(num_classes, width)
        self.position_embedding = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, num_classes, bias=False)
        self.head.weight = self.token_embedding.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # A layer adds two outputs to the stream. This scale keeps their sum alike at any depth.
                adds_to_stream = name.endswith("out.weight")
                nn.init.normal_(weight, std=_INITIAL_STD / math.sqrt(2 * layers if adds_to_stream else 1))

    def forward(self, tokens: Tensor) -> Tensor:
        length, positions = tokens.shape[1], self.position_embedding.weight
        if length > len(positions):
            raise ValueError(f"{length} tokens do not fit in a context of {len(positions)}.")
        stream = self.blocks(self.dropout(self.token_embedding(tokens) + positions[:length]))
        return self.head(self.norm(stream))


def gpt(
    num_classes: int = 65,
    context: int = 64,
    layers: int = 4,
    heads: int = 4,
    width: int = 128,
    dropout: float = 0.0,
) -> GPT:
    """Build a GPT, which takes tokens of (batch, length) to logits of (batch, length, num_classes).

    Args:
        num_classes: The size of the vocabulary.
        context: The most tokens that it takes at once.
        layers: The number of blocks.
        heads: The attention heads in a block. They divide `width` between them.
        width: The number of values at each position.
        dropout: The chance of dropping a value in training.

    >>> sum(weight.numel() for weight in gpt().parameters())
    804096
    """
    sizes = {"num_classes": num_classes, "context": context, "layers": layers, "heads": heads, "width": width}
    for name, size in sizes.items():
        require(
            type(size) is int and size >= 1, f"{name} must be a whole number of at least 1, not {size!r}."
        )
    require(width % heads == 0, f"width must be a multiple of heads, but {width} is not one of {heads}.")
    require(0 <= dropout < 1, f"dropout must be at least 0 and below 1, not {dropout}.")
    return GPT(num_classes, context, layers, heads, width, dropout)
