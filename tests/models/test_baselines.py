from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.baselines import Plain, Tuned, TunedText


def brightness_classifier():
    network = nn.Sequential(nn.Conv2d(3, 2, 4), nn.Flatten())
    for weight in network.parameters():
        nn.init.zeros_(weight)
    return network


@pytest.mark.parametrize("baseline", [Plain, Tuned, partial(Tuned, bfloat16=True)])
def test_learns_and_counts_every_test_image(baseline):
    torch.manual_seed(0)
    labels = torch.arange(20) % 2
    images = (torch.randint(50, (20, 4, 4, 3)) + 200 * labels.view(-1, 1, 1, 1)).byte()
    test_labels = labels.clone()
    test_labels[-3:] ^= 1  # These are in the short last batch.
    assert baseline(images, labels, images, test_labels, 8, brightness_classifier, "cpu").epoch() == 3 / 20


def test_the_text_loop_learns_the_next_token_and_scores_every_test_window():
    torch.manual_seed(0)
    tokens = torch.arange(100) % 4
    windows = torch.stack([tokens[:9]] * 4 + [tokens[:9].flip(0)])  # the last is in a short batch of its own
    loop = TunedText(tokens, windows, 20, 4, lambda: nn.Embedding(4, 4, _weight=torch.zeros(4, 4)), "cpu")
    loss = loop.epoch()
    assert loop.network.weight.argmax(1).tolist() == [1, 2, 3, 0]
    expected = nn.functional.cross_entropy(loop.network(windows[:, :-1]).mT, windows[:, 1:])
    assert loss == pytest.approx(expected.item())
