"""From an image file to its canvas. Caches store the result, so it must not change.

The "viewer" policy gives the picture that a viewer shows: upright, on white where it is
transparent, and with 16 bits scaled to 8. "viewer-12bit" and its like take that many bits for the
whole range. With "-min-is-white" they also invert a TIFF of over 8 bits that declares white as
zero. "plain" is DomainBed's `convert("RGB")`.
"""

import io
import os
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from featcache.datasets.index import Decoding
from featcache.datasets.levels import Levels
from featcache.errors import DatasetError, one_line
from featcache.text import counted

# As `at_least`, it halves only a JPEG whose shorter side is twice this, which spares much memory.
IN_FULL_UP_TO = 4096

_READ_AT_ONCE = 1 << 24  # bytes
_MAX_PNG_METADATA = 1 << 28  # bytes, once decompressed
_PNG_LIMITS_LOCK = threading.Lock()
_JPEG_FORMATS = ("JPEG", "MPO")
_JPEG_END = b"\xff\xd9"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {5, 6, 7, 8}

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


class UnreadableImageError(DatasetError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return one_line(f"Cannot read {self.path}: {self.reason}.")


class DeepBand(NamedTuple):
    """One band of over 8 bits, as the file has it."""

    values: NDArray[np.float32]
    levels: Levels


class Picture(NamedTuple):
    image: Image.Image  # RGB; a large JPEG is smaller here than `width` and `height` say
    width: int
    height: int
    cut_short: bool
    has_large_metadata: bool = False  # past Pillow's usual limits
    deep: DeepBand | None = None

    def levels(self) -> Levels:
        if self.deep:
            return self.deep.levels
        lows, highs = zip(*self.image.getextrema(), strict=True)
        return Levels("byte", min(lows), max(highs), is_flat=lows == highs)

    def canvas(self, size: int) -> NDArray[np.uint8]:
        """The whole image, squashed to `size` x `size` x 3."""
        return np.array(self.image.resize((size, size), Image.Resampling.BILINEAR))


def canvas_size(image_size: int) -> int:
    """A little larger than the input, so that a training crop is seldom enlarged."""
    return round(image_size * 8 / 7)


def read_canvas(path: Path, size: int, decoding: Decoding) -> NDArray[np.uint8]:
    return read_picture(path, size, decoding).canvas(size)


def read_if_unchanged(
    path: Path, expected_hash: NDArray[np.uint8], size: int, decoding: Decoding
) -> NDArray[np.uint8] | None:
    """The canvas, from the same one read of the file that shows it to be unchanged."""
    is_unchanged = False
    try:
        with opened(path) as file:
            is_unchanged = np.array_equal(content_hash(file), expected_hash)
            if is_unchanged:
                return decode(file, decoding, at_least=2 * size).canvas(size)
    except UnreadableImageError:
        if is_unchanged:  # another decoder read it when it was indexed
            raise
    return None


def content_hash(file: BinaryIO) -> NDArray[np.uint8]:
    file.seek(0)
    digest = xxhash.xxh3_128()
    while block := file.read(_READ_AT_ONCE):
        digest.update(block)
    return np.frombuffer(digest.digest(), np.uint8)


def read_picture(path: Path, canvas_size: int, decoding: Decoding) -> Picture:
    with opened(path) as file:
        return decode(file, decoding, at_least=2 * canvas_size)


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open an image file; whatever then goes wrong becomes an error that names it."""
    with opened_with_status(path) as (file, _):
        yield file


@contextmanager
def opened_with_status(path: Path) -> Iterator[tuple[BinaryIO, os.stat_result]]:
    """The status is from before the read, so that a write during it shows as a change later."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a file")
        if status.st_size == 0:
            raise ValueError("the file is empty")
        with path.open("rb", buffering=0) as file:
            # One read spares the threads many turns at the interpreter's lock.
            is_small = status.st_size < _READ_AT_ONCE
            yield (io.BytesIO(file.read()) if is_small else file), status
    except Exception as error:  # damaged files make Pillow raise nearly every kind
        raise UnreadableImageError(path, _reason(error)) from error


def is_deep(path: Path) -> bool:
    """Whether its header tells of one band of over 8 bits."""
    with suppress(Exception), path.open("rb") as file:
        return _is_deep(_with_large_metadata(file, _header).image)
    return False


def is_min_white(path: Path) -> bool:
    """Whether its header tells of one band of over 8 bits, in which zero is white."""
    with suppress(Exception), path.open("rb") as file:
        image = _open_image(file)
        return _is_deep(image) and _is_min_white(image)
    return False


def image_format(path: Path) -> str | None:
    """The format that a file's header tells of, if it is one that can be read."""
    with suppress(Exception), path.open("rb") as file:
        return _with_large_metadata(file, _header).image.format
    return None


