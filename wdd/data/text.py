"""A text as tokens, batched in windows: the characters of a UTF-8 file, or nanoGPT's prepared files."""

import hashlib
import json
import mmap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from wdd.atomic import replacing
from wdd.data.base import Batch, Batches, Data, Place
from wdd.data.cache import cache_folder, digest, download, file_states, user_path, wait_for_clock_tick
from wdd.data.memory import require_host_memory, send
from wdd.data.order import OrderedBatches, rank_part, require_enough_for_ranks, seeded
from wdd.data.settings import NAMED_TEXTS, TextSettings
from wdd.errors import InputError, require

_TOKEN = np.dtype("<u2")
_TOKEN_FILES = ("train.bin", "val.bin")
# The bytes of memory that each byte of a UTF-8 file takes while it is turned into tokens.
_BYTES_WHILE_READING = 10


class Tokens(NamedTuple):
    """The training or the held-out part of a text. `mapping` is the file that `values` lie in, if any."""

    values: np.ndarray
    checksum: str
    smallest: int
    largest: int
    mapping: mmap.mmap | None = None

    def windows(self, starts: np.ndarray, context: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The `context` tokens from each start and, as their targets, the token that follows each."""
        rows = self.values[starts[:, None] + np.arange(context + 1)]
        if self.mapping:
            # Otherwise every page that was ever read would count towards this process's memory.
            self.mapping.madvise(mmap.MADV_DONTNEED)
        pair = np.stack([rows[:, :-1], rows[:, 1:]], dtype=np.int64)
        inputs, targets = send(torch.from_numpy(pair), device)
        return inputs, targets


class TextData(Data):
    """A text. An example is a window of `context` tokens, and batches are int64 of (windows, context).

    Attributes:
        vocabulary: The character that each token stands for. None for nanoGPT's files, which do not say.
    """

    def __init__(
        self, settings: TextSettings, train: Tokens, held_out: Tokens, vocabulary: str | None, vocab_size: int
    ) -> None:
        self.settings, self.held_out, self.vocabulary = settings, held_out, vocabulary
        self.train = train._replace(values=train.values[: settings.train_size])
        context = settings.context
        windows = (len(held_out.values) - 1) // context
        scored = min(windows, settings.test_size // context)
        self._held_out_starts = np.arange(scored) * windows // scored * context

        self.fingerprint = digest([train.checksum, held_out.checksum])
        self.batches_per_epoch = None
        self.num_outputs = vocab_size
        self.held_out_sizes = {"test": scored}
        used, tested = len(self.train.values), scored * context
        self.facts = {
            "vocabulary": vocabulary,
            "vocab_size": vocab_size,
            "train_tokens": used,
            "test_tokens": tested,
        }
        self.summary = {
            "data": f"{used:,} training and {tested:,} held-out {'characters' if vocabulary else 'tokens'} "
            f"in windows of {context:,}, vocabulary of {vocab_size:,}"
        }
        left_out = []
        if used < len(train.values):
            left_out.append(f"{len(train.values) - used:,} training tokens (--data.train_size)")
        if scored < windows:
            left_out.append(f"{len(held_out.values) - tested:,} held-out tokens (--data.test_size)")
        if left_out:
            self.summary["left out"] = "; ".join(left_out)

    def train_batches(self, seed: int, place: Place) -> Batches:
        require_enough_for_ranks(self.settings.batch_size, place, each=1)
        return _RandomWindows(self.train, self.settings, seed, place)

    def held_out_batches(self, place: Place, split: str = "test") -> OrderedBatches:
        def examples(part: slice) -> tuple[Tensor, Tensor]:
            return self.held_out.windows(self._held_out_starts[part], self.settings.context, place.device)

        return OrderedBatches(self.held_out_sizes[split], self.settings.batch_size, place, examples)


class _RandomWindows:
    """Batches of windows that start anywhere in the text, drawn afresh for each step."""

    def __init__(self, tokens: Tokens, settings: TextSettings, seed: int, place: Place) -> None:
        self._tokens, self._settings, self._seed, self._place = tokens, settings, seed, place

    def size(self, index: int) -> int:
        return self._settings.batch_size

    def batch(self, epoch: int, index: int) -> Batch:
        context, size = self._settings.context, self.size(index)
        random = seeded(self._seed, epoch, index)
        starts = random.randint(len(self._tokens.values) - context, size=size, dtype=np.int64)
        part, share = rank_part(0, size, self._place)
        return Batch(*self._tokens.windows(starts[part], context, self._place.device), share)


def load_text(settings: TextSettings, facts: Mapping[str, Any] | None = None) -> TextData:
    """Load `settings.source`. Given the `facts` of a run, the tokens are those of that run's vocabulary."""
    facts, subject = facts or {}, f"--data.source {settings.source}"
    path = _locate(settings)
    if path.is_dir():
        train, held_out = (_map_tokens(path / name, settings.cache_dir) for name in _TOKEN_FILES)
        vocabulary = facts.get("vocabulary")
    else:
        require(
            not facts or facts.get("vocabulary"),
            f"{subject} is a text file, but the run was trained on prepared tokens. Give a folder of those.",
        )
        train, held_out, vocabulary = _read_characters(path, facts.get("vocabulary"))

    for name, tokens in (("training", train), ("held-out", held_out)):
        require(
            len(tokens.values) > settings.context,
            f"{subject} is too short: its {name} part has {len(tokens.values):,} tokens, and "
            f"--data.context {settings.context} needs {settings.context + 1:,}.",
        )
    require(
        (settings.train_size or 0) <= len(train.values),
        f"--data.train_size is {settings.train_size or 0:,}, but the text has only {len(train.values):,} "
        "training tokens.",
    )
    require(train.smallest < train.largest, f"{subject} is blank: all of its training tokens are the same.")
    require(train.checksum != held_out.checksum, f"{subject}: the held-out text is the training text.")
    largest = max(train.largest, held_out.largest)
    vocab_size = settings.vocab_size or facts.get("vocab_size") or largest + 1
    require(
        largest < vocab_size,
        f"{subject} has the token {largest:,}, which is outside a vocabulary of {vocab_size:,} "
        f"({'--data.vocab_size' if settings.vocab_size else 'that of the run'}).",
    )
    return TextData(settings, train, held_out, vocabulary, vocab_size)


def _locate(settings: TextSettings) -> Path:
    """A known name wins over a file of that name, which is reached as ./NAME."""
    if settings.source in NAMED_TEXTS:
        with cache_folder(settings.cache_dir) as cache:
            advice = "To use a local copy, give --data.source FILE."
            return download(*NAMED_TEXTS[settings.source], cache / "downloads" / settings.source, advice)
    path = user_path(settings.source)
    with _reading(path):
        require(
            path.is_file() or all((path / name).is_file() for name in _TOKEN_FILES),
            f"--data.source {settings.source} is not a text file, a folder with train.bin and val.bin, "
            f"or one of {', '.join(NAMED_TEXTS)}.",
        )
    return path.resolve()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _read_characters(path: Path, vocabulary: str | None) -> tuple[Tokens, Tokens, str]:
    """A file's first nine tenths, the rest, and the vocabulary, which defaults to its sorted characters."""
    not_text = (
        f"{path} is not UTF-8 text. Save it as UTF-8. For prepared tokens, give the folder that holds "
        "train.bin and val.bin."
    )
    with _reading(path):
        advice = "Prepare it as train.bin and val.bin, which are not loaded into memory."
        require_host_memory(_BYTES_WHILE_READING * path.stat().st_size, f"Reading {path}", advice)
        try:
            codes = _code_points(unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")))
        except UnicodeDecodeError as error:
            raise InputError(f"{not_text} (Byte {error.start:,}: {error.reason}.)") from None
    require(len(codes), f"{path} is empty.")
    is_present = np.zeros(codes.max() + 1, dtype=bool)
    is_present[codes] = True
    require(not is_present[0], not_text)  # UTF-16 and token files can pass as UTF-8 that is full of NULs
    characters = "".join(map(chr, np.flatnonzero(is_present)))
    vocabulary = vocabulary or characters
    unknown = "".join(sorted(set(characters) - set(vocabulary)))
    require(not unknown, f"{path} has characters outside the run's vocabulary: {unknown[:20]!r}.")

    known = _code_points(vocabulary)
    token_of = np.zeros(known.max() + 1, dtype=_TOKEN if len(known) <= 2**16 else "<u4")
    token_of[known] = np.arange(len(known))
    train, held_out = (
        Tokens(part, *_scan([part])) for part in np.split(token_of[codes], [len(codes) * 9 // 10])
    )
    return train, held_out, vocabulary


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _map_tokens(path: Path, cache_dir: str | None) -> Tokens:
    """Map a file of 16-bit tokens. It is read through, for its checksum, only if it is new or changed."""
    with _reading(path), path.open("rb") as file:
        states = file_states([path])
        require(states[0].size, f"{path} is empty.")
        require(states[0].size % 2 == 0, f"{path} is cut short, or is not a file of 16-bit tokens.")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    values = np.frombuffer(mapping, _TOKEN)
    require(
        not _seems_wider(values[:4096]),
        f"{path} seems to hold 32-bit or 64-bit tokens. Save them as uint16, as nanoGPT does.",
    )
    with cache_folder(cache_dir) as cache:
        entry = cache / "tokens" / f"{digest(states)}.json"
        if not (scan := _cached_scan(entry)):
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_suffix(".lock")):
                if not (scan := _cached_scan(entry)):
                    wait_for_clock_tick(states)
                    scan = _scan(_pieces(path))
                    require(file_states([path]) == states, f"{path} changed while it was being read.")
                    with replacing(entry) as file:
                        file.write(json.dumps(scan).encode())
    return Tokens(values, *scan, mapping)


def _seems_wider(values: np.ndarray) -> bool:
    """Wider tokens, read 16 bits at a time, alternate with their upper halves, which are 0 or nearly so."""
    lower, upper = values[::2], values[1::2]
    return bool(len(upper) >= 64 and upper.max() < 4 and lower.max() > 8 * upper.max())


def _cached_scan(entry: Path) -> tuple[str, int, int] | None:
    with suppress(OSError, ValueError):
        checksum, smallest, largest = json.loads(entry.read_bytes())
        return checksum, smallest, largest
    return None


def _pieces(path: Path) -> Iterator[np.ndarray]:
    with _reading(path), path.open("rb") as file:
        while len(piece := np.fromfile(file, _TOKEN, count=2**20)):
            yield piece


def _scan(pieces: Iterable[np.ndarray]) -> tuple[str, int, int]:
    """The checksum of some tokens, and the smallest and the largest of them."""
    checksum, smallest, largest = hashlib.sha256(), np.iinfo(_TOKEN).max, 0
    for piece in pieces:
        checksum.update(piece.data)
        smallest, largest = int(piece.min(initial=smallest)), int(piece.max(initial=largest))
    return checksum.hexdigest(), smallest, largest
