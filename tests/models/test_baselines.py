import pytest
import torch
from torch import nn

from benchmarks.baselines import Plain, Tuned


def brightness_classifier():
    network = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    for weight in network.parameters():
        nn.init.zeros_(weight)
    return network


@pytest.mark.parametrize("baseline", [Plain, Tuned])
def test_learns_and_counts_every_test_image(baseline):
    torch.manual_seed(0)
    labels = torch.arange(20) % 2
    images = (torch.randint(50, (20, 4, 4, 3)) + 200 * labels.view(-1, 1, 1, 1)).byte()
    test_labels = labels.clone()
    test_labels[-3:] ^= 1  # These are in the short last batch.
    assert baseline(images, labels, images, test_labels, 8, brightness_classifier, "cpu").epoch() == 3 / 20
