import pytest
import torch
import torchvision
from torch import nn

from wdd.models.resnet import resnet18


@pytest.mark.parametrize("size", [8, 32, 45])
def test_matches_torchvision(size):
    torch.manual_seed(0)
    ours = resnet18().double()
    torch.manual_seed(0)
    theirs = torchvision.models.resnet18(num_classes=10).double()
    images = torch.randn(4, 3, size, size, dtype=torch.float64)
    for network in ours, theirs:
        nn.functional.cross_entropy(network(images), torch.arange(4)).backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
