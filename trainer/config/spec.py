"""What the runs of one command share: the images, the cache, the networks and the objective."""

import copy
import re
from dataclasses import dataclass
from functools import cached_property

from featcache.anchors.cached import CachedAnchors
from featcache.anchors.interface import AnchorSource
from featcache.anchors.live import LiveAnchors
from featcache.backbones.backbone import Backbone, load_backbone
from featcache.cache.format.identity import digest
from featcache.cache.freshness import network_of
from featcache.cache.library import known_indexes
from featcache.cache.pixels import cache_pixels, source_pixels
from featcache.cache.reader import Cache
from featcache.cache.select import CacheRequest, fitting_cache, named_cache
from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.images import canvas_size
from featcache.datasets.index import Index, Listing
from featcache.datasets.indexer import index_dataset
from featcache.datasets.listings import Use
from featcache.datasets.sources import absolute, list_dataset
from featcache.device.prefetch import loader_threads
from featcache.device.runtime import Runtime
from featcache.device.transfer import Placement, ReadOnDevice
from featcache.settings import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE
from trainer.config.objective import Objective, resolve_objective
from trainer.config.settings import TrainSettings
from trainer.data.splits import ALL_DOMAINS, choose_protocol, held_out_domains
from trainer.runs.folder import Record, RunFolder


@dataclass(frozen=True)
class Experiment:
    settings: TrainSettings
    objective: Objective
    runtime: Runtime
    index: Index
    cache: Cache | None
    protocol: str
    test_domains: list[str]

    @property
    def image_size(self) -> int:
        if self.cache:
            return self.cache.identity.image_size
        return self.settings.image_size or DEFAULT_IMAGE_SIZE

    @property
    def anchor_kind(self) -> str:
        if not self.objective.needs.anchors:
            return "none"
        return "cache" if self.cache else "online"

    @property
    def metric(self) -> str:
        return CATALOGUE[self.index.benchmark].metric if self.index.benchmark else "accuracy"

    @property
    def loader_threads(self) -> int:
        return self.settings.loader_threads or loader_threads()

    @cached_property
    def pixels(self) -> ReadOnDevice:
        side = canvas_size(self.image_size)
        read = cache_pixels(self.cache) if self.cache else source_pixels(self.index, side)
        return self._placement.table("pixels", read, len(self.index))

    @cached_property
    def _placement(self) -> Placement:
        return Placement.choose(self.runtime.device, self.settings.resident, self.loader_threads)

    @cached_property
    def pretrained(self) -> Backbone:
        """The network that runs tune a copy of."""
        settings = self.settings
        if self.cache and not settings.anchor_backbone:
            return network_of(self.cache, settings.weights)
        name = settings.backbone or DEFAULT_BACKBONE
        return load_backbone(name, self.image_size, settings.weights)

    @cached_property
    def frozen(self) -> Backbone:
        """The network that the anchors are of."""
        settings = self.settings
        if not settings.anchor_backbone:
            return self.pretrained
        if self.cache:
            return network_of(self.cache, settings.anchor_weights)
        return load_backbone(settings.anchor_backbone, self.image_size, settings.anchor_weights)

    @cached_property
    def anchor_source(self) -> AnchorSource | None:
        if not self.objective.needs.anchors:
            return None
        if self.cache:
            return CachedAnchors(self.cache, self.runtime.device, self._placement)
        augment = self.objective.recipe.augment
        return LiveAnchors(copy.deepcopy(self.frozen), self.index, augment, self.runtime)

    def describe(self, test_domain: str) -> Record:
        """All that decides a run's result, and no more: its folder is named by the hash of this."""
        recipe, cache = self.objective.recipe, self.cache
        reads_cache = self.anchor_kind == "cache" or recipe.probe_init
        if cache and not recipe.anchor_backbone:
            backbone, weights = cache.identity.backbone, cache.identity.weights
        else:
            backbone, weights = self.pretrained.name, self.pretrained.pretrained_hash
        return {
            "images_hash": self.index.fingerprint,
            "decoding": self.index.decoding,
            "protocol": self.protocol,
            "test_domain": test_domain,
            "backbone": backbone,
            "weights_hash": weights,
            "image_size": self.image_size,
            "precision": self.runtime.precision,
            "anchors": self.anchor_kind,
            "anchor_weights_hash": self.frozen.pretrained_hash if recipe.anchor_backbone else None,
            "cache_identity": cache.identity.hash if cache and reads_cache else None,
            "recipe": self.objective.in_effect,
        }

    def heading(self, test_domain: str) -> Record:
        """What a run's `settings.json` and `result.json` both say."""
        objective, index, cache = self.objective, self.index, self.cache
        return {
            "algorithm": objective.recipe.algorithm,
            "dataset": index.name,
            "source": str(index.source),
            "benchmark": index.benchmark,
            "images": len(index),
            "domains": index.domains,
            "seed": objective.recipe.seed,
            "steps": objective.recipe.steps,
            "selection": objective.method.selection,
            "metric": self.metric,
            **self.describe(test_domain),
            "departures": objective.departures,
            **self._weights_files(),
            "cache": _cache_facts(cache) if cache else None,
        }

    def _weights_files(self) -> dict[str, str | None]:
        """None stands for the backbone's published weights."""
        settings = self.settings
        given = {"weights_file": settings.weights, "anchor_weights_file": settings.anchor_weights}
        files = {name: str(path) if path else None for name, path in given.items()}
        if self.cache:
            cached = "anchor_weights_file" if settings.anchor_backbone else "weights_file"
            files[cached] = files[cached] or self.cache.manifest.origin.weights_file
        return files

    def folder(self, test_domain: str) -> RunFolder:
        recipe = self.objective.recipe
        terms_off = [f"no_{name}" for name, on in self.objective.departures.items() if on is False]
        words = [self.index.name, recipe.algorithm, *terms_off, test_domain, f"seed{recipe.seed}"]
        readable = "-".join(re.sub(r"[^\w-]+", "_", word).strip("-")[:24] for word in words)
        return RunFolder(
            self.settings.out / f"{readable}-{digest(self.describe(test_domain))[:10]}"
        )


