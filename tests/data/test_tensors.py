import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdd
from wdd.data import ImageSettings, Place, TrainBatches
from wdd.data.images.split import Split
from wdd.errors import InputError


def numbered(count):
    return torch.arange(count)[:, None] * torch.ones(3), torch.arange(count)


@given(count=st.integers(2, 40), world_size=st.integers(1, 3), spare=st.integers(0, 9))
def test_order_and_shares_are_those_of_images(count, world_size, spare):
    size, place = 2 * world_size + spare, Place(world_size - 1, world_size)
    data = wdd.TensorData(train=numbered(count), held_out=numbered(5), batch_size=size)
    split = Split(torch.zeros(count, 1, 1, 1, dtype=torch.uint8), torch.arange(count))
    ours = data.train_batches(4, place)
    theirs = TrainBatches(split, ImageSettings(batch_size=size), seed=4, **place._asdict())
    assert sum(map(ours.size, range(data.batches_per_epoch))) == count
    for index in range(data.batches_per_epoch):
        (inputs, targets, share), expected = ours.batch(1, index), theirs.batch(1, index)
        assert inputs[:, 0].tolist() == targets.tolist() == expected.targets.tolist()
        assert share == expected.share


def test_held_out_examples_come_once_over_the_ranks_and_survive_changes_in_place():
    data = wdd.TensorData(train=numbered(4), held_out=numbered(7), batch_size=2)
    for _ in range(2):
        batches = [batch for rank in range(3) for batch in data.held_out_batches(Place(rank, 3))]
        assert sorted(torch.cat([batch.inputs[:, 0] for batch in batches]).tolist()) == list(range(7))
        for batch in batches:
            batch.inputs.zero_()


def test_the_fingerprint_follows_values_types_and_batch_size_but_not_strides():
    inputs, targets = torch.rand(6, 3), torch.rand(6, 2)

    def fingerprint(inputs, batch_size=2):
        return wdd.TensorData((inputs, targets), (targets.new_ones(6, 3), targets), batch_size).fingerprint

    assert fingerprint(inputs) == fingerprint(inputs.T.contiguous().T) == fingerprint(inputs.numpy())
    others = [inputs.flip(0), inputs.bfloat16(), inputs.view(torch.int32)]
    assert len({fingerprint(inputs), fingerprint(inputs, 3), *map(fingerprint, others)}) == 5


@pytest.mark.parametrize(("targets", "outputs"), [([0, 4], 5), ([0.5, 4.0], 1), ([[0.0] * 3] * 2, 3)])
def test_the_number_of_outputs(targets, outputs):
    examples = torch.ones(2, 1), torch.tensor(targets)
    assert wdd.TensorData(examples, examples, 2).num_outputs == outputs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"train": torch.ones(2, 3)}, "must be a pair"),
        ({"train": (torch.ones(4, 3), torch.ones(5))}, "4 inputs and 5 targets"),
        ({"held_out": numbered(0)}, "at least one"),
        ({"held_out": (torch.ones(4, 3), torch.ones(4, 1))}, r"targets have the shape \[4\] in train"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(InputError, match=message):
        wdd.TensorData(**{"train": numbered(4), "held_out": numbered(4), "batch_size": 2, **changes})


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    for snippet in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M):
        exec(snippet, names := {})
        assert len(names["batches"]) == names["data"].batches_per_epoch == 12
