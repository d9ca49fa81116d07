"""Each way of convolving against torch's own convolution in float64."""

from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.models.errors import relative_error
from wdd.models.cpu import conv as kernels
from wdd.models.cpu import speed_up, toom_cook
from wdd.models.cpu.conv import LARGE_SIDE, MIN_BATCH
from wdd.models.cpu.products import nchw, nhwc


def conv3x3(inputs, outputs, stride=1):
    return kernels.Conv3x3(inputs, outputs, 3, stride, padding=1, bias=False)


def projection(inputs, outputs, stride):
    return kernels.Projection(inputs, outputs, 1, stride, bias=False)


def compare(conv, images):
    """Pairs of (ours, float64 reference) for the output, the input's gradient and the weight's."""
    ours = images.requires_grad_(), conv.weight
    exact = [tensor.detach().double().contiguous().requires_grad_() for tensor in ours]
    output, expected = conv(images), F.conv2d(*exact, stride=conv.stride, padding=conv.padding)
    assert output.shape == expected.shape
    upstream = torch.randn_like(output)
    return zip(
        (output, *torch.autograd.grad(output, ours, upstream)),
        (expected, *torch.autograd.grad(expected, exact, upstream.double())),
        strict=True,
    )


def assert_matches(conv, images, tolerance=1e-5):
    for actual, expected in compare(conv, images):
        assert relative_error(actual, expected) < tolerance
        # Adam would blow rounding noise up into full steps for taps that only ever meet padding.
        assert not actual[expected == 0].any()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("batch", [3, MIN_BATCH])
@pytest.mark.parametrize(("kind", "stride"), [(conv3x3, 1), (conv3x3, 2), (projection, 2)])
def test_every_small_map(kind, stride, batch):
    conv = kind(5, 7, stride)
    for height, width in product(range(1, 10), repeat=2):
        assert_matches(conv, torch.randn(batch, 5, height, width))


@given(
    kind=st.sampled_from([conv3x3, projection]),
    stride=st.integers(1, 2),
    shape=st.tuples(
        st.integers(MIN_BATCH, 3 * MIN_BATCH), st.integers(1, 20), st.integers(1, 11), st.integers(1, 9)
    ),
    outputs=st.integers(1, 20),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_batch_and_channels(kind, stride, shape, outputs, memory_format):
    torch.manual_seed(0)
    conv = kind(shape[1], outputs, stride).to(memory_format=memory_format)
    # With one channel a gradient is nine numbers, whose rounding does not average out.
    assert_matches(conv, torch.randn(shape).to(memory_format=memory_format), tolerance=5e-5)


@pytest.mark.parametrize(("channels", "side"), [(64, 8), (128, 4), (256, 2)])
def test_accuracy_on_the_papers_maps(channels, side):
    assert_matches(conv3x3(channels, channels), torch.randn(128, channels, side, side).relu())


@pytest.mark.parametrize("height", [5, 12])
def test_every_width_of_a_tiled_map(height):
    """A weight's gradient sums over the whole map, so its rounding grows with the map."""
    conv = conv3x3(5, 7)
    for width in range(9, LARGE_SIDE + 2):
        assert_matches(conv, torch.randn(MIN_BATCH + width % 3, 5, height, width), tolerance=5e-5)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # From inside torch's forward mode.
@pytest.mark.parametrize(
    ("convolve", "shape"),
    [
        (toom_cook.convolve_whole, (2, 4)),
        (toom_cook.convolve_rows, (2, 8)),
        (toom_cook.convolve_rows, (3, 19)),
    ],
)
def test_toom_cook_is_exact_with_every_derivative(convolve, shape):
    maps = torch.randn(2, *shape, 2, dtype=torch.float64, requires_grad=True)
    kernel = torch.randn(3, 3, 3, 2, dtype=torch.float64, requires_grad=True)
    expected = nhwc(F.conv2d(nchw(maps), nchw(kernel), padding=1))
    assert relative_error(convolve(maps, kernel), expected) < 1e-13
    assert torch.autograd.gradcheck(convolve, (maps, kernel), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(convolve, (maps, kernel), fast_mode=True)


@pytest.mark.parametrize("side", [1, 2, 3, 4, 8, 9, 16, 17])
@pytest.mark.parametrize(("kind", "stride"), [(conv3x3, 1), (conv3x3, 2), (projection, 2)])
def test_autocast_rounds_no_worse_than_bfloat16(kind, stride, side):
    conv, images = kind(16, 16, stride), torch.randn(MIN_BATCH + side % 2, 16, side, side)
    conv.forward = torch.autocast("cpu", torch.bfloat16)(conv.forward)
    assert conv(images).dtype == torch.bfloat16
    assert_matches(conv, images, tolerance=2**-8)


def test_trains_after_inference_mode():
    conv, images = conv3x3(4, 4), torch.randn(MIN_BATCH + 1, 4, 4, 4)
    with torch.inference_mode():
        conv(images)
    assert_matches(conv, images)


def test_torch_func_differentiates_it():
    conv, images = conv3x3(4, 4), torch.randn(MIN_BATCH, 4, 4, 4)
    actual = torch.func.grad(lambda x: conv(x).square().sum())(images)
    expected = torch.func.grad(lambda x: F.conv2d(x, conv.weight, padding=1).square().sum())(images)
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(torch.backends.mkldnn, "enabled", False), (torch.backends.mkldnn.conv, "fp32_precision", "bf16")],
)
def test_stock_convolution_runs_when_onednn_is_off_or_imprecise(request, owner, name, value):
    # monkeypatch would try to undo the precision by deleting it.
    request.addfinalizer(partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, value)
    conv, images = conv3x3(4, 4), torch.randn(MIN_BATCH, 4, 8, 8)
    assert torch.equal(conv(images), F.conv2d(images, conv.weight, padding=1))


