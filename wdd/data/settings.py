"""The `--data.*` flags, and the length of an epoch that follows from them."""

from dataclasses import dataclass

from wdd.errors import require

# The sources that are known by name, with their numbers of training images.
NAMED_SOURCES = {"cifar10": 50_000, "cifar100": 50_000, "fashion_mnist": 60_000, "digits": 1437}

_LEAST = {"batch_size": 2, "train_size": 2, "test_size": 1, "val_size": 0, "crop_padding": 0, "image_size": 1}
_OPTIONAL = {"train_size", "test_size", "image_size"}


@dataclass(frozen=True)
class DataSettings:
    """Which images to train on, and how to batch them.

    Args:
        source: cifar10, cifar100, fashion_mnist (all downloaded), digits (needs no network), or a folder:
            Hugging Face Parquet files, images in train/CLASS/ and test/CLASS/, or a torchvision root.
        batch_size: Images in a step, over all devices together.
        train_size: Train on this many images, from every class and the same for every seed. Null takes all.
        test_size: Test on this many images, chosen in the same way. Null takes all.
        val_size: Hold this many training images out for validation.
        crop_padding: Pad each training image with this many black pixels a side, then crop it at random.
        flip: Mirror each training image left to right with probability 1/2.
        image_size: Resize and centre-crop to a square of this side. Null keeps images of one size as they
            are, and brings mixed sizes to their median shorter side, at most 128.
        cache_dir: Where downloads and decoded images are kept. Null takes $WDD_CACHE_DIR, or else the
            user's cache folder.
    """

    source: str = "cifar10"
    batch_size: int = 512
    train_size: int | None = None
    test_size: int | None = None
    val_size: int = 0
    crop_padding: int = 0
    flip: bool = False
    image_size: int | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        require(self.source, "--data.source is empty. Give a data set's name or a folder.")
        require(self.cache_dir != "", "--data.cache_dir is empty. Give a folder, or leave the flag out.")
        require(isinstance(self.flip, bool), f"--data.flip must be true or false, not {self.flip!r}.")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            require(
                (value is None and name in _OPTIONAL) or (type(value) is int and value >= least),
                f"--data.{name} must be a whole number of at least {least}, not {value!r}.",
            )


def steps_per_epoch(images: int, batch_size: int) -> int:
    """A short last batch is kept, but a single image joins the batch before it: batch norm needs two.

    >>> steps_per_epoch(50_000, 512), steps_per_epoch(513, 512), steps_per_epoch(514, 512)
    (98, 1, 2)
    """
    full, rest = divmod(images, batch_size)
    return max(1, full + (rest > 1))
