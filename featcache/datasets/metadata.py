"""An image file less its metadata. Pillow gives up on a whole file over one tag that it cannot
parse, such as a text chunk with a wrong checksum, or a colour profile of over a megabyte."""

import struct
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from featcache.datasets.formats import format_of

_PNG_NEEDS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_TIFF_NEEDS = {
    *(256, 257, 258, 259, 262, 266, 274, 277, 284, 320, 338, 339),  # size, samples and orientation
    *(273, 278, 279, 322, 323, 324, 325),  # strips and tiles
    *(292, 293, 317, 347, *range(512, 522), 529, 530, 531, 532),  # the codecs' parameters
}
_JPEG_SCAN, _JPEG_COMMENT = 0xDA, 0xFE
_JPEG_COLOUR_SPACES = (b"JFIF\0", b"Adobe")


class Stripped(NamedTuple):
    content: bytes
    exif: bytes = b""  # for the orientation


def without_metadata(file: BinaryIO) -> Stripped | None:
    head = file.read(16)
    strip = _STRIPPERS.get(format_of(head))
    return strip(head + file.read()) if strip else None


def _png(content: bytes) -> Stripped:
    kept, exif, start = [content[:8]], b"", 8
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        kind = content[start + 4 : start + 8]
        if kind in _PNG_NEEDS:
            kept.append(content[start:end])
        elif kind == b"eXIf":
            exif = content[start + 8 : end - 4]
        start = end
    return Stripped(b"".join(kept), exif)


def _jpeg(content: bytes) -> Stripped:
    kept, exif, start = [content[:2]], b"", 2
    while content[start] == 0xFF and (marker := content[start + 1]) != _JPEG_SCAN:
        end = start + 2 + int.from_bytes(content[start + 2 : start + 4])
        body = content[start + 4 : end]
        is_metadata = marker >> 4 == 0xE or marker == _JPEG_COMMENT
        if not is_metadata or (body.startswith(_JPEG_COLOUR_SPACES) and len(body) >= 12):
            kept.append(content[start:end])
        elif body.startswith(b"Exif\0\0"):
            exif = exif or body
        start = end
    return Stripped(b"".join([*kept, content[start:]]), exif)


def _tiff(content: bytes) -> Stripped:
    """The first directory is written again in its place, so that every offset still holds."""
    order = "<" if content.startswith(b"II") else ">"
    version, start = struct.unpack_from(f"{order}HI", content, 2)
    if version != 42:  # BigTIFF
        return Stripped(content)
    (count,) = struct.unpack_from(f"{order}H", content, start)
    entries = [content[at : at + 12] for at in range(start + 2, start + 2 + 12 * count, 12)]
    kept = [one for one in entries if struct.unpack_from(f"{order}H", one)[0] in _TIFF_NEEDS]
    directory = struct.pack(f"{order}H", len(kept)) + b"".join(kept) + bytes(4)
    return Stripped(content[:start] + directory + content[start + len(directory) :])


_STRIPPERS: dict[str | None, Callable[[bytes], Stripped]] = {
    "PNG": _png,
    "JPEG": _jpeg,
    "TIFF": _tiff,
}
