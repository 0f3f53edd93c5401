"""Learning from a teacher, for any method: one more loss term, and labels where there are none."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from featcache.backbones.backbone import Features
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds
from trainer.config.spec import RunSpec
from trainer.config.teacher import Teacher
from trainer.data.batches import TaughtBatch, TeacherOutputs
from trainer.data.labels import NO_LABEL
from trainer.engine.encoder import Encoder
from trainer.engine.linear import Examples, best_probe, pieces
from trainer.methods.base import Batch
from trainer.methods.optimizers import Optimizers
from trainer.recipe import Recipe

TERM = "teacher"
_HEAD_LR_FACTOR = 20


class CachedTeacher:
    """What the teacher says of a run's training images. It reads no other image's embedding, but
    for the validation images that choose its probe."""

    def __init__(self, spec: RunSpec) -> None:
        assert spec.teacher is not None
        self._spec, self._embeddings = spec, spec.teacher.embeddings
        labelled = np.concatenate(spec.split.labelled)
        self._labels = np.full(len(spec.index), NO_LABEL, np.int64)
        self._labels[labelled] = spec.index.labels[labelled]
        self._mean, self._deviation = self._moments(np.sort(np.concatenate(spec.split.train)))
        if spec.split.has_unlabelled:
            _ = self.probe  # before the loader's threads all ask for it

    @cached_property
    def probe(self) -> nn.Linear:
        """Chosen by its validation loss, since it is the probabilities that teach."""
        examples = Examples(self._embeddings, self._spec.index, torch.device("cpu"))
        with torch.random.fork_rng(devices=[]):  # or it would shift the head's random start
            return best_probe(examples, self._spec.split, lambda scores: -scores.loss).classifier

    def outputs(self, rows: Rows, seeds: Seeds) -> TeacherOutputs:
        embeddings, labels = self._embeddings(rows).astype(np.float32), self._labels[rows]
        if (labels == NO_LABEL).any():
            # A label drawn anew each time is, on average, the soft target, and every method's
            # losses can take it.
            with torch.no_grad():
                shares = self.probe(torch.from_numpy(embeddings)).softmax(dim=1).cumsum(dim=1)
            drawn = (shares.numpy()[:, :-1] < (seeds / 2**64)[:, None]).sum(axis=1)
            labels = np.where(labels == NO_LABEL, drawn, labels)
        return TeacherOutputs(labels, (embeddings - self._mean) / self._deviation)

    def _moments(self, rows: Rows) -> tuple[Any, Any]:
        total = squares = np.zeros(1)
        for piece in pieces(rows):
            values = self._embeddings(piece).astype(np.float64)
            total, squares = total + values.sum(axis=0), squares + np.square(values).sum(axis=0)
        mean = total / len(rows)
        deviation = np.sqrt(np.maximum(squares / len(rows) - mean**2, 1e-12))
        return mean.astype(np.float32), deviation.astype(np.float32)


class TeacherLoss:
    """Draws the embedding towards the teacher's, through a linear head.

    The term joins a step's first update of the backbone. It needs a pass of its own only where the
    method never encodes the plain batch, as Mixup does not.
    """

    def __init__(
        self, teacher: Teacher, encode: Encoder, recipe: Recipe, optimizers: dict[str, Optimizer]
    ) -> None:
        backbone, width = encode.backbone, teacher.cache.manifest.shapes.width
        self.head = nn.Linear(backbone.shapes.width, width).to(backbone.mean.device)
        lr = _HEAD_LR_FACTOR * recipe.lr
        self.optimizer = Optimizers.new(recipe, self.head.parameters(), lr=lr)
        self._weight = teacher.weight
        self._encode = encode
        self._of_the_backbone = [
            name for name, optimizer in optimizers.items() if _updates(optimizer, backbone)
        ]

    def begin_step(self, batch: Batch) -> None:
        assert isinstance(batch, TaughtBatch)
        self._view = batch.fresh[0] if batch.fresh or not batch.anchored else batch.anchored.images
        self._targets = batch.targets
        self._embedding: Tensor | None = None
        self._term: Tensor | None = None
        self._has_updated = False

    def after_pass(self, images: Tensor, features: Features) -> None:
        if images is self._view and (features.embedding.requires_grad or self._embedding is None):
            self._embedding = features.embedding

    def before_gradients(self) -> None:
        self._embedding = None

    def before_update(self, loss: Tensor, names: tuple[str, ...]) -> tuple[Tensor, tuple[str, ...]]:
        moves_backbone = not names or any(name in self._of_the_backbone for name in names)
        if self._term is None and moves_backbone:
            embedding = self._embedding
            if embedding is None:
                embedding = self._encode(self._view).embedding
            self._term = 1 - F.cosine_similarity(self.head(embedding), self._targets).mean()
            loss = loss + self._weight * self._term
            names = (*names, TERM) if names else ()
        self._embedding, self._has_updated = None, True
        return loss, names

    def end_step(self, optimizers: Optimizers) -> dict[str, Tensor]:
        """The term to log."""
        if not self._has_updated:  # the method moves its weights by hand
            optimizers.descend(self._targets.new_zeros(()), *self._of_the_backbone)
        return {} if self._term is None else {TERM: self._term}


def _updates(optimizer: Optimizer, module: nn.Module) -> bool:
    own = set(module.parameters())
    return any(not own.isdisjoint(group["params"]) for group in optimizer.param_groups)
