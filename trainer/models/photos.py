"""Images of no dataset, as canvases: files, Pillow images, arrays and tensors."""

import io
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from featcache.datasets.folders import walk
from featcache.datasets.images import (
    Picture,
    UnreadableImageError,
    decode,
    picture_of,
    read_picture,
)
from featcache.datasets.indexer import warn_of_cut_short
from featcache.datasets.levels import Flaw
from featcache.device.runtime import upload
from featcache.errors import DatasetError
from featcache.stores.table import Rows
from trainer.models.blanks import are_blank
from trainer.models.model import Model

log = logging.getLogger(__name__)

Photo = str | os.PathLike[str] | Image.Image | NDArray[Any] | Tensor

NEGATIVES = (
    "TIFFs that declare white as zero come out as negatives for this model, as they did in the "
    "release that made it or its cache. Unless it trained on such files, train it again."
)

_CHANNELS = (1, 3, 4)
# A bicubic or Lanczos resize overshoots at edges. Normalising moves most of an image.
_MOST_OVERSHOOT, _MEAN_OVERSHOOT = 0.5, 0.05


class _Reader:
    """Reads photos as a model takes them, and notes their faults for one warning of each kind."""

    def __init__(self, model: Model) -> None:
        self._side, self._decoding = model.canvas_size, model.photo_decoding
        self._cut_short: set[str] = set()
        self._flawed: dict[Flaw, set[str]] = defaultdict(set)
        self._has_negatives = False

    def canvas(self, photo: Photo, number: int) -> NDArray[np.uint8]:
        name = str(photo) if isinstance(photo, str | os.PathLike) else f"image {number}"
        picture = self._picture(photo)
        if picture.cut_short:
            self._cut_short.add(name)
        if picture.deep:
            levels = picture.deep.levels
            flaw = levels.flaw(self._decoding)
            if flaw and flaw is not Flaw.FLAT:  # a flat one is answered as blank
                self._flawed[flaw].add(name)
            if levels.min_is_white and not levels.is_inverted(self._decoding):
                self._has_negatives = True
        return picture.canvas(self._side)

    def warn(self) -> None:
        warn_of_cut_short(sorted(self._cut_short))
        for flaw, names in self._flawed.items():
            log.warning(flaw.warning(sorted(names)))
        if self._has_negatives:
            log.warning(NEGATIVES)

    def _picture(self, photo: Photo) -> Picture:
        if isinstance(photo, str | os.PathLike):
            return read_picture(Path(photo), self._side, self._decoding)
        image = photo if isinstance(photo, Image.Image) else _from_array(photo)
        try:
            jpeg = _unread_jpeg(image)
            if jpeg:
                return decode(jpeg, self._decoding, at_least=2 * self._side)
            return picture_of(image, self._decoding)
        except Exception as error:  # Pillow reads lazily, and raises nearly every kind
            raise DatasetError(
                f"Cannot read {getattr(image, 'filename', '') or image}: it is empty or damaged, "
                "or its file was closed before it was loaded."
            ) from error


class Photos:
    """Files, read as they are asked for. `skip_unreadable` is None where there is no such flag."""

    def __init__(
        self, given: Sequence[Photo], model: Model, skip_unreadable: bool | None = None
    ) -> None:
        self.given = given
        self._model, self._skip_unreadable = model, skip_unreadable
        self._reader = _Reader(model)
        self._skipped: dict[int, UnreadableImageError] = {}
        self.is_blank = np.zeros(len(given), bool)  # of those read so far

    def pixels(self, rows: Rows) -> Tensor:
        canvases = np.stack([self._canvas(row) for row in rows.tolist()])
        self.is_blank[rows] = are_blank(canvases)
        return upload(canvases, self._model.runtime.device)

    def readable(self) -> list[int]:
        """Once all are read. It warns of the others."""
        for row in sorted(self._skipped):
            log.warning(f"{self._skipped[row]} It is left out.")
        if len(self._skipped) == len(self.given):
            raise DatasetError("None of the files can be read as an image.")
        self._reader.warn()
        return [row for row in range(len(self.given)) if row not in self._skipped]

    def _canvas(self, row: int) -> NDArray[np.uint8]:
        try:
            return self._reader.canvas(self.given[row], row)
        except UnreadableImageError as error:
            if self._skip_unreadable is None:
                raise
            if not self._skip_unreadable:
                raise DatasetError(f"{error} --skip-unreadable leaves such files out.") from error
            self._skipped[row] = error
            side = self._model.canvas_size
            return np.zeros((side, side, 3), np.uint8)


def streamed(photos: Iterable[Photo], model: Model) -> Iterator[NDArray[np.uint8]]:
    """Their canvases, a batch at a time. Each is read before the next may take its place."""
    reader = _Reader(model)
    canvases = (reader.canvas(photo, number) for number, photo in enumerate(photos))
    if any(network.method for network in model.networks):
        # Its answer for one image may depend on all the others, so they wait on disk.
        with tempfile.TemporaryFile() as file:
            file.writelines(canvas.tobytes() for canvas in canvases)
            file.flush()
            if file.tell():
                side = model.canvas_size
                yield np.memmap(file, np.uint8, "r").reshape(-1, side, side, 3)
    else:
        size = model.runtime.inference_batch(model.image_size)
        while batch := list(islice(canvases, size)):
            yield np.stack(batch)
    reader.warn()


def _unread_jpeg(image: Image.Image) -> io.BytesIO | None:
    """Its file, if Pillow has not decoded it yet: we decode a large JPEG at a smaller scale."""
    source = getattr(image, "fp", None)
    # Many cameras' JPEGs hold further frames, and their `format` is then "MPO".
    if isinstance(image, JpegImageFile) and not image.tell() and source and not source.closed:
        source.seek(0)
        return io.BytesIO(source.read())
    return None


def _from_array(values: object) -> Image.Image:
    is_tensor = isinstance(values, Tensor)
    given = _as_numpy(values) if isinstance(values, Tensor) else np.asarray(values)
    array = given
    if array.ndim == 3 and len(array) in _CHANNELS:
        # Where either end could be the channels, each library's own layout decides.
        is_channels_first = is_tensor or array.shape[2] not in _CHANNELS
        array = np.moveaxis(array, 0, 2) if is_channels_first else array
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.size and (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        if array.dtype == np.uint8 or (array.dtype == np.uint16 and array.ndim == 2):
            return Image.fromarray(array)
        if array.dtype.kind == "f":
            return Image.fromarray(_from_floats(array))
    raise DatasetError(
        "An image is a path, a Pillow image, or an array or tensor of uint8 or of floats from 0 "
        "to 1, as (height, width), (height, width, channels) or (channels, height, width). This "
        f"is a {type(values).__name__} of {given.dtype} with the shape {given.shape}."
    )


def _as_numpy(tensor: Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _from_floats(array: NDArray[Any]) -> NDArray[np.uint8]:
    clipped = array.clip(0, 1)
    overshoot = np.abs(array - clipped)
    if not (overshoot.max() <= _MOST_OVERSHOOT and overshoot.mean() <= _MEAN_OVERSHOOT):
        raise DatasetError(
            f"An image of floats runs from 0 to 1, and this one from {array.min():.3g} to "
            f"{array.max():.3g}. Scale it to that range, and do not normalise it: the model does."
        )
    return np.asarray(np.rint(255 * clipped), np.uint8)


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
