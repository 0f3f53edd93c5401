"""What an audit finds in a cache, and its record."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from featcache.cache.freshness import current_index
from featcache.cache.reader import Cache
from featcache.cache.select import select_cache
from featcache.datasets.groups import groups_of
from featcache.datasets.index import Index
from featcache.datasets.indexer import read_thumbnails
from featcache.datasets.sources import find_dataset
from featcache.datasets.thumbnails import merged
from featcache.device.runtime import Runtime
from featcache.stores.table import Rows
from featcache.text import counted
from trainer.analyses.audit.copies import domains_differ, labels_differ, members, near_copies
from trainer.analyses.audit.suspects import Suspect, Verdict, judge_labels
from trainer.config.resolver import cache_request
from trainer.config.settings import TrainSettings
from trainer.data.folds import FOLDS
from trainer.data.labels import unlabelled_name, without_label
from trainer.engine.linear import Examples
from trainer.runs.folder import Record

log = logging.getLogger(__name__)

RARE_NOTE = (
    f"A class needs {FOLDS} groups of images. Near-copies count as one, as do the rows of a group, "
    "patient or subject."
)


@dataclass(frozen=True)
class Findings:
    cache: Cache
    index: Index  # with the class of the unlabelled images
    labelled: Index  # without
    verdict: Verdict
    copies: list[Rows]

    @classmethod
    def of(cls, settings: TrainSettings) -> Self:
        """`settings` are a probe's, and find its cache."""
        runtime = Runtime.choose(settings.device, settings.precision)
        cache = select_cache(cache_request(settings), settings.cache)
        named = find_dataset(settings.dataset, settings.data_dir) if settings.dataset else None
        index = current_index(cache, named)
        if index.thumbnails is None:  # once, for both kinds of groups
            index = replace(index, thumbnails=read_thumbnails(index))
        labelled = without_label(index, settings.unlabelled or unlabelled_name(index.classes))
        groups = groups_of(index, settings.group_by)
        for warning in groups.warnings:
            log.warning(warning)
        copies = members(labelled, near_copies(index, cache.embeddings))
        # Copies share a fold, or they would vouch for each other.
        pairs = [(rows[0], row) for rows in copies for row in rows[1:]]
        numbers = merged(groups.numbers, groups.numbers[np.array(pairs, np.int64).T])
        examples = Examples(cache.embeddings, labelled, runtime.device)
        with runtime.selected():
            return cls(cache, index, labelled, judge_labels(examples, numbers), copies)

    @property
    def summary(self) -> str:
        return (
            f"{self.index.name}: {counted(len(self.verdict.suspects), 'suspect label')} among "
            f"{self.verdict.judged:,}, and {counted(len(self.copies), 'group')} of near-copies"
        )

    @cached_property
    def record(self) -> Record:
        return {
            "dataset": self.index.name,
            "cache": str(self.cache.path),
            "backbone": self.cache.identity.backbone,
            "images": len(self.index),
            "judged": self.verdict.judged,
            "suspects": [self._suspect(suspect) for suspect in self.verdict.suspects],
            "copies": [
                {
                    "labels_differ": labels_differ(self.labelled, rows),
                    "domains_differ": domains_differ(self.labelled, rows),
                    "images": [self.image(row) for row in rows.tolist()],
                }
                for rows in self.copies
            ],
            "rare_classes": [rare._asdict() for rare in self.verdict.rare],
        }

    def image(self, row: int) -> Record:
        index = self.index
        return {
            "path": str(index.root / index.paths[row]),
            "domain": index.domains[index.domain_ids[row]],
            "label": index.classes[index.labels[row]],
        }

    def _suspect(self, suspect: Suspect) -> Record:
        return self.image(suspect.row) | {
            "suggested": suspect.suggested,
            "probability": suspect.probability,
            "suggested_probability": suspect.confidence,
        }