def decode(file: BinaryIO, decoding: Decoding, *, at_least: int) -> Picture:
    """Decode a file. A JPEG may be halved up to three times while both sides stay `at_least`."""
    return _shown(_with_large_metadata(file, lambda source: _load(source, at_least)), decoding)


def picture_of(image: Image.Image, decoding: Decoding) -> Picture:
    """What `decode` gives for a file, for the present frame of an image that is open already."""
    image.load()
    return _shown(Picture(image, *image.size, cut_short=False), decoding)


def _shown(picture: Picture, decoding: Decoding) -> Picture:
    image, width, height = picture.image, picture.width, picture.height
    if decoding == "plain":
        image.info.pop("transparency", None)
        return picture._replace(image=_as_rgb(image))
    orientation = _orientation(image)
    deep = _deep(image) if _is_deep(image) else None
    if deep:
        image = _eight_bit(deep, decoding, image.info.get("transparency"))
    image = _on_white(image)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if orientation in _SIDEWAYS:
        width, height = height, width
    return picture._replace(image=image, width=width, height=height, deep=deep)


def _open_image(file: BinaryIO) -> Image.Image:
    """Read the header alone. `Image.open` would apply a limit that the whole process shares, and
    hide why a format's reader gave up."""
    file.seek(0)
    head = file.read(512)
    if (name := _format_of(head)) is None:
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


def _format_of(head: bytes) -> str | None:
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
    if bands == 1 and tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:
        return (
            f"it is a TIFF of {bits}-bit {kind} with white as zero, in a form that Pillow does "
            "not decode; save it with black as zero"
        )
    return (
        f"it is a TIFF with {counted(bands, 'band')} of {bits}-bit {kind}, which Pillow "
        "does not decode; save it as 8-bit RGB, or as one band of 16-bit integers or 32-bit floats"
    )


def _with_large_metadata(file: BinaryIO, read: Callable[[BinaryIO], Picture]) -> Picture:
    """Pillow refuses a sound PNG whose colour profile or text is over a megabyte."""
    try:
        return read(file)
    except ValueError as error:
        if not _is_past_png_limits(error):
            raise
    with _raised_png_limits():
        picture = read(file)
    # Stored caches took no orientation from the text of such a file.
    info = picture.image.info
    picture.image.info = {key: info[key] for key in ("exif", "transparency") if key in info}
    return picture._replace(has_large_metadata=True)


@contextmanager
def _raised_png_limits() -> Iterator[None]:
    """The whole process shares these limits, so they are put back."""
    with _PNG_LIMITS_LOCK:
        usual = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_PNG_METADATA
        try:
            yield
        finally:
            PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = usual


def _is_past_png_limits(error: Exception) -> bool:
    return isinstance(error, ValueError) and "MAX_TEXT_" in str(error)


def _header(file: BinaryIO) -> Picture:
    image = _open_image(file)
    return Picture(image, *image.size, cut_short=False)


def _load(file: BinaryIO, at_least: int) -> Picture:
    image = _open_image(file)
    size = image.size
    if image.format not in _JPEG_FORMATS:
        image.load()
        return Picture(image, *image.size, cut_short=False)  # loading turns a TIFF upright
    try:
        image.draft(None, (at_least, at_least))
        image.load()
    except OSError:
        # Given its end marker, the decoder fills in the rest. Pillow's own switch for this is
        # shared by all threads, and would hide the damage from the index.
        file.seek(0)
        image = _open_image(io.BytesIO(file.read() + _JPEG_END))
        image.draft(None, (at_least, at_least))
        image.load()
        return Picture(image, *size, cut_short=True)
    return Picture(image, *size, cut_short=False)


def _orientation(image: Image.Image) -> int | None:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows the picture whatever is wrong with its tags
        return None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_min_white(image: Image.Image) -> bool:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    return bool(image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0)


def _deep(image: Image.Image) -> DeepBand:
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    kind: Literal["float", "integer"] = "float" if image.mode == "F" else "integer"
    return DeepBand(values, Levels(kind, low, high, low == high, _is_min_white(image)))


def _eight_bit(deep: DeepBand, decoding: Decoding, transparent: int | None) -> Image.Image:
    values, white = deep.values, deep.levels.white(decoding)
    if deep.levels.is_inverted(decoding):
        values = white - values.clip(0)
    if transparent is not None:
        values = np.where(values == transparent, white, values)
    return Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return _as_rgb(image)
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _as_rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"{str(error).partition(', could be')[0]}; scale it down"
    if _is_past_png_limits(error):
        return f"its colour profile or text is over {_MAX_PNG_METADATA >> 20} MB; remove that"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
