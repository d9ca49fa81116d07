"""Image classification, the paper's task."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from wdd.data import ImageSettings, load_images
from wdd.models.cpu import speed_up
from wdd.models.layout import fastest_layout, lay_out
from wdd.models.resnet import resnet18
from wdd.tasks.datamodule import DataModule
from wdd.tasks.prediction import Prediction


class Classifier(Prediction):
    """Trains a network on batches of (images, labels), and logs its `loss` and `error`.

    >>> import wdd
    >>> model = Classifier(wdd.resnet18(), optimizer=lambda params: wdd.Adam(params, weight_decay=0.1))
    >>> model(torch.zeros(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    metric, examples = "error", "images"
    DataSettings = ImageSettings  # type: ignore[assignment]
    make_network: ClassVar[Callable[..., nn.Module]] = staticmethod(resnet18)
    _layout = torch.contiguous_format

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.argmax(dim=1) != targets

    def outputs_of(self, network: nn.Module, inputs: Tensor) -> Any:
        return super().outputs_of(network, inputs.contiguous(memory_format=self._layout))

    def prepare(self, inputs: Tensor, may_move_weights: bool = False) -> None:
        super().prepare(inputs)
        if inputs.ndim == 4:
            self._layout = fastest_layout(self.network, inputs[:2])
        if self._layout == torch.channels_last:
            speed_up(self.network)
            if may_move_weights:
                lay_out(self.network, self._layout)


class ImageDataModule(DataModule):
    """The images that `wdd fit` would train on. The arguments are the `--data.*` flags of docs/data.md."""

    def __init__(self, source: str = "cifar10", *, seed: int | None = None, **settings: Any) -> None:
        super().__init__(load_images(ImageSettings(str(source), **settings)), seed)

    @property
    def num_classes(self) -> int:
        return self.data.num_outputs