def test_another_network_keeps_its_outputs_when_sped_up():
    convolutions = [
        nn.Conv2d(64, 64, 3, padding=1, bias=False),
        nn.Conv2d(64, 64, 3, stride=2, padding=1, bias=False),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3, padding=1, bias=False, groups=2),
        nn.Conv2d(64, 64, 3, padding=1, bias=False, padding_mode="reflect"),
        nn.Conv2d(64, 64, 3, padding=2, dilation=2, bias=False),
    ]
    network, images = nn.Sequential(*convolutions), torch.randn(MIN_BATCH, 64, 8, 8)
    expected = network(images)
    speed_up(network)
    assert [type(conv) for conv in network] == [kernels.Conv3x3] * 2 + [nn.Conv2d] * 4
    assert relative_error(network(images), expected) < 1e-5


@pytest.mark.parametrize("side", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(("kind", "stride"), [(conv3x3, 1), (conv3x3, 2), (projection, 2)])
def test_the_output_can_be_changed_in_place(kind, stride, side):
    conv, images = kind(4, 4, stride), torch.randn(MIN_BATCH, 4, side, side)
    expected = nn.Conv2d.forward(conv, images).relu().sum()
    gradients = [
        torch.autograd.grad(total, conv.weight)[0] for total in (conv(images).relu_().sum(), expected)
    ]
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("kind", [conv3x3, projection])
@pytest.mark.parametrize(
    "edits",
    [
        {"bias": nn.Parameter(torch.ones(4))},
        {"dilation": (2, 2), "padding": (2, 2)},
        {"padding": (0, 1)},
        {"stride": (1, 2)},
        {"padding_mode": "reflect"},
    ],
)
def test_an_edited_convolution_runs_as_edited(kind, edits):
    conv, images = kind(4, 4, 2), torch.randn(MIN_BATCH, 4, 4, 4)
    assert torch.equal(conv(images[0]), nn.Conv2d.forward(conv, images[0]))
    for name, value in edits.items():
        setattr(conv, name, value)
    assert torch.equal(conv(images), nn.Conv2d.forward(conv, images))
