"""The labelled images that a model is looked at on: by default, those of its own run."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from featcache.cache.pixels import ReadCanvases, cache_pixels, is_reachable, source_pixels
from featcache.cache.reader import Cache, open_cache
from featcache.cache.select import CacheRequest, named_cache
from featcache.datasets.index import Index
from featcache.datasets.indexer import index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.sources import find_dataset, list_dataset
from featcache.device.transfer import Placement, ReadOnDevice
from featcache.errors import CacheError, DatasetError
from featcache.stores.table import Rows
from trainer.data.splits import Split, recorded_split
from trainer.models.model import Answers, TrainedModel
from trainer.models.settings import UseSettings
from trainer.runs.export_folder import is_export
from trainer.runs.folder import RunFolder
from trainer.runs.seen import Seen

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Images:
    index: Index
    pixels: ReadOnDevice
    split: Split | None  # the run's, if these are the images that it trained on

    def rows_of(self, domain: str) -> Rows:
        return np.flatnonzero(self.index.domain_ids == self.index.domains.index(domain))

    def answers(self, model: TrainedModel, rows: Rows) -> Answers:
        return model.answers(self.pixels, rows, self.index.domain_ids[rows])


def images_for(model: TrainedModel, settings: UseSettings) -> Images:
    if settings.cache:
        cache = open_named_cache(settings.cache, settings, model.image_size)
        index, read = cache.index, cache_pixels(cache)
    elif settings.dataset is not None:
        index = _indexed(settings.dataset, settings.data_dir, settings.skip_unreadable)
        index = _as_seen_by(model, index)
        read = source_pixels(index, model.canvas_size)
    else:
        index, read = _own_cache(model) or _own_files(model, settings)
    split = _split(model, index) if index.fingerprint == model.record.get("images_hash") else None
    return Images(index, Placement(model.runtime.device).table("pixels", read, len(index)), split)


def seen_by(model: TrainedModel, images: Images) -> Seen | None:
    """The first release did not record it, but these images or its run's cache may tell."""
    if recorded := model.members[0].seen:
        return recorded
    own = (images.index,) if images.split else _own_cache(model)
    return Seen.of(own[0], _split(model, own[0])) if own else None


def _as_seen_by(model: TrainedModel, index: Index) -> Index:
    """With the white that the model trained with, and that `predict` takes."""
    if index.decoding in ("plain", model.decoding):
        return index
    if model.decoding == "viewer":
        log.warning(
            f"The 16-bit images of {index.name} come out dark, since this model takes 65535 for "
            "white. Rescale them to 0-255, or, if it trained on such images, train it again."
        )
    return replace(index, decoding=model.decoding)


def _split(model: TrainedModel, index: Index) -> Split:
    """A soup or an export has no recipe. Its ratio of labels changed only what trained."""
    recipe = {"label_ratio": 1, "unlabelled": model.unlabelled}
    return recorded_split(index, {"recipe": recipe} | model.record)


def open_named_cache(path: Path, settings: UseSettings, image_size: int | None = None) -> Cache:
    request = CacheRequest(
        dataset=settings.dataset,
        data_dir=settings.data_dir,
        cache_dir=path.parent,
        image_size=image_size,
    )
    return named_cache(path, request)


def _own_cache(model: TrainedModel) -> tuple[Index, ReadCanvases] | None:
    """It holds the very images that the run saw, whatever became of the source."""
    facts = model.record.get("cache") or {}
    for path in (facts[key] for key in ("path", "absolute_path") if key in facts):
        with suppress(CacheError):
            cache = open_cache(Path(path))
            # Another cache may have been put in its place.
            is_same_size = cache.identity.image_size == model.image_size
            if is_same_size and cache.index.fingerprint == model.record["images_hash"]:
                return cache.index, cache_pixels(cache)
    return None


def _own_files(model: TrainedModel, settings: UseSettings) -> tuple[Index, ReadCanvases]:
    if is_export(model.path):
        raise DatasetError(
            f"{model.path} is an export, which does not say where its images are. Name some with "
            "--dataset or --cache."
        )
    record, refusals = model.record, []
    given = record.get("given") or RunFolder(model.path).read_settings()["given"]
    dataset = given.get("dataset", record["dataset"])
    skips = settings.skip_unreadable or given["skip_unreadable"]
    places = [find_dataset(dataset, Path(one)) for one in (settings.data_dir, given["data_dir"])]
    if (source := record.get("source")) and is_reachable(Path(source)):
        places.append(Path(source))
    for place in dict.fromkeys(filter(None, places)):
        try:
            index = _indexed(str(place), settings.data_dir, skips)
        except DatasetError as error:
            refusals.append(error)
            continue
        if index.fingerprint == record["images_hash"]:
            return index, source_pixels(_as_seen_by(model, index), model.canvas_size)
        refusals.append(
            DatasetError(
                f"The images in {place} are no longer those that {model.path} trained on. "
                "Name the original ones with --dataset, or these to use them all the same."
            )
        )
    if refusals:
        raise refusals[0]
    raise DatasetError(
        f"The images that {model.path} trained on, {dataset}, are not to be found from here. "
        "Name their place with --dataset or --cache."
    )


def _indexed(dataset: str, data_dir: Path, skip_unreadable: bool) -> Index:
    listing = list_dataset(dataset, data_dir, use=Use.SCORE)
    return index_dataset(listing, skip_unreadable=skip_unreadable)
