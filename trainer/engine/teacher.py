"""Learning from a teacher, for any method: one more loss term, and labels where there are none."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.backbones.backbone import Features
from featcache.stores.table import Rows
from featcache.views.parameters import Seeds
from trainer.config.spec import RunSpec
from trainer.data.batches import Lesson, TaughtBatch
from trainer.data.labels import NO_LABEL
from trainer.engine.encoder import Encoder
from trainer.engine.learner import Learner
from trainer.engine.linear import Examples, best_probe, pieces
from trainer.methods.optimizers import Optimizers

TERM = "teacher"
_HEAD_LR_FACTOR = 20


class Teaching:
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
        return best_probe(examples, self._spec.split, lambda scores: -scores.loss).classifier

    def lesson(self, rows: Rows, seeds: Seeds) -> Lesson:
        embeddings, labels = self._embeddings(rows).astype(np.float32), self._labels[rows]
        if (labels == NO_LABEL).any():
            # A label drawn anew each time is, on average, the soft target, and every method's
            # losses can take it.
            with torch.no_grad():
                shares = self.probe(torch.from_numpy(embeddings)).softmax(dim=1).cumsum(dim=1)
            drawn = (shares.numpy()[:, :-1] < (seeds / 2**64)[:, None]).sum(axis=1)
            labels = np.where(labels == NO_LABEL, drawn, labels)
        return Lesson(labels, (embeddings - self._mean) / self._deviation)

    def _moments(self, rows: Rows) -> tuple[Any, Any]:
        total = squares = np.zeros(1)
        for piece in pieces(rows):
            values = self._embeddings(piece).astype(np.float64)
            total, squares = total + values.sum(axis=0), squares + np.square(values).sum(axis=0)
        mean = total / len(rows)
        deviation = np.sqrt(np.maximum(squares / len(rows) - mean**2, 1e-12))
        return mean.astype(np.float32), deviation.astype(np.float32)


class TaughtLearner(Learner):
    def __init__(self, *parts: Any, width: int, weight: float) -> None:
        super().__init__(*parts)
        self.weight = weight
        self.head = nn.Linear(self.backbone.shapes.width, width).to(self.runtime.device)
        tuned = set(self.backbone.parameters())
        self.tuning = {
            name
            for name, optimizer in self._optimizers.items()
            if any(one in tuned for group in optimizer.param_groups for one in group["params"])
        }
        self._modules[TERM] = self.head
        lr = _HEAD_LR_FACTOR * self.method.recipe.lr
        self._optimizers[TERM] = Optimizers.new(self.method.recipe, self.head.parameters(), lr=lr)
        if vars(self.method).pop("forward", None):  # its embedding could not be watched
            self.encode.forward = self.compiler(self.backbone)
        self._untaught_step = self._methods_step
        self._methods_step = self._taught_step

    def _taught_step(
        self, encode: Encoder, batch: TaughtBatch, optimizers: Optimizers
    ) -> dict[str, Tensor]:
        step = _TaughtStep(self, batch, optimizers)
        terms = dict(self._untaught_step(_Watched(encode, step), batch, _Joined(optimizers, step)))
        if not step.has_descended:  # the method moves its weights by hand
            step.descend(torch.zeros((), device=batch.labels.device), *self.tuning)
        return terms if step.term is None else terms | {TERM: step.term}


class _TaughtStep:
    """The term joins a step's first update of the backbone. It needs a pass of its own only where
    the method never encodes the plain batch, as Mixup does not."""

    def __init__(self, learner: TaughtLearner, batch: TaughtBatch, optimizers: Optimizers) -> None:
        self._learner, self._batch, self._optimizers = learner, batch, optimizers
        self._view = batch.fresh[0] if batch.fresh or not batch.anchored else batch.anchored.images
        self.embedding: Tensor | None = None
        self.term: Tensor | None = None
        self.has_descended = False

    def saw(self, images: Tensor, features: Features) -> None:
        if images is self._view and (features.embedding.requires_grad or self.embedding is None):
            self.embedding = features.embedding

    def descend(self, loss: Tensor, *names: str) -> None:
        learner, seen = self._learner, self.embedding
        if self.term is None and (not names or learner.tuning.intersection(names)):
            embedding = learner.encode(self._view).embedding if seen is None else seen
            self.term = 1 - F.cosine_similarity(learner.head(embedding), self._batch.targets).mean()
            loss, names = loss + learner.weight * self.term, names and (*names, TERM)
        self._optimizers.descend(loss, *names)
        self.embedding, self.has_descended = None, True


class _Watched:
    def __init__(self, encode: Encoder, step: _TaughtStep) -> None:
        self._encode, self._step = encode, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encode, name)

    def __call__(self, images: Tensor) -> Features:
        return self.each([images])[0]

    def each(self, views: Sequence[Tensor]) -> list[Features]:
        encoded = self._encode.each(views)
        for images, features in zip(views, encoded, strict=True):
            self._step.saw(images, features)
        return encoded


class _Joined(Optimizers):
    def __init__(self, optimizers: Optimizers, step: _TaughtStep) -> None:
        vars(self).update(vars(optimizers), descend=step.descend)
        self._step = step

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
        self._step.embedding = None  # this frees its graph
        return super().gradients(loss, parameters)