def prepare(settings: TrainSettings) -> Experiment:
    """Check the settings and find the data. Writes nothing."""
    runtime = Runtime.choose(settings.device, settings.precision)
    request = cache_request(settings)
    cache = None
    listing: Listing
    if settings.takes_cache:
        cache = named_cache(settings.cache, request) if settings.cache else fitting_cache(request)
        listing = cache.index
    else:
        assert settings.dataset is not None
        use = Use.DEPLOY if settings.protocol == ALL_DOMAINS else Use.TRAIN
        listing = list_dataset(settings.dataset, settings.data_dir, use=use)
    protocol = choose_protocol(listing, settings.protocol)
    test_domains = held_out_domains(listing, protocol, settings.test_domain)
    index = cache.index if cache else _indexed(listing, settings)
    objective = resolve_objective(settings, index.benchmark)
    return Experiment(settings, objective, runtime, index, cache, protocol, test_domains)


def cache_request(settings: TrainSettings) -> CacheRequest:
    """What a cache must be to serve these settings."""
    objective = resolve_objective(settings)
    is_other = settings.anchor_backbone is not None
    return CacheRequest(
        dataset=settings.dataset,
        data_dir=settings.data_dir,
        cache_dir=settings.cache_dir,
        backbone=settings.anchor_backbone if is_other else settings.backbone,
        weights=settings.anchor_weights if is_other else settings.weights,
        image_size=settings.image_size,
        augment=objective.recipe.augment if objective.needs.anchors else None,
    )


def _indexed(listing: Listing, settings: TrainSettings) -> Index:
    known = known_indexes(settings.cache_dir, listing)
    return index_dataset(listing, skip_unreadable=settings.skip_unreadable, known=known)


def _cache_facts(cache: Cache) -> Record:
    summary = cache.manifest.summary(cache.path)
    facts = {name: summary[name] for name in ("path", "identity", "views", "probes", "precision")}
    return facts | {"absolute_path": str(absolute(cache.path))}
