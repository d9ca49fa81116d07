"""How long a run is, found without opening its data."""

from dataclasses import dataclass

from wdd.config.run import RunConfig
from wdd.config.trainer import Length
from wdd.data.settings import NAMED_SOURCES, steps_per_epoch
from wdd.errors import InputError, require


@dataclass(frozen=True)
class Sizes:
    """What is known of a run's data. None is unknown.

    Attributes:
        steps_per_epoch: Where the user has counted them.
        has_epochs: False for a run that is counted in steps.
        why_unknown: Why `examples` is None, if the config names its data. It starts an error message.
    """

    config: RunConfig
    examples: int | None
    batch_size: int | None
    steps_per_epoch: int | None
    has_epochs: bool
    why_unknown: str = ""

    def length(self) -> Length:
        trainer = self.config.trainer
        if not self.has_epochs:
            return trainer.length(None)
        steps = self.steps_per_epoch or self._count(self.examples, self.batch_size)
        return Length(steps, steps, trainer.total_steps(steps))

    def resized(self, batch_size: int | None, examples: int | None) -> float | None:
        """The steps in an epoch, or in a run without epochs, at other sizes. None if neither changes."""
        if not (batch_size or examples):
            return None
        if self.has_epochs and not self.steps_per_epoch:
            return self._count(examples or self.examples, batch_size or self.batch_size)
        more_data = _growth("train_size", self.examples, examples) if examples else 1
        larger_batch = _growth("batch_size", self.batch_size, batch_size) if batch_size else 1
        return max(1, (self.steps_per_epoch or self.length().total_steps) * more_data / larger_batch)

    def _count(self, examples: int | None, batch_size: int | None) -> int:
        if examples is None or batch_size is None:
            raise InputError(
                f"{self.why_unknown}give --steps_per_epoch, or --train_size and --batch_size, "
                "or --steps for a run without epochs"
            )
        return self.config.trainer.length(steps_per_epoch(examples, batch_size)).steps_per_epoch


def training_images(config: RunConfig) -> int | None:
    """How many images a config trains on, if that is known without reading them."""
    data = config.data
    if data.source not in NAMED_SOURCES:
        return data.train_size
    total = NAMED_SOURCES[data.source]
    require(
        (data.train_size or 2) + data.val_size <= total,
        f"{data.source} has {total:,} training images, too few for --data.train_size and --data.val_size",
    )
    return data.train_size or total - data.val_size


def _growth(name: str, old: int | None, new: int) -> float:
    if old is None:
        raise InputError(f"--new_{name} needs the present --{name}")
    return new / old
