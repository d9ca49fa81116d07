"""How a task's module runs its one step function: forward and backward to train, forward to test."""

from collections.abc import Callable

from torch import Tensor

# From a batch's inputs and targets, its mean loss and its scores: a vector of sums over the batch.
StepFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Passes:
    """Runs `step` eagerly. On a GPU, `fit` swaps in a subclass that replays CUDA graphs of the same `step`.

    Args:
        training_step: What to run in place of `step` when training, such as `step` compiled.
    """

    def __init__(self, step: StepFunction, training_step: StepFunction | None = None) -> None:
        self.step, self.training_step = step, training_step or step

    def train(self, inputs: Tensor, targets: Tensor, share: float = 1.0) -> tuple[Tensor, Tensor]:
        """The loss times `share`, for `backward`, and the scores. The next pass may overwrite both."""
        loss, scores = self.training_step(inputs, targets)
        return loss if share == 1 else loss * share, scores.detach()

    def backward(self, loss: Tensor) -> None:
        """Give the weights the gradients of the latest `train`, whose loss Lightning has scaled since."""
        loss.backward()

    def test(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The scores of a held-out batch, which are the caller's to keep."""
        return self.step(inputs, targets)[1]
