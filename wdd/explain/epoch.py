"""The optimizer steps in an epoch, found without opening the data."""

from dataclasses import dataclass

from wdd.config.flags import Flags
from wdd.config.trainer import TrainerConfig
from wdd.data.settings import NAMED_SOURCES, ImageSettings, steps_per_epoch
from wdd.errors import InputError, require

DATA_FLAGS = ("data.source", "data.batch_size", "data.train_size", "data.val_size")


@dataclass(frozen=True)
class Epoch:
    """An epoch of the run that `flags` describe.

    Attributes:
        given: Its steps, where the user has counted them.
        of_fit: Whether the flags come from a config, so that what they leave out is at `fit`'s default.
    """

    flags: Flags
    given: int | None
    of_fit: bool

    def steps(self) -> int:
        if self.given is not None:
            require(self.given >= 1, f"--steps_per_epoch must be at least 1, not {self.given}")
            return self.given
        return self._count(self._images(), self._batch_size())

    def resized(self, batch_size: int | None, train_size: int | None) -> float | None:
        """Its steps at another batch size or data set size. None if neither changes."""
        for name, size in {"batch_size": batch_size, "train_size": train_size}.items():
            require(size is None or size >= 2, f"--new_{name} must be at least 2, not {size}")
        if not (batch_size or train_size):
            return None
        if self.given is None:
            return self._count(train_size or self._images(), batch_size or self._batch_size())
        more_data = _growth("train_size", self._images(), train_size) if train_size else 1
        larger_batch = _growth("batch_size", self._batch_size(), batch_size) if batch_size else 1
        return max(1, self.given * more_data / larger_batch)

    def _count(self, images: int | None, batch_size: int | None) -> int:
        if images is None or batch_size is None:
            source = self.flags.get("data.source")
            cause = f"the size of {source} is not known without reading it: " if source and not images else ""
            raise InputError(f"{cause}give --steps_per_epoch, or --train_size and --batch_size")
        return TrainerConfig.read(self.flags).length(steps_per_epoch(images, batch_size)).steps_per_epoch

    def _data(self) -> ImageSettings:
        given = [flag for flag in DATA_FLAGS if flag in self.flags]
        return ImageSettings(**{flag.removeprefix("data."): self.flags[flag] for flag in given})

    def _batch_size(self) -> int | None:
        return self._data().batch_size if self.of_fit or "data.batch_size" in self.flags else None

    def _images(self) -> int | None:
        if not (self.of_fit or "data.source" in self.flags):
            return self._data().train_size
        data = self._data()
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
