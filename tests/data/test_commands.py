"""The data's checks and opening lines, as a user of `wdd fit` and `wdd test` meets them."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.data.examples import DATA, encode, random_data, write, write_folders
from tests.running import result, wdd

pytestmark = pytest.mark.usefixtures("workplace")


def pooling(num_classes):
    return nn.Sequential(nn.Conv2d(3, num_classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Greedy(nn.Sequential):
    """Asks for more memory than any machine has, once it is given more than the trial's two images."""

    def __init__(self, num_classes):
        super().__init__(*pooling(num_classes))

    def forward(self, images):
        torch.empty(2**60 * (len(images) > 2))
        return super().forward(images)


def fit(source, network="pooling"):
    flags = ["--data.source", source, "--model.network", f"{__name__}.{network}", "--trainer.max_epochs", 2]
    return wdd("fit", "--config", "demo.yaml", "--run_dir", "run", "--trainer.accelerator", "cpu", *flags)


def test_an_untidy_folder_trains_at_its_size_and_says_what_was_left_out(root, capsys):
    data = random_data(shape=(130, 130))
    write_folders(root, {"train": data["train"], "val": data["test"]}, suffix="")
    write(root / "train/ant/odd.png", encode(data["train"][0][0][:, 1:]))
    write(root / "train/ant/ant_boxes.txt", b"0 0 9 9")
    write(root / "test/images/test_0.png", encode(data["test"][0][0]))
    assert fit(root) == 0
    opening = " ".join(capsys.readouterr().out.split())
    assert "13 training and 6 test images of 130×130" in opening
    assert "left out test/, train/ant/ant_boxes.txt" in opening
    assert result("run")["data_facts"]["image_size"] == [130, 130]


def test_ruined_data_never_trains(root, capsys, tmp_path):
    deep = {split: (np.uint16(images[..., 0]), labels) for split, (images, labels) in DATA.items()}
    (write_folders(root / "linked", {"train": DATA["train"]}) / "test").symlink_to("train")
    for source, cause in (
        (write_folders(root / "deep", deep), "are blank"),
        (root / "linked", "also training"),
    ):
        assert fit(source) == 2
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_allocation_that_fails_in_training_is_a_refusal(root, capsys):
    assert fit(write_folders(root), "Greedy") == 2
    assert "out of memory" in capsys.readouterr().err
