"""The labelled images that a model is looked at on: by default, those of its own run."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from featcache.cache.choosing import CacheRequest, named_cache
from featcache.cache.layout import MANIFEST
from featcache.cache.reading import Cache, open_cache
from featcache.datasets.index import Index
from featcache.datasets.indexing import index_dataset
from featcache.datasets.locating import find_dataset, list_dataset
from featcache.datasets.tabulating import Use
from featcache.datasets.wording import some
from featcache.errors import DatasetError
from featcache.pixels import cache_pixels, is_reachable, source_pixels
from featcache.stores.table import Rows
from featcache.transfer import Placement, ReadOnDevice
from trainer.models.settings import UseSettings
from trainer.models.trained import TrainedModel
from trainer.runs.folder import RunFolder
from trainer.splits import Split, make_split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Images:
    index: Index
    pixels: ReadOnDevice
    split: Split | None  # the run's, if these are the images that it trained on

    def rows_of(self, domain: str) -> Rows:
        return np.flatnonzero(self.index.domain_ids == self.index.domains.index(domain))


def images_for(model: TrainedModel, settings: UseSettings) -> Images:
    is_named = settings.dataset is not None or settings.cache is not None
    if not is_named:
        settings = _as_trained(model, settings)
    if settings.cache:
        # The run's own cache holds the very images that it saw, whatever became of the source.
        cache = (
            open_named_cache(settings.cache, settings, model.image_size)
            if is_named
            else open_cache(settings.cache)
        )
        index, read = cache.index, cache_pixels(cache)
    else:
        assert settings.dataset is not None
        listing = list_dataset(settings.dataset, settings.data_dir, use=Use.SCORE)
        index = index_dataset(listing, skip_unreadable=settings.skip_unreadable)
        read = source_pixels(index, model.canvas_size)

    record, split = model.record, None
    if index.fingerprint == record["images_hash"]:
        split = make_split(index, record["protocol"], record["test_domain"], record["seed"])
    elif not is_named:
        raise DatasetError(
            f"The images in {index.source} are no longer those that {model.path} trained on. "
            "Name the original ones with --dataset, or these to use them all the same."
        )
    elif shared := sorted(set(index.domains) & set(record["domains"]) - {record["test_domain"]}):
        log.warning(
            f"These are not the run's images, so its split does not apply. Yet it trained on "
            f"{some(shared)}, which may flatter the figures there."
        )
    return Images(index, Placement(model.runtime.device).table("pixels", read, len(index)), split)


def open_named_cache(path: Path, settings: UseSettings, image_size: int | None = None) -> Cache:
    request = CacheRequest(
        dataset=settings.dataset,
        data_dir=settings.data_dir,
        cache_dir=path.parent,
        image_size=image_size,
    )
    return named_cache(path, request)


def _as_trained(model: TrainedModel, settings: UseSettings) -> UseSettings:
    record = model.record
    if record["cache"] and (Path(record["cache"]["path"]) / MANIFEST).is_file():
        return dataclasses.replace(settings, cache=Path(record["cache"]["path"]))
    given = record.get("given") or RunFolder(model.path).read_settings()["given"]
    dataset = given.get("dataset", record["dataset"])
    skips = settings.skip_unreadable or given["skip_unreadable"]
    for data_dir in (settings.data_dir, Path(given["data_dir"])):
        if find_dataset(dataset, data_dir):
            return dataclasses.replace(
                settings, dataset=dataset, data_dir=data_dir, skip_unreadable=skips
            )
    source = record.get("source")
    if source and is_reachable(Path(source)):
        return dataclasses.replace(settings, dataset=source, skip_unreadable=skips)
    raise DatasetError(
        f"The images that {model.path} trained on, {dataset}, are not to be found from here. "
        "Name their place with --dataset or --cache."
    )
