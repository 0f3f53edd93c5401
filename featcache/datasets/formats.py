"""Opening an image file by its content, and the true reason where that fails."""

import struct
from contextlib import suppress
from typing import BinaryIO

from PIL import Image, TiffImagePlugin

from featcache.text import counted

MAX_PIXELS = 250_000_000  # phones make up to 200 million

Image.init()
# Only formats that Pillow decodes itself: it would hand PostScript to another program.
_FORMATS = tuple(
    name
    for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
    if name in Image.OPEN
)
_UNKNOWN_BANDS = ("unknown pixel mode", "Invalid value for samples per pixel")  # Pillow's words
_CONVERT = "convert it to JPEG or PNG"
_OTHER_FILES = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the image; run `git lfs pull`",
    (b"/annex/objects/",): "a git-annex pointer, not the image; run `git annex get`",
    (b"<!doctype html", b"<html"): "a web page, not an image; download it again",
    (b"<svg",): f"an SVG drawing; {_CONVERT}",
    (b"%pdf-",): f"a PDF document; {_CONVERT}",
    (b"ftyphei", b"ftypmif1"): f"a HEIC image; {_CONVERT}",
    (b"ftypcrx",): f"a camera's raw file; {_CONVERT}",
    (b"\0\0\0\0dicm",): f"a DICOM file; {_CONVERT}",
}


def open_image(file: BinaryIO) -> Image.Image:
    """Read the header alone. `Image.open` would apply a limit that the whole process shares, and
    hide why a format's reader gave up."""
    file.seek(0)
    head = file.read(512)
    if (name := format_of(head)) is None:
        raise ValueError(_what_else(head))
    file.seek(0)
    try:
        image = Image.OPEN[name][0](file, "")
    except (SyntaxError, IndexError, TypeError, struct.error) as error:
        bands = _tiff_bands(file) if str(error) in _UNKNOWN_BANDS else None
        raise ValueError(bands or f"its {name} header cannot be read ({error})") from error
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"it is past the limit of {MAX_PIXELS:,} pixels")
    return image


def format_of(head: bytes) -> str | None:
    for name in _FORMATS:
        accepts = Image.OPEN[name][1]
        with suppress(IndexError, struct.error):  # a file of a few bytes
            if accepts and (answer := accepts(head[:16])) and not isinstance(answer, str):
                return name
    return None


def _what_else(head: bytes) -> str:
    found = (what for marks, what in _OTHER_FILES.items() if any(m in head.lower() for m in marks))
    return f"it is {next(found, 'not an image in a known format')}"


def _tiff_bands(file: BinaryIO) -> str:
    file.seek(0)
    header = file.read(16)
    is_big = b"+" in header[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_big else header[:8])
    file.seek(tags.next or 0)
    tags.load(file)
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
    kind = "floats" if 3 in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) else "integers"
    return (
        f"it is a TIFF with {counted(bands, 'band')} of {bits}-bit {kind}, which Pillow "
        "does not decode; save it as 8-bit RGB, or as one band of 16-bit integers or 32-bit floats"
    )
