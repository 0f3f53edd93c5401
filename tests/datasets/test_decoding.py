import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from featcache.datasets.images import canvas_size, read_canvas
from featcache.datasets.indexer import index_dataset
from featcache.errors import DatasetError
from tests.datasets.miniatures import encoded, folders, listed, noise, put

SIZE = 8


@pytest.fixture
def canvas(tmp_path):
    def read(content, decoding="viewer", size=SIZE):
        return read_canvas(put(tmp_path, "image.jpg", content), size, decoding)

    return read


def squashed(image, size=SIZE):
    return np.array(image.resize((size, size), Image.Resampling.BILINEAR))


def png_claiming(width, height):
    content = encoded(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def test_the_canvas_is_the_whole_image_squashed(canvas):
    image = noise("wide", (90, 20))
    pixels = canvas(encoded(image))
    assert pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, squashed(image))
    assert [canvas_size(size) for size in (32, 112, 224)] == [37, 128, 256]


def test_a_jpeg_is_decoded_in_full_until_it_is_four_times_the_canvas(canvas, tmp_path):
    content = encoded(noise("near", (63, 200)), "JPEG")
    whole = squashed(Image.open(put(tmp_path, "near.jpg", content)), 16)
    np.testing.assert_array_equal(canvas(content, size=16), whole)
    large = Image.radial_gradient("L").resize((640, 480)).convert("RGB")
    np.testing.assert_allclose(canvas(encoded(large, "JPEG"), size=16), squashed(large, 16), atol=3)


@pytest.mark.parametrize(
    ("mode", "value", "format", "shown"),
    [
        ("L", 90, "PNG", (90, 90, 90)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("P", (200, 10, 30), "GIF", (200, 10, 30)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("CMYK", (255, 0, 255, 0), "TIFF", (0, 255, 0)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("I;16B", 0x6464, "TIFF", (100, 100, 100)),
        ("I", 100 * 257, "PPM", (100, 100, 100)),
        ("F", 0.4, "TIFF", (102, 102, 102)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", (255, 127, 127)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
    ],
)
def test_each_mode_gives_what_a_viewer_shows(canvas, mode, value, format, shown):
    pixels = canvas(encoded(Image.new(mode, (9, 9), value), format, lossless=True))
    np.testing.assert_allclose(pixels, np.full((SIZE, SIZE, 3), shown), atol=1)


@pytest.mark.parametrize(("mode", "key"), [("P", 0), ("L", 0), ("I;16", 0), ("RGB", (0, 0, 0))])
def test_a_transparent_colour_is_white(canvas, mode, key):
    assert (canvas(encoded(Image.new(mode, (9, 9)), transparency=key)) == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tagged_image_is_turned_upright_once(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    root = folders(tmp_path, images=1)
    path = put(root, "field/cat/0.png", encoded(noise("turned"), format, exif=exif))
    with path.open("rb") as file:
        upright = ImageOps.exif_transpose(Image.open(file))
    np.testing.assert_array_equal(read_canvas(path, SIZE, "viewer"), squashed(upright))
    facts = index_dataset(listed(root)).files[0]
    assert (facts["width"], facts["height"]) == ((10, 12) if orientation > 4 else (12, 10))


def test_plain_decoding_ignores_alpha_and_orientation(canvas):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = noise("plain").convert("RGBA")
    image.putalpha(0)
    pixels = canvas(encoded(image, exif=exif), "plain")
    np.testing.assert_array_equal(pixels, squashed(noise("plain")))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_cut_short_is_decoded_as_domainbed_does(tmp_path, monkeypatch, progressive):
    content = encoded(noise("cut", (64, 64)), "JPEG", progressive=progressive)
    path = put(tmp_path, "cut.jpg", content[: len(content) * 2 // 3])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: read_canvas(path, 32, "plain"), range(16)))
    assert not ImageFile.LOAD_TRUNCATED_IMAGES
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    np.testing.assert_array_equal(results, [squashed(Image.open(path), 32)] * 16)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_alone(canvas, side):
    with pytest.raises(DatasetError, match=r"image\.jpg.*limit of 80,000,000 pixels"):
        canvas(png_claiming(side, side))


@pytest.mark.filterwarnings("ignore:::PIL")
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    format=st.sampled_from(["JPEG", "PNG", "GIF", "WEBP", "BMP"]),
    place=st.floats(0, 1, exclude_max=True),
    byte=st.none() | st.integers(0, 255),
)
def test_whatever_the_index_accepts_decodes(damaged_root, format, place, byte):
    content = bytearray(encoded(noise("damaged", (40, 24)), format))
    position = int(place * len(content))
    if byte is None:
        del content[position:]
    else:
        content[position] = byte
    path = put(damaged_root, "field/cat/0.png", content)
    if index_dataset(listed(damaged_root), skip_unreadable=True).skipped:
        with pytest.raises(DatasetError, match=r"0\.png"):
            read_canvas(path, 32, "viewer")
    else:
        assert read_canvas(path, 32, "viewer").shape == (32, 32, 3)


@pytest.fixture(scope="module")
def damaged_root(tmp_path_factory):
    return folders(tmp_path_factory.mktemp("damaged"), images=1)
