"""`resnet18`, with and without the CPU's kernels, against torchvision's."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models.errors import relative_error
from wdd.errors import InputError
from wdd.models.cpu import speed_up
from wdd.models.cpu.conv import MIN_BATCH
from wdd.models.resnet import resnet18


@pytest.fixture(scope="module")
def originals():
    """Our network and torchvision's for each stem, from the same seed."""
    pairs = {}
    for stem in "imagenet", "cifar":
        torch.manual_seed(0)
        ours = resnet18(stem=stem)
        torch.manual_seed(0)
        theirs = torchvision.models.resnet18(num_classes=10)
        if stem == "cifar":
            theirs.conv1, theirs.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        pairs[stem] = ours, theirs
    return pairs


@pytest.fixture
def pair(originals):
    """Gives fresh copies of a stem's two networks."""
    torch.manual_seed(1)

    def copies(stem="imagenet", sped_up=True):
        ours, theirs = copy.deepcopy(originals[stem])
        if sped_up:
            speed_up(ours)
        return ours, theirs

    return copies


def step(network, images):
    """The logits, and every gradient and every buffer each as one vector."""
    logits = network(images)
    F.cross_entropy(logits, torch.arange(len(images), device=images.device) % 10).backward()
    gradients = torch.cat([weight.grad.flatten() for weight in network.parameters()])
    return logits, gradients, torch.cat([buffer.flatten() for buffer in network.buffers()])


def assert_same_step(ours, theirs, images, tolerance):
    for actual, expected in zip(step(ours, images), step(theirs, images), strict=True):
        assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("stem", ["imagenet", "cifar"])
def test_same_initial_state_in_the_same_order(pair, stem):
    ours, theirs = pair(stem)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize(
    ("stem", "size"),
    [("imagenet", (8, 8)), ("imagenet", (32, 32)), ("imagenet", (19, 67)), ("cifar", (9, 12))],
)
def test_float64_step_is_torchvisions(pair, stem, size):
    ours, theirs = (network.double() for network in pair(stem, sped_up=size != (8, 8)))
    assert_same_step(ours, theirs, torch.randn(4, 3, *size, dtype=torch.float64), 1e-10)


@pytest.mark.parametrize(
    ("stem", "size", "memory_format"),
    [
        ("imagenet", (8, 8), torch.channels_last),
        ("imagenet", (28, 28), torch.contiguous_format),
        ("imagenet", (32, 32), torch.channels_last),
        ("imagenet", (64, 64), torch.channels_last),
        ("cifar", (5, 8), torch.contiguous_format),
    ],
)
def test_float32_step_is_torchvisions(pair, monkeypatch, stem, size, memory_format):
    # One value that rounds to the other side of a ReLU's kink, or of a tie in the pooling, moves the
    # gradient by 1e-3, in torchvision too. Smooth stand-ins allow a tight comparison; the float64 test has
    # the real ones.
    ours, theirs = (network.to(memory_format=memory_format) for network in pair(stem))
    for owner, name in (F, "relu"), (torch.Tensor, "relu"), (torch.Tensor, "relu_"):
        monkeypatch.setattr(owner, name, lambda maps, inplace=False: F.silu(maps))
    ours.maxpool = theirs.maxpool = nn.Identity() if stem == "cifar" else nn.AvgPool2d(1, stride=2)
    assert_same_step(ours, theirs, torch.randn(MIN_BATCH, 3, *size).to(memory_format=memory_format), 1e-4)
    for weight in ours.parameters():
        assert weight.grad.stride() == weight.stride()


def test_evaluation_is_torchvisions(pair):
    ours, theirs = pair()
    images = torch.randn(MIN_BATCH, 3, 32, 32)
    with torch.inference_mode():
        assert relative_error(ours(images), theirs(images)) < 3e-5
        assert relative_error(ours.eval()(images), theirs.eval()(images)) < 1e-5
        assert relative_error(ours(images[:1]), theirs(images[:1])) < 1e-5


def test_steps_repeat_exactly_and_unused_weights_get_zeros(pair):
    images = torch.randn(MIN_BATCH, 3, 32, 32)
    first, second = (step(pair()[0], images) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert (first[1] == 0).sum() >= 6_946_816


def test_bfloat16_autocast_is_as_close_as_torchvisions(pair):
    # On smaller images a strided convolution meets a 1×1 map, and torch's bfloat16 kernel then leaves part of
    # the weight's gradient unwritten.
    images = torch.randn(MIN_BATCH, 3, 32, 32)
    exact = step(pair()[1], images)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (step(network, images) for network in pair())
    for actual, stock, expected in zip(ours, theirs, exact, strict=True):
        assert relative_error(actual, expected) < 1.5 * relative_error(stock, expected)


def test_sync_batch_norm_conversion(pair):
    ours, theirs = pair()
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(ours)
    assert sum(isinstance(module, nn.SyncBatchNorm) for module in ours.modules()) == 20
    images = torch.randn(2, 3, 32, 32)
    assert relative_error(ours.eval()(images), theirs.eval()(images)) < 1e-5


def test_compiles_to_one_graph(pair):
    ours, theirs = pair()
    ours.compile(backend="eager", fullgraph=True)
    images = torch.randn(MIN_BATCH, 3, 32, 32)
    assert relative_error(ours(images), theirs(images)) < 3e-5


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda network: torch.jit.trace(network, torch.randn(MIN_BATCH, 3, 32, 32)),
    ],
)
def test_tracers_give_a_network_for_any_size(pair, convert):
    ours, theirs = (network.eval() for network in pair())
    images = torch.randn(2, 3, 64, 64)
    assert relative_error(convert(ours)(images), theirs(images)) < 1e-5


def test_other_devices_need_no_values_and_no_host_tensors():
    with torch.device("meta"):
        network = resnet18(num_classes=100)
    logits, gradients, _ = step(network, torch.empty(512, 3, 32, 32, device="meta"))
    assert logits.shape == (512, 100)
    assert gradients.is_meta


def test_other_devices_run_the_same_operations_as_without_the_cpus_kernels(pair):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations[-1].append(operation)
            return operation(*args, **kwargs or {})

    operations = []
    for sped_up in (False, True):
        network = pair(sped_up=sped_up)[0].to("meta")
        operations.append([])
        with Recorder():
            network(torch.empty(MIN_BATCH, 3, 32, 32, device="meta"))
    assert operations[0] == operations[1]
    assert operations[1].count(torch.ops.aten.convolution.default) == 20


@pytest.mark.gpu
def test_cuda_step_is_torchvisions(pair):
    ours, theirs = (
        network.to("cuda", torch.float64, memory_format=torch.channels_last) for network in pair()
    )
    assert_same_step(
        ours, theirs, torch.randn(MIN_BATCH, 3, 32, 32, dtype=torch.float64, device="cuda"), 1e-10
    )


@pytest.mark.parametrize(("name", "value"), [("stem", "mnist"), ("num_classes", 0)])
def test_refuses_bad_arguments(name, value):
    with pytest.raises(InputError, match=name):
        resnet18(**{name: value})
