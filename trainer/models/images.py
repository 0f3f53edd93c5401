"""The images that a model is scored on: by default, those of its own run."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featcache.cache.freshness import has_source, source_changes
from featcache.cache.pixels import ReadCanvases, cache_pixels, is_reachable, source_pixels
from featcache.cache.reader import Cache, open_cache
from featcache.cache.request import CacheRequest
from featcache.cache.select import named_cache
from featcache.datasets.index import Index
from featcache.datasets.indexer import index_dataset
from featcache.datasets.levels import heeds_min_is_white, is_partial_range, range_of
from featcache.datasets.listings import Use
from featcache.datasets.negatives import negative_images
from featcache.datasets.sources import find_dataset, list_dataset
from featcache.device.transfer import ReadOnDevice, TablePlacement
from featcache.errors import CacheError, DatasetError, DcclError
from featcache.stores.table import Rows
from trainer.data.splits import GROUPED, Split
from trainer.data.stored_split import split_of_run
from trainer.data.token_batches import StoredTokens
from trainer.method_table import PROBE
from trainer.models.blanks import BlankWatch
from trainer.models.loose import index_any
from trainer.models.model import Answers, Model, Seen
from trainer.models.photos import NEGATIVES
from trainer.models.settings import UseSettings
from trainer.runs.folder import Record, RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Images:
    index: Index
    pixels: ReadOnDevice
    blanks: BlankWatch
    split: Split | None  # the run's, if these are the images that it trained on
    is_own: bool  # they are, or they are its dataset as that has changed since
    cache: Cache | None  # the run's own, if they are its images as they were
    tokens: StoredTokens | None = None  # where the model trained from such, it is scored on them
    has_pixels: bool = True  # or else `pixels` and `blanks` raise an error that says why not

    @classmethod
    def of(cls, model: Model, index: Index, read: ReadCanvases, cache: Cache | None = None) -> Self:
        is_same = index.fingerprint == model.record.get("images_hash")
        blanks = BlankWatch(read, len(index))
        pixels = TablePlacement(model.runtime.device).table("pixels", blanks.read, len(index))
        split = _split(model, index) if is_same else None
        return cls(index, pixels, blanks, split, is_same, cache)

    @classmethod
    def without_pixels(cls, model: Model, cache: Cache, why: DcclError) -> Self:
        """They serve only a model that takes the cache's tokens."""

        def refuse(rows: Rows) -> NoReturn:
            raise why

        images = cls.of(model, cache.index, refuse).with_tokens(model, cache)
        if images.tokens is None:
            raise why
        return replace(images, has_pixels=False)

    def with_tokens(self, model: Model, cache: Cache | None) -> Self:
        """The cache's, if they are of these images and are what the model's frozen blocks give."""
        if not (cache and model.tokens) or cache.index.fingerprint != self.index.fingerprint:
            return self
        identity = cache.identity
        is_alike = all(getattr(identity, name) == value for name, value in model.tokens.items())
        if not is_alike or identity.decoding not in (model.decoding, model.photo_decoding):
            return self
        return replace(self, tokens=StoredTokens(cache, TablePlacement(model.runtime.device)))

    def rows_of(self, domain: str) -> Rows:
        return np.flatnonzero(self.index.domain_ids == self.index.domains.index(domain))

    def answers(self, model: Model, rows: Rows) -> Answers:
        if self.tokens:
            return model.from_tokens.answers(self.tokens.plain, rows, self.index.domain_ids[rows])
        return model.answers(self.pixels, rows, self.index.domain_ids[rows])

    def embeddings(self, model: Model, rows: Rows) -> Tensor:
        domains = self.index.domain_ids[rows]
        if self.tokens:
            return model.from_tokens.embeddings(self.tokens.plain, rows, domains)
        return model.embeddings(self.pixels, rows, domains)


@dataclass(frozen=True)
class LabelledAnswers:
    """A model's answers beside the true labels. Its arrays have a place for each of `rows`."""

    model: Model
    images: Images
    rows: Rows
    labels: NDArray[np.int64]  # as the model numbers them; -1 for a class that it lacks
    answers: Answers

    @classmethod
    def of(cls, model: Model, images: Images, rows: Rows, answers: Answers | None = None) -> Self:
        numbers = np.array([class_number(name, model.classes) for name in images.index.classes])
        labels = numbers[images.index.labels[rows]]
        return cls(model, images, rows, labels, answers or images.answers(model, rows))

    @cached_property
    def predictions(self) -> NDArray[np.int64]:
        return self.answers.logits.argmax(dim=1).numpy()

    @property
    def is_known(self) -> NDArray[np.bool_]:
        return self.labels >= 0

    @property
    def is_mistake(self) -> NDArray[np.bool_]:
        return np.asarray(self.is_known & (self.predictions != self.labels))

    def true_class(self, place: int) -> str:
        """In the model's spelling, if it has that class."""
        label = int(self.labels[place])
        if label >= 0:
            return self.model.classes[label]
        index = self.images.index
        return index.classes[int(index.labels[self.rows[place]])]

    def by_confidence(self, among: NDArray[np.bool_]) -> Rows:
        """Those places, from the most confident answer down."""
        calibration, places = self.model.calibration, np.flatnonzero(among)
        logits = self.answers.logits[places].double()
        confidences = calibration.confidences(logits) if calibration else logits.softmax(dim=1)
        return places[np.argsort(-confidences.amax(dim=1).numpy(), kind="stable")]


