import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from featcache.datasets.images import canvas_size, read_canvas
from featcache.datasets.indexer import index_dataset
from featcache.errors import DatasetError
from tests.datasets.miniatures import encoded, folders, jpeg_claiming, listed, noise, png_chunk, put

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


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header_alone(canvas, side):
    with pytest.raises(DatasetError, match=r"image\.jpg.*limit of 250,000,000 pixels"):
        canvas(png_claiming(side, side))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(12_000, 9_000), (16_320, 12_240)])
def test_a_phones_largest_photo_is_read_and_pillows_limit_left_alone(canvas, size):
    limit = Image.MAX_IMAGE_PIXELS
    assert canvas(jpeg_claiming(*size)).shape == (SIZE, SIZE, 3)
    assert limit == Image.MAX_IMAGE_PIXELS < size[0] * size[1]


def jpeg_segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


HUGE = zlib.compress(bytes(2 << 20))
LARGE_METADATA = {
    "text": (33, png_chunk(b"zTXt", b"note\0\0" + HUGE)),
    "text at the end": (-12, png_chunk(b"zTXt", b"note\0\0" + HUGE)),
    "international text": (33, png_chunk(b"iTXt", b"note\0\1\0\0\0" + HUGE)),
    "profile": (33, png_chunk(b"iCCP", b"icc\0\0" + HUGE)),
}


def with_block(content, place, block):
    return content[:place] + block + content[place:]


@pytest.mark.parametrize("kind", LARGE_METADATA)
def test_large_metadata_changes_no_pixel_and_no_orientation(canvas, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    clean = encoded(noise("tagged"), exif=exif)
    large = with_block(clean, *LARGE_METADATA[kind])
    np.testing.assert_array_equal(canvas(large), canvas(clean))
    with pytest.raises(ValueError, match="MAX_TEXT_CHUNK"):
        Image.open(io.BytesIO(large)).load()


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_large_profile_in_another_format_changes_no_pixel(canvas, format):
    large = encoded(noise("tagged"), format, icc_profile=bytes(2 << 20))
    np.testing.assert_array_equal(canvas(large), canvas(encoded(noise("tagged"), format)))


def test_threads_read_large_profiles_and_leave_pillows_limits_alone(tmp_path):
    usual = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    path = put(tmp_path, "a.png", with_block(encoded(noise("a")), *LARGE_METADATA["profile"]))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: read_canvas(path, SIZE, "viewer"), range(16)))
    np.testing.assert_array_equal(results, [squashed(noise("a"))] * 16)
    assert usual == (PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def test_metadata_past_the_raised_limit_is_refused(canvas, monkeypatch):
    monkeypatch.setattr("featcache.datasets.images._MAX_PNG_METADATA", 1 << 20)
    with pytest.raises(DatasetError, match=r"image\.jpg.*profile or text is over 1 MB"):
        canvas(with_block(encoded(noise("a")), *LARGE_METADATA["text"]))


@pytest.mark.parametrize(
    ("format", "place", "block", "reason"),
    [
        ("PNG", 33, png_chunk(b"tEXt", b"a\0b", checksum=0), "checksum in b'tEXt'"),
        ("PNG", 33, png_chunk(b"pHYs", b"\0"), "Truncated pHYs"),
        ("JPEG", 2, jpeg_segment(0xE0, b"JFIF"), "JPEG header cannot be read"),
    ],
    ids=["wrong checksum", "short resolution", "short JFIF"],
)
def test_a_file_with_damaged_metadata_is_named_as_unreadable(canvas, format, place, block, reason):
    with pytest.raises(DatasetError, match=rf"Cannot read .*image\.jpg.*{reason}"):
        canvas(with_block(encoded(noise("tagged"), format), place, block))


def float_bands():
    content = encoded(noise("bands"), "TIFF", tiffinfo={339: (1, 1, 1)})
    for old, new in {8: 32, 1: 3}.items():
        content = content.replace(struct.pack("<3H", *[old] * 3), struct.pack("<3H", *[new] * 3))
    return content


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (float_bands(), "3 bands of 32-bit floats"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>403</title>", "a web page"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (encoded(noise("cut"), "JPEG")[:22], "JPEG header"),
        (b"?", "not an image in a known format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_gets_its_true_reason(canvas, content, reason):
    with pytest.raises(DatasetError, match=reason):
        canvas(content)


@pytest.mark.slow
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
