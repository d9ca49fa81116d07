"""One image, in any common format and colour mode, as upright 8-bit grey or RGB pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from wdd.data.images.sources.source import Encoded
from wdd.errors import InputError

Image.init()
# Pillow picks a decoder by content, and some of its others run programs (Ghostscript, for EPS).
_FORMATS: list[str] = [
    name for name in ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF") if name in Image.OPEN
]
# The EXIF orientations that swap width and height.
_QUARTER_TURNS = (5, 6, 7, 8)
_WHITE_IS_ZERO = 0


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


def holds_image(path: str) -> bool:
    """Whether the file begins as an image in one of the formats that are decoded."""
    try:
        return Path(path).is_file() and bool(read_shape(Encoded(path)))
    except InputError:
        return False


def read_shape(encoded: Encoded) -> Shape:
    """The shape that `read_pixels` gives without resizing, from the header where the format allows."""
    with _opened(encoded) as image:
        width, height = image.size
        if _orientation(image) in _QUARTER_TURNS:
            width, height = height, width
        return Shape(height, width, 1 if _is_grey(image) else 3)


def read_pixels(encoded: Encoded, size: tuple[int, int] | None) -> np.ndarray:
    """HWC pixels. With a `size` of (height, width), the image is scaled to cover it, and cropped evenly."""
    if isinstance(encoded.content, np.ndarray) and size is None:
        return np.atleast_3d(encoded.content)
    with _opened(encoded) as image:
        if size:
            # A JPEG can skip most of the detail that resizing would discard.
            image.draft(None, (2 * max(size), 2 * max(size)))
        image.load()
        if _orientation(image):
            del image.info["exif"]  # or Pillow would write the tags back, which fails on a camera's odd ones
            ImageOps.exif_transpose(image, in_place=True)
        image = _eight_bit(image)
        if size and image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
        return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


@contextmanager
def _opened(encoded: Encoded) -> Iterator[Image.Image]:
    name, content = encoded
    try:
        if isinstance(content, np.ndarray):
            yield Image.fromarray(content)
        else:
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is turned.
            with (
                Path(name).open("rb") if content is None else io.BytesIO(content) as file,
                Image.open(file, formats=_FORMATS) as image,
            ):
                yield image
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is corrupt, or in none of these formats: {', '.join(_FORMATS)}.") from error
    # Pillow's decoders raise many kinds of error on damaged files.
    except Exception as error:
        raise InputError(f"{name} is corrupt or unreadable: {error}") from error


def _orientation(image: Image.Image) -> object:
    """None for a TIFF, which Pillow turns by itself."""
    return image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return _upper_bits(image)
    if image.mode in ("I", "F"):
        raise ValueError(
            "its signed or 32-bit pixels have no known range. Save it with 8 or 16 unsigned bits."
        )
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _upper_bits(image: Image.Image) -> Image.Image:
    """Grey of 12 or 16 bits as 8. Pillow's own conversion clips at 255, and ignores a TIFF's tags."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    pixels = (values >> (bits - 8)).astype(np.uint8)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        pixels = 255 - pixels
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)
