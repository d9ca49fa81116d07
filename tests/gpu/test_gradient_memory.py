import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wdd.training.capture.gradients import GradientMemory


@st.composite
def parameters(draw):
    shape = draw(st.lists(st.integers(1, 5), max_size=4))
    order = draw(st.permutations(range(len(shape))))
    return torch.zeros(shape, dtype=draw(st.sampled_from([torch.float32, torch.bfloat16]))).permute(order)


@given(st.lists(parameters(), min_size=1, max_size=6))
def test_each_view_is_laid_out_like_its_parameter_and_overlaps_no_other(params):
    memory = GradientMemory(params)
    for param in params:
        view = memory.views[param].add_(1)
        assert (view.shape, view.stride(), view.dtype) == (param.shape, param.stride(), param.dtype)
        assert view.data_ptr() % 16 == 0
    values = torch.cat([block.float() for block in memory.blocks])
    assert (values.max(), values.sum()) == (1, sum(param.numel() for param in params))


def test_an_eager_rank_that_lacks_a_gradient_is_refused_unless_the_parameter_is_frozen():
    used, unused = (torch.ones(2, requires_grad=True) for _ in range(2))
    memory = GradientMemory([used, unused])
    used.sum().backward()
    with pytest.raises(ValueError, match="ddp_find_unused_parameters_true"):
        memory.take_in_eager_gradients()
    unused.requires_grad = False
    memory.take_in_eager_gradients()
    assert used.grad is memory.views[used]
