"""From an image file to its canvas. Caches store the result, so it must not change.

The "viewer" policy gives the picture that a viewer shows: upright, on white where it is
transparent, and with 16 bits scaled to 8. "plain" is DomainBed's `convert("RGB")`.
"""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from featcache.datasets.index import Decoding
from featcache.errors import DatasetError

MAX_PIXELS = 80_000_000

Image.init()
# Only formats that Pillow decodes itself: it would hand PostScript to another program.
_FORMATS = tuple(
    name
    for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
    if name in Image.OPEN
)
_READ_AT_ONCE = 1 << 24  # bytes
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


class UnreadableImageError(DatasetError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


class Picture(NamedTuple):
    image: Image.Image  # RGB; a large JPEG is smaller here than `width` and `height` say
    width: int
    height: int
    cut_short: bool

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
    with suppress(UnreadableImageError), opened(path) as file:
        if np.array_equal(content_hash(file), expected_hash):
            return decode(file, decoding, at_least=2 * size).canvas(size)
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
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a file")
        if status.st_size == 0:
            raise ValueError("the file is empty")
        with path.open("rb", buffering=0) as file:
            # One read spares the threads many turns at the interpreter's lock.
            yield io.BytesIO(file.read()) if status.st_size < _READ_AT_ONCE else file
    except Exception as error:  # damaged files make Pillow raise nearly every kind
        raise UnreadableImageError(path, _reason(error)) from error


def decode(file: BinaryIO, decoding: Decoding, *, at_least: int) -> Picture:
    """Decode a file. A JPEG may be halved up to three times while both sides stay `at_least`."""
    image, (width, height), cut_short = _load(file, at_least)
    if decoding == "plain":
        image.info.pop("transparency", None)
        return Picture(_as_rgb(image), width, height, cut_short)
    orientation = _orientation(image)
    image = _on_white(_eight_bit(image))
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if orientation in _SIDEWAYS:
        width, height = height, width
    return Picture(image, width, height, cut_short)


def _load(file: BinaryIO, at_least: int) -> tuple[Image.Image, tuple[int, int], bool]:
    image: Image.Image = Image.open(file, formats=_FORMATS)
    size = image.size
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format not in _JPEG_FORMATS:
        image.load()
        return image, image.size, False  # loading turns a TIFF upright
    try:
        image.draft(None, (at_least, at_least))
        image.load()
    except OSError:
        # Given its end marker, the decoder fills in the rest. Pillow's own switch for this is
        # shared by all threads, and would hide the damage from the index.
        file.seek(0)
        image = Image.open(io.BytesIO(file.read() + _JPEG_END), formats=_FORMATS)
        image.draft(None, (at_least, at_least))
        image.load()
        return image, size, True
    return image, size, False


def _orientation(image: Image.Image) -> int | None:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows the picture whatever is wrong with its tags
        return None


def _eight_bit(image: Image.Image) -> Image.Image:
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    white = max(1.0 if image.mode == "F" else 65535.0, float(values.max()))
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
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
        return f"it is past the limit of {MAX_PIXELS:,} pixels; scale it down"
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image in a known format"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