def images_for(model: Model, settings: UseSettings) -> Images:
    if settings.cache:
        cache = open_named_cache(settings.cache, settings, model.image_size)
        try:
            return Images.of(model, *_as_the_model_reads(model, cache)).with_tokens(model, cache)
        except CacheError as error:
            return Images.without_pixels(model, cache, error)
    if settings.dataset is not None:
        index = _indexed(settings.dataset, settings.data_dir, settings.skip_unreadable)
        return _of_files(model, index)
    return _own_images(model, settings)


def images_to_evaluate(model: Model, settings: UseSettings) -> Images:
    """These may lack labels, and the run's own dataset may have changed."""
    if settings.cache:
        return images_for(model, settings)
    if settings.dataset is not None:
        return _of_files(model, index_any(settings.dataset, model, settings))
    return _own_images(model, settings, may_have_changed=True)


def _own_images(model: Model, settings: UseSettings, *, may_have_changed: bool = False) -> Images:
    cache = own_cache(model)
    if cache and _gives_pixels(cache, may_have_changed):
        images = Images.of(model, cache.index, cache_pixels(cache), cache=cache)
        return images.with_tokens(model, cache)
    try:
        index = _own_files(model, settings, may_have_changed)
    except DatasetError as error:
        if cache is None:
            raise
        return Images.without_pixels(model, cache, error)
    return replace(_of_files(model, index), is_own=True).with_tokens(model, cache)


def _gives_pixels(cache: Cache, may_have_changed: bool) -> bool:
    """One that holds none reads the files, and fails on any that has changed."""
    if cache.manifest.has_pixels:
        return True
    return has_source(cache) and not (may_have_changed and source_changes(cache))


def _of_files(model: Model, index: Index) -> Images:
    index = _with_model_decoding(model, index)
    return Images.of(model, index, source_pixels(index, model.canvas_size))


@torch.no_grad()
def cached_answers(model: Model, images: Images, rows: Rows) -> Answers | None:
    """A probe's, from the very embeddings that it was scored on, if its cache has all the rows."""
    is_probe = model.kind == "run" and model.record["algorithm"] == PROBE
    cache = own_cache(model) if is_probe and is_grouped(model) else None
    if cache is None or cache.identity.hash != model.record["cache"]["identity"]:
        return None
    places = {bytes(content): row for row, content in enumerate(cache.index.files["hash"])}
    cached = np.array(
        [places.get(bytes(content), -1) for content in images.index.files["hash"][rows]]
    )
    if (cached < 0).any():
        return None
    embeddings = torch.from_numpy(np.ascontiguousarray(cache.embeddings(cached)))
    logits = model.network.classifier(embeddings.to(model.runtime.device).float()).cpu()
    return Answers(logits, logits.amax(dim=1))


def is_grouped(model: Model) -> bool:
    """Whether its run had the split for one's own data."""
    return model.record.get("split") == GROUPED


def group_column(model: Model) -> str | None:
    """Its run's --group-by. A soup has it among its flags, and an export beside its other keys."""
    record = model.record
    settings: Record = record.get("recipe") or record.get("given") or record
    column: str | None = settings.get("group_by")
    return column


def class_number(name: str, classes: list[str]) -> int:
    """Letter case only breaks a tie. A class that the model lacks is -1."""
    if name in classes:
        return classes.index(name)
    folded = [known.casefold() for known in classes]
    return folded.index(name.casefold()) if name.casefold() in folded else -1


def seen_by(model: Model, images: Images) -> Seen:
    """Where a model does not name its images, these or its run's cache may tell."""
    if model.seen.validated:
        return model.seen
    index, split = images.index, images.split
    if split is None and (cache := own_cache(model)):
        index, split = cache.index, _split(model, cache.index)
    if split is None:
        return model.seen
    seen = Seen.of(index, split)
    if model.seen.hashes is None:
        return seen
    return replace(model.seen, validated=seen.validated, tested=seen.tested)


