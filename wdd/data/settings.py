"""The `--data.*` flags, and the length of an epoch that follows from them. Needs neither torch nor NumPy."""

from dataclasses import dataclass, field

from wdd.errors import require

# The image sources that are known by name, with their numbers of training images.
NAMED_SOURCES = {"cifar10": 50_000, "cifar100": 50_000, "fashion_mnist": 60_000, "digits": 1437}
# The texts that are known by name, with their addresses and SHA-256 checksums.
NAMED_TEXTS = {
    "shakespeare": (
        "https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
        "/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    )
}

# Any other `--data.source` is a path.
SOURCE_NAMES = (*NAMED_SOURCES, *NAMED_TEXTS)

# A run is identified by its data's fingerprint, not by where the files lie.
_LOCATION = {"identity": False}

PerChannel = float | tuple[float, float, float]


@dataclass(frozen=True)
class ImageSettings:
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
        image_size: Resize and centre-crop to a square of this side. Null keeps the size that nearly all
            images have, and brings mixed sizes to their median shorter side, at most 128.
        cache_dir: Where downloads and decoded images are kept. Null takes $WDD_CACHE_DIR, or else the
            user's cache folder.
        mean: Subtract this from pixels that run from 0 to 1. One number, or three for red, green and blue:
            networks pretrained on ImageNet expect [0.485, 0.456, 0.406].
        std: Then divide by this. Networks pretrained on ImageNet expect [0.229, 0.224, 0.225].
    """

    source: str = field(default="cifar10", metadata=_LOCATION)
    batch_size: int = 512
    train_size: int | None = None
    test_size: int | None = None
    val_size: int = 0
    crop_padding: int = 0
    flip: bool = False
    image_size: int | None = None
    cache_dir: str | None = field(default=None, metadata=_LOCATION)
    mean: PerChannel = 0.5
    std: PerChannel = 0.5

    def __post_init__(self) -> None:
        _check_paths(self)
        _check_counts(self, batch_size=2, train_size=2, test_size=1, val_size=0, crop_padding=0, image_size=1)
        require(isinstance(self.flip, bool), f"--data.flip must be true or false, not {self.flip!r}.")
        for name in ("mean", "std"):
            value = getattr(self, name)
            numbers = tuple(value) if isinstance(value, list | tuple) else (value,) * 3
            require(
                len(numbers) == 3 and all(type(each) in (int, float) and 0 <= each <= 1 for each in numbers),
                f"--data.{name} must be one number or three, on a scale where white is 1, not {value!r}.",
            )
            require(name == "mean" or min(numbers) > 0, f"--data.std must be above 0, not {value!r}.")
            # One spelling for one setting, and a hashable one.
            object.__setattr__(self, name, numbers if len(set(numbers)) > 1 else numbers[0])


@dataclass(frozen=True)
class TextSettings:
    """Which text to train on, and how to batch it.

    Args:
        source: shakespeare (downloaded); a UTF-8 file, whose characters are the tokens and whose last tenth
            is held out; or a folder with nanoGPT's train.bin and val.bin.
        context: Tokens in a window.
        batch_size: Windows in a step, over all devices together.
        train_size: Train on the first so many tokens. Null takes all.
        test_size: Score at most this many held-out tokens, in windows spread evenly over the held-out text.
        vocab_size: The number of different tokens that the network can give. Null takes the largest token
            in the data, plus one.
        cache_dir: Where downloads and fingerprints are kept. Null takes $WDD_CACHE_DIR, or else the user's
            cache folder.
    """

    source: str = field(default="shakespeare", metadata=_LOCATION)
    context: int = 64
    batch_size: int = 12
    train_size: int | None = None
    test_size: int = 250_000
    vocab_size: int | None = None
    cache_dir: str | None = field(default=None, metadata=_LOCATION)

    def __post_init__(self) -> None:
        _check_paths(self)
        _check_counts(self, context=1, batch_size=1, vocab_size=2)
        # A window's last target is the token after it.
        _check_counts(self, train_size=self.context + 1, test_size=self.context)


def _check_paths(settings: ImageSettings | TextSettings) -> None:
    require(settings.source, "--data.source is empty. Give a data set's name or its path.")
    require(settings.cache_dir != "", "--data.cache_dir is empty. Give a folder, or leave the flag out.")
    for name in ("source", "cache_dir"):
        path = str(getattr(settings, name))
        require("\0" not in path, f"--data.{name} {path!r} has a NUL character, which no path can have.")


def _check_counts(settings: ImageSettings | TextSettings, **least: int) -> None:
    for name, minimum in least.items():
        value, default = getattr(settings, name), getattr(type(settings), name)
        require(
            (value is None and default is None) or (type(value) is int and value >= minimum),
            f"--data.{name} must be a whole number of at least {minimum}, not {value!r}.",
        )


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """A short last batch is kept, but a single example joins the batch before it: batch norm needs two.

    >>> steps_per_epoch(50_000, 512), steps_per_epoch(513, 512), steps_per_epoch(514, 512)
    (98, 1, 2)
    """
    full, rest = divmod(examples, batch_size)
    return max(1, full + (rest > 1))
