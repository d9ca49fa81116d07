"""Language modelling: predicting each next token of a text."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from wdd.data import TextSettings
from wdd.data.base import Data
from wdd.models.cpu import speed_up
from wdd.models.gpt import gpt
from wdd.tasks.prediction import Prediction


class LanguageModel(Prediction):
    """Trains a network on windows of tokens, whose targets are the same windows one token on.

    Its metric is the loss, in nats a token.
    """

    DataSettings = TextSettings  # type: ignore[assignment]
    make_network: ClassVar[Callable[..., nn.Module]] = staticmethod(gpt)

    @classmethod
    def network_inputs(cls, data: Data, settings: Any) -> dict[str, Any]:
        return super().network_inputs(data, settings) | {"context": settings.context}

    def prepare(self, inputs: Tensor, may_move_weights: bool = False) -> None:
        super().prepare(inputs)
        speed_up(self.network)
