"""Images that may have no labels: a folder without classes, or a table of paths."""

import logging
from collections.abc import Iterable
from pathlib import Path

from featcache.datasets.folders import walk
from featcache.datasets.images import read_canvas
from featcache.datasets.index import Index, Listing
from featcache.datasets.indexer import index_dataset
from featcache.datasets.layouts import spreadsheet
from featcache.datasets.layouts.class_folders import STRAY
from featcache.datasets.layouts.csv_rows import LabelledTableError
from featcache.datasets.layouts.found import FoundImages, LabelledPath
from featcache.datasets.listings import Use, tabulate
from featcache.datasets.sources import find_dataset, list_dataset
from featcache.errors import DatasetError, one_line
from trainer.models.blanks import is_blank
from trainer.models.model import Model
from trainer.models.settings import UseSettings

log = logging.getLogger(__name__)

UNLABELLED = "unlabelled"


def index_any(dataset: str, model: Model, settings: UseSettings) -> Index:
    """A blank frame is no fault here, unless it is labelled as one of the model's classes."""
    classes = _folded(model.classes)

    def is_handled(index: Index, row: int) -> bool:
        if index.classes[index.labels[row]].casefold() in classes:
            return False
        file = index.root / index.paths[row]
        return is_blank(read_canvas(file, model.canvas_size, index.decoding))

    listing = list_any(dataset, settings.data_dir, model.classes)
    return index_dataset(listing, skip_unreadable=settings.skip_unreadable, is_handled=is_handled)


def list_any(dataset: str, data_dir: Path, classes: list[str]) -> Listing:
    """As a dataset if it is one. Else each image gets the label that stands for none."""
    source = find_dataset(dataset, data_dir)
    try:
        listing = list_dataset(dataset, data_dir, use=Use.SCORE, quiet=True)
    except DatasetError:
        found = _without_labels(source, classes) if source else None
        if found is None:
            raise
    else:
        has_strays = STRAY in listing.left_out.values() and names_no_class(listing, classes)
        found = _without_labels(listing.source, classes) if has_strays else None
    if found is None or source is None:
        return list_dataset(dataset, data_dir, use=Use.SCORE)
    listing, warnings = tabulate(source, found, Use.SCORE)
    for warning in warnings:
        log.warning(one_line(warning))
    return listing


def names_no_class(listing: Listing, classes: list[str]) -> bool:
    """Whether its folders are dates or cameras, say, for all that a model of these can tell."""
    is_folder = listing.source.is_dir() and not listing.benchmark
    return is_folder and _folded(classes).isdisjoint(_folded(listing.classes))


def _without_labels(source: Path, classes: list[str]) -> FoundImages | None:
    """None if there is a sign of labels, which must not be passed over for a fault in them."""
    if not source.is_dir():
        return _unlabelled_table(source, classes)
    tree = walk(source)
    filled = {folder: paths for folder, paths in tree.images.items() if paths}
    if not filled or any(_folded(classes) & _folded(folder) for folder in filled):
        return None
    paths = [path for paths in filled.values() for path in paths]
    rows = [LabelledPath(path, source.name, UNLABELLED) for path in paths]
    return FoundImages(source, rows, left_out=tree.left_out)


def _unlabelled_table(source: Path, classes: list[str]) -> FoundImages | None:
    try:
        found = spreadsheet.read(source, unlabelled=UNLABELLED)
    except LabelledTableError:
        return None
    columns = (found and found.columns) or {}
    others = (cells.values() for name, cells in columns.items() if name != "predicted")
    return None if any(_folded(classes) & _folded(cells) for cells in others) else found


def _folded(names: Iterable[str]) -> set[str]:
    return {name.casefold() for name in names}
