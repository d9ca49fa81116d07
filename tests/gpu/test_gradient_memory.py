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
