"""One run, resolved: what will run, on what, and what it will be called."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from featcache.backbones.backbone import Backbone
from featcache.cache.reader import Cache
from featcache.cache.request import RESTRAINTS, imposed
from featcache.datasets.catalogue import CATALOGUE
from featcache.datasets.index import Index
from featcache.datasets.sources import absolute
from featcache.device.runtime import Runtime
from featcache.hashing import digest
from trainer.config.networks import Networks
from trainer.config.objective import Objective
from trainer.config.settings import is_probe
from trainer.config.teacher import Teacher
from trainer.data.labels import labelled_domains
from trainer.data.splits import GROUPED, LEAVE_ONE_OUT, Holdout, Split
from trainer.methods.base import Sizes
from trainer.models.model import Model, Seen
from trainer.recipe import CHOSEN_DOMAINS, Recipe
from trainer.runs.copies import SweepFile
from trainer.runs.folder import Record, RunFolder
from trainer.runs.naming import run_name


@dataclass(frozen=True)
class Machine:
    """How to run. None leaves it to the engine. Nothing here enters a run's name."""

    compile: bool | None
    cuda_graphs: bool
    grad_checkpointing: bool | None
    resident: bool | None
    loader_threads: int


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    objective: Objective
    index: Index  # less the class that --unlabelled names
    images_hash: str  # of the whole dataset
    teacher: Teacher | None
    start: Model | None
    cache: Cache | None
    networks: Networks
    holdout: Holdout
    split: Split
    runtime: Runtime
    machine: Machine
    out: Path
    given: Record  # the settings as they were given, only to be recorded
    sweep_file: SweepFile | None = None  # of the sweep that trains it
    original: RunFolder | None = None  # the run that it repeats
    inherited: Seen | None = None  # what its start, its weights and its teacher trained on
    seen_test_domains: tuple[str, ...] = ()
    refits_classifier: bool = False

    @property
    def protocol(self) -> str:
        return self.holdout.protocol

    @property
    def test_domain(self) -> str:
        return self.holdout.name

    @property
    def own_settings(self) -> Record:
        """With those given, these resolve to this run alone."""
        tests, sources = self.holdout.tests, self.holdout.sources
        own: Record = {"test_domain": list(tests) if len(tests) > 1 else tests[0]}
        return own | ({"train_domain": list(sources)} if sources else {})

    @property
    def is_own_data(self) -> bool:
        """Whether it takes the defaults for a user's images, and not a benchmark's protocol."""
        return self.split.is_grouped

    @property
    def metric(self) -> str:
        if self.is_own_data:
            return "balanced_accuracy"
        return CATALOGUE[self.index.benchmark].metric if self.index.benchmark else "accuracy"

    @property
    def images_a_step(self) -> int:
        return images_a_step(self.objective.recipe, self.split)

    @property
    def has_pooled_gt(self) -> bool:
        """Without probes a cache keeps only the maps' means, and GT compares those."""
        takes_gt = self.objective.takes_gt
        is_cached = self.cache and self.objective.needs.anchors
        return bool(takes_gt and is_cached and self.cache and not self.cache.identity.probes)

    def sizes(self, backbone: Backbone) -> Sizes:
        anchors = backbone.shapes
        if self.networks.anchor_backbone:
            anchors = (self.cache.manifest if self.cache else self.networks.frozen).shapes
        names, sources = tuple(self.index.classes), self.split.sources
        return Sizes(len(names), backbone.shapes, anchors, sources, names, len(self.index))

    @cached_property
    def folder(self) -> RunFolder:
        name = run_name(self.index.name, self._deciding(), self.objective.departures)
        return RunFolder(self.out / name)

    def record(self) -> Record:
        """What a run's `settings.json` and `result.json` both say."""
        objective, index, cache = self.objective, self.index, self.cache
        return {
            "algorithm": objective.recipe.algorithm,
            "method_hash": objective.files_hash,
            "title": objective.title,
            "dataset": index.name,
            "source": str(index.source),
            "benchmark": index.benchmark,
            "images": len(index),
            "domains": self._domains,
            "seed": objective.recipe.seed,
            "steps": objective.recipe.steps,
            "selection": objective.selection,
            "metric": self.metric,
            **self._deciding(),
            "recipe": objective.in_effect,
            "departures": objective.departures | ({"probes": 0} if self.has_pooled_gt else {}),
            **self.networks.files,
            "cache": _cache_facts(cache) if cache else None,
            "seen_test_domains": list(self.seen_test_domains),
            **(
                {"kept": imposed(cache.identity, RESTRAINTS)}
                if cache and is_probe(self.given)
                else {}
            ),
            **(_split_facts(self.split) if self.is_own_data else {}),
        }

    @property
    def _domains(self) -> tuple[str, ...]:
        """A table of leave-one-out runs is complete without a domain that has no labels."""
        has_gaps = "unlabelled" in self.objective.in_effect and self.protocol == LEAVE_ONE_OUT
        return labelled_domains(self.index) if has_gaps else self.index.domains

    def _deciding(self) -> Record:
        """All that decides the result, and no more."""
        cache, takes_anchors, holdout = self.cache, self.objective.needs.anchors, self.holdout
        reads_cache = (
            takes_anchors or self.objective.recipe.probe_init or self.networks.reads_tokens
        )
        backbone, weights, anchor_weights = self.networks.identity
        return {
            "images_hash": self.images_hash,
            "decoding": self.index.decoding,
            "protocol": self.protocol,
            "test_domain": self.test_domain,
            "backbone": backbone,
            "weights_hash": weights,
            "image_size": self.networks.image_size,
            "precision": self.runtime.precision,
            "anchors": ("cache" if cache else "online") if takes_anchors else "none",
            "anchor_weights_hash": anchor_weights,
            "cache_identity": cache.identity.hash if cache and reads_cache else None,
            "recipe": self.objective.hashed,
            **({"train_domains": list(holdout.sources)} if holdout.sources else {}),
            **({"test_domains": list(holdout.tests)} if self.protocol == CHOSEN_DOMAINS else {}),
        }


def images_a_step(recipe: Recipe, split: Split) -> int:
    sources = len(split.train)
    return recipe.batch_size * min(recipe.domains_per_step or sources, sources)


def _split_facts(split: Split) -> Record:
    """Runs with one `split_hash` validate and test on the same images."""
    scored = [rows.tolist() for rows in (*split.validation, split.test)]
    return {
        "split": GROUPED,
        "split_hash": digest(scored)[:16],
        "left_out_copies": len(split.left_out),
    }


def _cache_facts(cache: Cache) -> Record:
    identity = cache.identity
    facts = {name: getattr(identity, name) for name in ("views", "probes", "precision")}
    places = {"path": str(cache.path), "absolute_path": str(absolute(cache.path))}
    return places | {"identity": identity.hash} | facts
