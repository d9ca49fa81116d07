"""One image, in any common format and colour mode, as upright 8-bit grey or RGB pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from wdd.data.sources.source import Encoded
from wdd.errors import InputError

Image.init()
# Pillow picks a decoder by content, and some of its others run programs (Ghostscript, for EPS).
_FORMATS: list[str] = [
    name for name in ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF") if name in Image.OPEN
]
_QUARTER_TURNS = (5, 6, 7, 8)


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


def read_shape(encoded: Encoded) -> Shape:
    """The shape that `read_pixels` gives without resizing, from the header where the format allows."""
    with _opened(encoded) as image:
        width, height = image.size
        if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
        return Shape(height, width, 1 if _is_grey(image) else 3)


def read_pixels(encoded: Encoded, side: int | None) -> np.ndarray:
    """HWC pixels. With `side`, the shorter side is scaled to it and the longer one is cropped evenly."""
    if isinstance(encoded.content, np.ndarray) and side is None:
        return np.atleast_3d(encoded.content)
    with _opened(encoded) as image:
        if side:
            # A JPEG can skip most of the detail that resizing would discard.
            image.draft(None, (2 * side, 2 * side))
        image.load()
        if "exif" in image.info:
            ImageOps.exif_transpose(image, in_place=True)
        image = _eight_bit(image)
        if side and image.size != (side, side):
            image = ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC)
        return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


@contextmanager
def _opened(encoded: Encoded) -> Iterator[Image.Image]:
    name, content = encoded
    try:
        if isinstance(content, np.ndarray):
            yield Image.fromarray(content)
        else:
            with Image.open(name if content is None else io.BytesIO(content), formats=_FORMATS) as image:
                yield image
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is corrupt, or in none of these formats: {', '.join(_FORMATS)}.") from error
    # Pillow's decoders raise many kinds of error on damaged files.
    except Exception as error:
        raise InputError(f"{name} is corrupt or unreadable: {error}") from error


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


def _eight_bit(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips deeper pixels to 255.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range. Save it with 8 or 16 bits.")
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
