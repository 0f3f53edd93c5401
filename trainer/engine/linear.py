"""Logistic regression on cached embeddings: for probes, --probe-init and a teacher's labels."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.datasets.index import Index
from featcache.progress import track
from featcache.stores.table import Rows
from trainer.data.splits import Split
from trainer.models.scores import GroupScores, Scores, mean_scores, scores_of

# Of the squared weights, for embeddings of unit variance. A tie goes to the stronger.
PENALTIES = (1.0, 0.1, 0.01, 0.001, 0.0001)
FAIR_SAMPLE = 60_000
ITERATIONS = 100
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class Examples:
    embeddings: Callable[[Rows], NDArray[np.float16]]
    index: Index
    device: torch.device

    def read(self, rows: Rows) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.embeddings(rows))).to(self.device)

    @torch.no_grad()
    def score(self, classifier: nn.Module, rows: Rows) -> GroupScores:
        rows = np.sort(rows)
        logits = [classifier(self.read(piece).float()).cpu() for piece in pieces(rows)]
        return scores_of(torch.cat(logits), self.index, rows)


class Regression:
    def __init__(self, examples: Examples, rows: Rows, *, centred: bool = True) -> None:
        rows = np.sort(rows)
        # Standardised, so that one penalty suits every backbone's scale.
        sample = examples.read(rows[:: math.ceil(len(rows) / FAIR_SAMPLE)]).float()
        self._centre = sample.mean(dim=0) if centred else sample.new_zeros(sample.shape[1])
        self._deviation = sample.sub_(self._centre).std().clamp(min=1e-6)
        del sample
        # More than a sample stays in 16 bits, and is widened a piece at a time: DomainNet fits.
        dtype = torch.float32 if len(rows) <= FAIR_SAMPLE else torch.float16
        # One block, since pieces kept among their temporaries leave the heap full of holes.
        block = self._centre.new_empty(len(rows), len(self._centre), dtype=dtype)
        self._embeddings = block.split(_ROWS_AT_ONCE)
        for kept, piece in zip(self._embeddings, pieces(rows), strict=True):
            kept.copy_(examples.read(piece).float().sub_(self._centre).div_(self._deviation))
        labels = torch.from_numpy(examples.index.labels[rows].astype(np.int64))
        self._labels = labels.to(examples.device).split(_ROWS_AT_ONCE)
        self._count = len(rows)

    def fit(self, classifier: nn.Linear, penalty: float, **options: Any) -> None:
        """From its present weights. It takes standardised embeddings, until `unstandardise`."""
        optimizer = torch.optim.LBFGS(
            classifier.parameters(), max_iter=ITERATIONS, line_search_fn="strong_wolfe", **options
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            parts = []
            for piece, labels in zip(self._embeddings, self._labels, strict=True):
                part = F.cross_entropy(classifier(piece.float()), labels)
                part = part + penalty * classifier.weight.square().sum()
                part = part * (len(labels) / self._count)
                part.backward()
                parts.append(part.detach())
            return torch.stack(parts).sum()

        optimizer.step(loss)
        optimizer.zero_grad()

    @torch.no_grad()
    def unstandardise(self, classifier: nn.Linear) -> nn.Linear:
        classifier.weight.div_(self._deviation)
        if classifier.bias is not None:
            classifier.bias.sub_(classifier.weight @ self._centre)
        return classifier


class FittedProbe(NamedTuple):
    classifier: nn.Linear
    penalty: float
    validation: dict[float, Scores]  # by penalty


def best_probe(
    examples: Examples, split: Split, criterion: Callable[[Scores], float]
) -> FittedProbe:
    """Fitted to the labelled training images, with the penalty that validates best."""
    rows = np.concatenate(split.labelled)
    regression, shape = Regression(examples, rows), examples.read(rows[:1]).shape
    standardised = nn.Linear(shape[1], len(examples.index.classes), device=examples.device)
    for parameter in standardised.parameters():
        nn.init.zeros_(parameter)
    fitted, validation = {}, {}
    with track("Fitting a probe", len(PENALTIES), "penalties") as advance:
        for penalty in PENALTIES:
            regression.fit(standardised, penalty, tolerance_change=1e-6, history_size=10)
            classifier = regression.unstandardise(copy.deepcopy(standardised))
            fitted[penalty] = classifier
            validation[penalty] = mean_scores(
                [examples.score(classifier, group) for group in split.validation]
            )
            advance(1)
    best = max(PENALTIES, key=lambda penalty: criterion(validation[penalty]))
    return FittedProbe(fitted[best], best, validation)


def pieces(rows: Rows) -> list[Rows]:
    return np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
