"""The plain images' embeddings before the first step, for a classifier to start from."""

import dataclasses
from typing import cast

import numpy as np
from torch import Tensor, nn

from featcache.backbones.backbone import Frozen
from featcache.progress import track
from featcache.stores.table import Rows
from trainer.config.spec import RunSpec
from trainer.data.batches import Batches
from trainer.engine.learner import Learner
from trainer.engine.probe import start_classifier
from trainer.models.passes import PlainPasses

# Images that pass through the network for a probe's start, where no cache has their embeddings.
_LIVE_SAMPLE = 1500
_FEWEST_OF_A_CLASS = 10
_VALIDATION_SHARE = 0.25


def embedded(spec: RunSpec, learner: Learner, batches: Batches, rows: Rows) -> Tensor:
    """On the CPU, by the run's backbone as it is now."""
    frozen, size = Frozen(learner.backbone, spec.runtime), spec.networks.image_size
    passes = PlainPasses(size, spec.runtime, batches.threads, prepare=batches.plain_input)
    with track("Embedding", len(rows), "images") as advance:

        def embed(images: Tensor) -> list[Tensor]:
            embeddings = frozen(images).embedding
            advance(len(images))
            return [embeddings]

        return passes.outputs(embed, batches.read_plain, rows, spec.index.domain_ids[rows])[0]


def start_from_a_probe(spec: RunSpec, learner: Learner, batches: Batches) -> None:
    classifier = cast(nn.Linear, learner.method.classifier)
    if spec.cache and not spec.networks.anchor_backbone:
        start_classifier(classifier, spec)
        return
    labelled = class_sample(spec, spec.split.labelled, _LIVE_SAMPLE)
    validation = class_sample(spec, spec.split.validation, _VALIDATION_SHARE * _LIVE_SAMPLE)
    rows = np.unique(np.concatenate([*labelled, *validation]))
    embeddings = embedded(spec, learner, batches, rows).numpy()
    split = dataclasses.replace(spec.split, labelled=labelled, validation=validation)
    start_classifier(
        classifier,
        dataclasses.replace(spec, split=split),
        lambda wanted: embeddings[np.searchsorted(rows, wanted)],
    )


def class_sample(spec: RunSpec, groups: list[Rows], images: float) -> list[Rows]:
    """About so many, as evenly over sources and classes as they allow."""
    if sum(map(len, groups)) <= images:
        return groups
    labels, classes = spec.index.labels, len(spec.index.classes)
    most = int(np.ceil(max(images / classes, _FEWEST_OF_A_CLASS) / len(groups)))

    def of_group(group: Rows) -> Rows:
        by_class = (group[labels[group] == label] for label in np.unique(labels[group]))
        return np.concatenate([own[:: int(np.ceil(len(own) / most))] for own in by_class])

    return [of_group(group) for group in groups]
