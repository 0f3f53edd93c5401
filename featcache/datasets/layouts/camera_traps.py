"""TerraIncognita straight from Caltech Camera Traps: one folder of images, and annotations."""

import json
from collections.abc import Iterator
from pathlib import Path

from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.folders import is_junk
from featcache.datasets.layouts.found import FoundImages, LabelledPath
from featcache.errors import DatasetError

_IMAGES = "eccv_18_all_images_sm"
_TERRA = CATALOGUE["TerraIncognita"]


def read(root: Path) -> FoundImages | None:
    if not (root / _IMAGES).is_dir():
        return None
    patterns = ("*_annotations.json", "*/*_annotations.json")
    files = [file for pattern in patterns for file in root.glob(pattern)]
    files = [file for file in files if not any(map(is_junk, file.relative_to(root).parts))]
    if not files:
        raise DatasetError(
            f"{root} holds {_IMAGES} but no annotations. Unpack eccv_18_annotations.tar.gz there."
        )
    # An image that shows two kinds of animal has a row for each, as in DomainBed.
    rows: set[LabelledPath] = set()
    for file in files:
        try:
            rows.update(_annotated(file))
        except (ValueError, KeyError, TypeError) as error:
            raise DatasetError(f"{file} is not a whole annotation file: {error!r}.") from error
    return FoundImages(root, list(rows), benchmark=_TERRA.name)


def _annotated(file: Path) -> Iterator[LabelledPath]:
    content = json.loads(file.read_bytes())
    categories = {category["id"]: category["name"] for category in content["categories"]}
    images = {image["id"]: image for image in content["images"]}
    for annotation in content["annotations"]:
        image = images[annotation["image_id"]]
        domain, label = f"location_{image['location']}", categories[annotation["category_id"]]
        if domain in _TERRA.counts and label in _TERRA.class_names:
            yield LabelledPath(f"{_IMAGES}/{image['file_name']}", domain, label)
