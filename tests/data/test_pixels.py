import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import center_crop, resize

from tests.data.examples import DATA, assert_holds, encode, random_data, write, write_folders
from wdd.data.images.pixels import read_pixels, read_shape
from wdd.data.images.sources.source import Encoded
from wdd.errors import InputError

COLOUR = DATA["train"][0][0]
GREY = COLOUR[:, :, :1]
DEEP = GREY[:, :, 0].astype(np.uint16) * 257
FEW_COLOURS = COLOUR // 128 * 255


def assert_decodes_to(content, expected):
    np.testing.assert_array_equal(read_pixels(Encoded("image", content), None), expected, strict=True)
    assert read_shape(Encoded("image", content)) == expected.shape


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        *((COLOUR, format, COLOUR) for format in ("PNG", "BMP", "TIFF", "PPM")),
        *((DEEP, format, GREY) for format in ("PNG", "TIFF", "PPM")),
        (GREY[:, :, 0], "PNG", GREY),
        (GREY[:, :, 0] > 127, "PNG", GREY // 128 * 255),
        (Image.fromarray(GREY[:, :, 0]).convert("LA"), "PNG", GREY),
        (Image.fromarray(COLOUR).convert("RGBA"), "PNG", COLOUR),
        (Image.fromarray(COLOUR).convert("CMYK"), "TIFF", COLOUR),
        (Image.fromarray(FEW_COLOURS).convert("P"), "PNG", FEW_COLOURS),
        (FEW_COLOURS, "GIF", FEW_COLOURS),
    ],
)
def test_formats_and_colour_modes(image, format, expected):
    assert_decodes_to(encode(image, format), expected)


def test_a_black_drawing_on_a_transparent_ground_stays_visible():
    drawing = np.concatenate([np.zeros_like(COLOUR), GREY], axis=2)
    assert_decodes_to(encode(drawing), (255 - GREY).repeat(3, axis=2))


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = read_pixels(Encoded("image", encode(COLOUR, format)), None)
    assert_decodes_to(encode(COLOUR, format, exif=exif), np.rot90(stored, -1))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize(("stored", "shown"), [(COLOUR, COLOUR), (GREY[:, :, 0],) * 2, (DEEP, GREY[:, :, 0])])
def test_every_orientation_of_a_file(root, orientation, format, stored, shown):
    reference = Image.fromarray(shown)
    exif = reference.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    file = Encoded(str(write(root / "image", encode(stored, format, exif=exif))))
    expected = np.atleast_3d(ImageOps.exif_transpose(reference))
    np.testing.assert_array_equal(read_pixels(file, None), expected, strict=True)
    assert read_shape(file) == expected.shape


def tiff(tags, data=b""):
    """TIFF's structure, which is also EXIF's: the data from byte 8, then the tags, each one short integer."""
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in sorted(tags.items()))
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def test_a_tag_of_the_wrong_type_does_not_spoil_a_photo():
    text_as_resolution = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = (
        tiff({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 0})[:-16]
        + text_as_resolution
        + bytes(4)
    )
    assert_decodes_to(encode(np.rot90(COLOUR), exif=exif), COLOUR)


@pytest.mark.parametrize(
    ("bits", "zero", "data"), [(12, "black", "fff400000000"), (16, "white", "0000ffbfffffffff")]
)
def test_a_deep_tiff_spans_black_to_white(bits, zero, data):
    tag, data = ExifTags.Base, bytes.fromhex(data)
    tags = {
        tag.ImageWidth: 4,
        tag.ImageLength: 1,
        tag.BitsPerSample: bits,
        tag.PhotometricInterpretation: ["white", "black"].index(zero),
        tag.StripOffsets: 8,
        tag.StripByteCounts: len(data),
    }
    assert_decodes_to(tiff(tags, data), np.uint8([[[255], [64], [0], [0]]]))


def test_a_deep_pngs_transparent_shade_is_white():
    assert_decodes_to(encode(np.uint16([[0, 1, 1000]]), transparency=0), np.uint8([[[255], [0], [3]]]))


def test_pixels_with_no_known_range_are_refused():
    with pytest.raises(InputError, match="32-bit"):
        read_pixels(Encoded("image", encode(GREY[:, :, 0].astype(np.float32), "TIFF")), None)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "BMP"])
@pytest.mark.parametrize("share", [0, 0.1, 0.7])
def test_truncated_image(root, refusal, format, share):
    content = encode(COLOUR, format)
    path = write(write_folders(root) / "test/cat/last.png", content[: int(share * len(content))])
    assert f"{path} is corrupt" in refusal(root)


def test_a_flipped_bit_in_a_png_never_gives_other_pixels():
    content = encode(COLOUR)
    for place in range(len(content)):
        damaged = bytearray(content)
        damaged[place] ^= 4
        try:
            pixels = read_pixels(Encoded("image", bytes(damaged)), None)
        except InputError:
            continue
        np.testing.assert_array_equal(pixels, COLOUR)


def test_grey_sets_keep_one_channel(root, load):
    data = random_data(shape=(6, 8))
    assert_holds(load(write_folders(root, data)), data)


def test_one_late_colour_image_makes_the_set_colour(root, load):
    data = random_data(shape=(6, 8))
    write(write_folders(root, data) / "test/cat/last.png", encode(COLOUR))
    loaded = load(root)
    np.testing.assert_array_equal(loaded.train.images.numpy(), data["train"][0][..., None].repeat(3, axis=3))
    np.testing.assert_array_equal(loaded.test.images[-1].numpy(), COLOUR)


@pytest.mark.parametrize("odd_one", ["train/ant/0000.png", "test/cat/last.png"])
@pytest.mark.parametrize("shape", [(6, 8), (224, 224)])
def test_one_odd_image_is_brought_to_the_size_of_the_rest(root, load, odd_one, shape):
    data = random_data(shape)
    write(write_folders(root, data) / odd_one, encode(data["train"][0][0][:, 1:]))
    loaded = load(root)
    assert loaded.train.images.shape[1:3] == loaded.test.images.shape[1:3] == shape
    np.testing.assert_array_equal(loaded.train.images[1:, :, :, 0], data["train"][0][1:])
    assert f"mixed sizes, scaled and cropped to {shape[0]}×{shape[1]}" in loaded.summary["read"]


@pytest.mark.parametrize(("shape", "side"), [((6, 8), 6), ((150, 140), 128)])
def test_mixed_sizes_take_the_median_shorter_side_up_to_a_limit(root, load, shape, side):
    write_folders(root, random_data(shape))
    for place in range(3):
        write(root / f"train/ant/odd{place}.png", encode(GREY[: 2 + place, :, 0]))
    assert load(root).facts["image_size"] == [side, side]


def test_large_images_keep_their_order(root, load):
    data = random_data(shape=(100, 100))
    assert_holds(load(write_folders(root, data)), data)


def test_image_size_is_torchvisions_resize_and_centre_crop(root, load):
    data = random_data(shape=(12, 24, 3))
    loaded = load(write_folders(root, data), image_size=4)
    for pixels, original in zip(loaded.train.images.numpy(), data["train"][0], strict=True):
        expected = center_crop(resize(Image.fromarray(original), 4, InterpolationMode.BICUBIC), 4)
        np.testing.assert_allclose(pixels.astype(int), np.array(expected), atol=1)
    assert_holds(load(root), data)
