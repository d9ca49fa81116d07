"""`python -m benchmarks.random_images FOLDER COUNT` writes noise in CIFAR-10's shape, to time runs on."""

import io
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CLASSES = 10


def random_splits(count: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Images and labels: `count` to train on, and a fifth as many to test on."""
    random = np.random.default_rng(0)
    return {
        name: (random.integers(256, size=(size, 32, 32, 3), dtype=np.uint8), np.arange(size) % CLASSES)
        for name, size in {"train": count, "test": count // 5}.items()
    }


def write_images(folder: Path, count: int) -> str:
    """Returns a `--data.source`."""
    folder.mkdir(parents=True)
    for name, (images, labels) in random_splits(count).items():
        table = pa.table({"img": [{"bytes": _encoded(image)} for image in images], "label": labels})
        pq.write_table(table, folder / f"{name}.parquet")
    return str(folder)


def _encoded(image: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG", compress_level=0)
    return file.getvalue()


if __name__ == "__main__":
    from wdd.data import ImageSettings, load_images

    # Reading them fills wdd's cache, so that no timed run includes the decoding.
    load_images(ImageSettings(write_images(Path(sys.argv[1]), int(sys.argv[2]))))
