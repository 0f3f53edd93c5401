"""Images of no dataset, as canvases: files, Pillow images and arrays."""

import io
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from featcache.datasets.folders import walk
from featcache.datasets.images import Picture, UnreadableImageError, decode, read_picture
from featcache.datasets.indexer import warn_of_cut_short
from featcache.datasets.levels import Flaw
from featcache.device.runtime import upload
from featcache.errors import DatasetError
from featcache.stores.table import Rows
from trainer.models.model import Model

log = logging.getLogger(__name__)

Photo = str | os.PathLike[str] | Image.Image | NDArray[Any]

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Photos:
    """`skip_unreadable` is None where the caller has no such flag to offer."""

    def __init__(
        self, given: Sequence[Photo], model: Model, skip_unreadable: bool | None = None
    ) -> None:
        self.given = given
        self._model, self._skip_unreadable = model, skip_unreadable
        self._skipped: dict[int, UnreadableImageError] = {}
        self._cut_short: set[int] = set()
        self._faint: set[int] = set()

    def pixels(self, rows: Rows) -> Tensor:
        canvases = np.stack([self._canvas(row) for row in rows.tolist()])
        return upload(canvases, self._model.runtime.device)

    def readable(self) -> list[int]:
        """Once all are read. It warns of the others."""
        for row in sorted(self._skipped):
            log.warning(f"{self._skipped[row]} It is left out.")
        if len(self._skipped) == len(self.given):
            raise DatasetError("None of the files can be read as an image.")
        warn_of_cut_short([self._name(row) for row in sorted(self._cut_short)])
        if self._faint:
            log.warning(Flaw.FAINT.warning([self._name(row) for row in sorted(self._faint)]))
        return [row for row in range(len(self.given)) if row not in self._skipped]

    def _name(self, row: int) -> str:
        photo = self.given[row]
        return str(photo) if isinstance(photo, str | os.PathLike) else f"image {row}"

    def _canvas(self, row: int) -> NDArray[np.uint8]:
        side = self._model.canvas_size
        try:
            picture = self._picture(self.given[row])
        except UnreadableImageError as error:
            if self._skip_unreadable is None:
                raise
            if not self._skip_unreadable:
                raise DatasetError(f"{error} --skip-unreadable leaves such files out.") from error
            self._skipped[row] = error
            return np.zeros((side, side, 3), np.uint8)
        if picture.cut_short:
            self._cut_short.add(row)
        if picture.deep and picture.levels().flaw(self._model.photo_decoding) is Flaw.FAINT:
            self._faint.add(row)
        return picture.canvas(side)

    def _picture(self, photo: Photo) -> Picture:
        side, decoding = self._model.canvas_size, self._model.photo_decoding
        if isinstance(photo, str | os.PathLike):
            return read_picture(Path(photo), side, decoding)
        image = photo if isinstance(photo, Image.Image) else _from_array(photo)
        try:
            return decode(_as_file(image), decoding, at_least=2 * side)
        except Exception as error:  # Pillow reads lazily, and raises nearly every kind
            raise DatasetError(
                f"Cannot read {getattr(image, 'filename', '') or image}: it is empty or damaged, "
                "or its file was closed before it was loaded."
            ) from error


def _as_file(image: Image.Image) -> io.BytesIO:
    """So that it goes through the one decoder."""
    source = getattr(image, "fp", None)
    # Many cameras' JPEGs hold further frames, and their `format` is then "MPO".
    if isinstance(image, JpegImageFile) and not image.tell() and source and not source.closed:
        # Pillow has not decoded it yet, and we decode a large JPEG at a smaller scale.
        source.seek(0)
        return io.BytesIO(source.read())
    file = io.BytesIO()
    image = image.convert("RGB") if image.mode in ("HSV", "YCbCr") else image.copy()
    image.save(
        file, "PNG" if image.mode in _PNG_MODES else "TIFF", exif=image.getexif(), compress_level=0
    )
    file.seek(0)
    return file


def _from_array(values: object) -> Image.Image:
    array = np.asarray(values)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.size and (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        if array.dtype == np.uint8 or (array.dtype == np.uint16 and array.ndim == 2):
            return Image.fromarray(array)
        if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
            return Image.fromarray(np.rint(255 * array).astype(np.uint8))
    raise DatasetError(
        "An image is a path, a Pillow image, or an array (height, width) or (height, width, 3 or "
        f"4) of uint8 or of floats from 0 to 1. This is a {type(values).__name__} of "
        f"{array.dtype} with the shape {array.shape}."
    )


def image_files(places: Sequence[Path]) -> list[Path]:
    """In the order given; a folder stands for the images under it, by name."""
    return [file for place in places for file in _files_at(place)]


def _files_at(place: Path) -> Iterator[Path]:
    if not place.exists():
        raise DatasetError(f"There is no file or folder {place}.")
    if not place.is_dir():
        yield place
        return
    tree = walk(place)
    for warning in tree.warnings():
        log.warning(warning)
    names = sorted(name for folder in tree.images.values() for name in folder)
    if not names:
        raise DatasetError(f"There is no image under {place}.")
    yield from (place / name for name in names)
