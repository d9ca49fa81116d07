"""A transformer's linear layers in float32, and the GPT's attention in bfloat16."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wdd.models.cpu.products import is_cpu_batch, onednn_dtype, onednn_linear
from wdd.models.gpt import Attention

# A product with fewer multiplications does not repay oneDNN's cost for each call.
MIN_MULTIPLICATIONS = 2**22
# The attention weights take memory as the square of the context. torch's kernel never stores them.
MAX_CONTEXT = 512


class TokenLinear(nn.Linear):
    """Multiplies a float32 batch of (sequences, tokens, features) with oneDNN."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, TorchScript needs this test in an `if` of its own
            if (
                is_cpu_batch(input, ndim=3)
                and onednn_dtype(input) == torch.float32
                and input.numel() * self.out_features >= MIN_MULTIPLICATIONS
            ):
                rows = onednn_linear(input.flatten(0, 1), self.weight, self.bias)
                return rows.unflatten(0, input.shape[:2])
        return F.linear(input, self.weight, self.bias)


class ProductAttention(Attention):
    """Attends by two batched products in bfloat16, where the backward pass of torch's kernel is slow."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _, _, length, width = query.shape
        if not (
            is_cpu_batch(query, ndim=4)
            and onednn_dtype(query) == torch.bfloat16
            and length <= MAX_CONTEXT
            and not (self.dropout and self.training)
        ):
            return super().attend(query, key, value)
        future = query.new_full((length, length), -torch.inf).triu_(1)
        scores = torch.baddbmm(future, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=width**-0.5)
        return torch.bmm(scores.softmax(dim=2), value.flatten(0, 1)).view(query.shape)