def among(index: Index, hashes: frozenset[bytes]) -> NDArray[np.bool_]:
    """For each row, whether its file has one of these hashes."""
    return np.array([bytes(content) in hashes for content in index.files["hash"]], bool)


def _with_model_decoding(model: Model, index: Index) -> Index:
    """With the white that the model trained with, and that `predict` takes."""
    if index.decoding in ("plain", model.photo_decoding):
        return index
    if heeds_min_is_white(index.decoding) and not heeds_min_is_white(model.photo_decoding):
        log.warning(NEGATIVES)
    if is_partial_range(index.decoding) and not is_partial_range(model.photo_decoding):
        log.warning(
            f"The 16-bit images of {index.name} come out dark, since this model takes 65535 for "
            "white. Rescale them to 0-255, or, if it trained on such images, train it again."
        )
    return replace(index, decoding=model.photo_decoding)


def _as_the_model_reads(model: Model, cache: Cache) -> tuple[Index, ReadCanvases]:
    """Where a cache has its 16-bit images on another scale, their files are read instead."""
    stored = cache.index
    index = _with_model_decoding(model, stored)
    is_alike = range_of(index.decoding) == range_of(stored.decoding) and (
        bool(negative_images(index)) == bool(negative_images(stored))
    )
    if is_alike or not has_source(cache):
        return stored, cache_pixels(cache)
    return index, source_pixels(index, model.canvas_size)


def _split(model: Model, index: Index) -> Split | None:
    """An export keeps no grouped split, and knows its images by their hashes alone."""
    if model.kind == "export" and is_grouped(model):
        return None
    # A soup or an export has no recipe. Its ratio of labels changed only what trained.
    recipe = {"label_ratio": 1, "unlabelled": model.unlabelled}
    return split_of_run(model.path, index, {"recipe": recipe} | model.record)


def open_named_cache(path: Path, settings: UseSettings, image_size: int | None = None) -> Cache:
    request = CacheRequest(
        dataset=settings.dataset,
        data_dir=settings.data_dir,
        cache_dir=path.parent,
        image_size=image_size,
    )
    return named_cache(path, request)


def own_cache(model: Model) -> Cache | None:
    """It holds the very images that the run saw, whatever became of the source."""
    facts = model.record.get("cache") or {}
    for path in (facts[key] for key in ("path", "absolute_path") if key in facts):
        with suppress(CacheError):
            cache = open_cache(Path(path))
            # Another cache may have been put in its place.
            made = (cache.identity.image_size, cache.identity.decoding)
            is_alike = made == (model.image_size, model.decoding)
            if is_alike and cache.index.fingerprint == model.record["images_hash"]:
                return cache
    return None


def _own_files(model: Model, settings: UseSettings, may_have_changed: bool) -> Index:
    if model.kind == "export":
        raise DatasetError(
            f"{model.path} is an export, which does not say where its images are. Name some with "
            "--dataset or --cache."
        )
    record, refusals, changed = model.record, [], []
    given = record.get("given") or RunFolder(model.path).read_settings()["given"]
    dataset = given.get("dataset", record["dataset"])
    skip_unreadable = settings.skip_unreadable or given["skip_unreadable"]
    data_dirs = (settings.data_dir, Path(given["data_dir"]))
    places = [find_dataset(dataset, data_dir) for data_dir in data_dirs]
    source = record.get("source")
    if source and is_reachable(Path(source)):
        places.append(Path(source))
    for place in dict.fromkeys(filter(None, places)):
        try:
            index = _indexed(str(place), settings.data_dir, skip_unreadable)
        except DatasetError as error:
            refusals.append(error)
            continue
        if index.fingerprint == record["images_hash"]:
            return index
        changed.append(index)
        refusals.append(
            DatasetError(
                f"The images in {place} are no longer those that {model.path} trained on. "
                "Name the original ones with --dataset, or these to use them all the same."
            )
        )
    if may_have_changed and changed:
        known = (model.seen.hashes or frozenset()) | model.seen.validated | model.seen.tested
        index = max(changed, key=lambda index: int(among(index, known).sum()))
        if among(index, known).any():  # else it is a namesake
            return index
    if refusals:
        raise refusals[0]
    raise DatasetError(
        f"The images that {model.path} trained on, {dataset}, are not to be found from here. "
        "Name their place with --dataset or --cache. A cache serves only if it holds pixels."
    )


def _indexed(dataset: str, data_dir: Path, skip_unreadable: bool) -> Index:
    listing = list_dataset(dataset, data_dir, use=Use.SCORE)
    return index_dataset(listing, skip_unreadable=skip_unreadable)
