"""A picture of a dataset: a few images of each class (a row) in each domain (a column)."""

import logging
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from featcache.datasets.images import read_canvas
from featcache.datasets.index import Listing
from featcache.durable import replacing
from featcache.errors import SettingsError

log = logging.getLogger(__name__)

MAX_DOMAINS = 24
MAX_CLASSES = 400

_SUFFIXES = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_THUMBNAIL = 64
_THUMBNAILS_A_ROW = 16
_GUTTER = 8
_NAMES_WIDTH = 150
_NAMES_HEIGHT = 24


def sheet_format(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise SettingsError(f"A contact sheet is a .png or .jpg file, which {path} is not.")
    return _SUFFIXES[path.suffix.lower()]


def write_contact_sheet(listing: Listing, path: Path) -> None:
    """Draw the first `MAX_DOMAINS` domains and `MAX_CLASSES` classes. A gap is left grey."""
    domains, classes = listing.domains[:MAX_DOMAINS], listing.classes[:MAX_CLASSES]
    if (domains, classes) != (listing.domains, listing.classes):
        log.warning(
            "The sheet shows the first %d domains and %d classes.", len(domains), len(classes)
        )
    samples = min(4, math.ceil(_THUMBNAILS_A_ROW / len(domains)))
    lefts = _NAMES_WIDTH + (samples * _THUMBNAIL + _GUTTER) * np.arange(len(domains) + 1)
    tops = _NAMES_HEIGHT + (_THUMBNAIL + _GUTTER) * np.arange(len(classes) + 1)
    sheet = Image.new("RGB", (int(lefts[-1]), int(tops[-1])), "gainsboro")

    for label, name in enumerate(classes):
        sheet.paste(_caption(name, _NAMES_WIDTH - _GUTTER, _THUMBNAIL), (0, int(tops[label])))
    for domain, name in enumerate(domains):
        sheet.paste(_caption(name, samples * _THUMBNAIL, _NAMES_HEIGHT), (int(lefts[domain]), 0))
        in_domain = np.flatnonzero(listing.domain_ids == domain)
        for label in range(len(classes)):
            rows = in_domain[listing.labels[in_domain] == label]
            for place, row in enumerate(rows[:: max(1, len(rows) // samples)][:samples]):
                pixels = read_canvas(
                    listing.root / listing.paths[row], _THUMBNAIL, listing.decoding
                )
                corner = (int(lefts[domain]) + place * _THUMBNAIL, int(tops[label]))
                sheet.paste(Image.fromarray(pixels), corner)
    with replacing(path) as partial:
        sheet.save(partial, sheet_format(path))
    log.info("Wrote %s", path)


def _caption(name: str, width: int, height: int) -> Image.Image:
    """A name on a strip of its own, which cuts it off before it covers a neighbour."""
    strip = Image.new("RGB", (width, height), "gainsboro")
    text = "".join(letter if letter.isprintable() else "?" for letter in name)
    ImageDraw.Draw(strip).text((2, height / 2), text, "black", ImageFont.load_default(13), "lm")
    return strip
