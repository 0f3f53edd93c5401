"""Logistic regression on cached embeddings: for probes, --probe-init and a teacher's labels."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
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
from trainer.data.folds import Folds, folds_of
from trainer.data.splits import Split
from trainer.models.scores import GroupScores, Scores, mean_scores, scores_of

# Of the squared weights, for embeddings of unit variance. A tie goes to the stronger.
PENALTIES = (1.0, 0.1, 0.01, 0.001, 0.0001)
FAIR_SAMPLE = 60_000
ITERATIONS = 100
_ROWS_AT_ONCE = 8192

Embeddings = Callable[[Rows], NDArray[np.floating]]


@dataclass(frozen=True)
class Examples:
    embeddings: Embeddings
    index: Index
    device: torch.device

    def read(self, rows: Rows) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.embeddings(rows))).to(self.device)

    @torch.no_grad()
    def logits(self, classifier: nn.Module, rows: Rows) -> Tensor:
        return torch.cat([classifier(self.read(piece).float()).cpu() for piece in pieces(rows)])

    def score(self, classifier: nn.Module, rows: Rows) -> GroupScores:
        rows = np.sort(rows)
        return scores_of(self.logits(classifier, rows), self.index, rows)


class Regression:
    """With `weights`, it fits several classifiers at once, stacked in one `nn.Linear`.

    The weights have a line for each row, and a column for each classifier that sums to 1.
    """

    def __init__(
        self,
        examples: Examples,
        rows: Rows,
        *,
        centred: bool = True,
        weights: NDArray[np.float32] | None = None,
    ) -> None:
        order = np.argsort(rows)
        rows = rows[order]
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
        self._weights = None
        if weights is not None:
            on_device = torch.from_numpy(weights[order]).to(examples.device)
            self._weights = on_device.split(_ROWS_AT_ONCE)

    def zeros(self, outputs: int, *, bias: bool = True) -> nn.Linear:
        """A classifier to start from."""
        classifier = nn.Linear(len(self._centre), outputs, bias, device=self._centre.device)
        for parameter in classifier.parameters():
            nn.init.zeros_(parameter)
        return classifier

    def fit(self, classifier: nn.Linear, penalty: float, **options: Any) -> None:
        """From its present weights. It takes standardised embeddings, until `unstandardise`."""
        optimizer = torch.optim.LBFGS(
            classifier.parameters(), max_iter=ITERATIONS, line_search_fn="strong_wolfe", **options
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            parts = []
            for number, piece in enumerate(self._embeddings):
                part = self._mean_loss(classifier(piece.float()), number)
                part = part + penalty * classifier.weight.square().sum()
                part = part * (len(piece) / self._count)
                part.backward()
                parts.append(part.detach())
            return torch.stack(parts).sum()

        optimizer.step(loss)
        optimizer.zero_grad()

    def _mean_loss(self, logits: Tensor, piece: int) -> Tensor:
        labels = self._labels[piece]
        if self._weights is None:
            return F.cross_entropy(logits, labels)
        weights = self._weights[piece]
        stacked = logits.view(*weights.shape, -1).transpose(1, 2)
        losses = F.cross_entropy(stacked, labels[:, None].expand_as(weights), reduction="none")
        return torch.sum(losses * weights).mul(self._count / len(labels))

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
    out_of_fold: Tensor | None = None  # the logits of `Folds.scored`, at that penalty


def best_probe(
    examples: Examples,
    split: Split,
    criterion: Callable[[Scores], float],
    *,
    bias: bool = True,
    slack: float = 0.0,
) -> FittedProbe:
    """Fitted to the labelled training images, with the strongest penalty that validates within
    `slack` of the best.

    On own data the classes weigh the same, and their balanced loss is the criterion.
    """
    if split.is_grouped:
        return balanced_probe(examples, folds_of(examples.index, split), bias=bias, slack=slack)
    regression = Regression(examples, np.concatenate(split.labelled), centred=bias)
    standardised = regression.zeros(len(examples.index.classes), bias=bias)
    fitted, validation = {}, {}
    for penalty, classifier in _along_penalties(regression, standardised, PENALTIES):
        fitted[penalty] = classifier
        validation[penalty] = mean_scores(
            [examples.score(classifier, group) for group in split.validation]
        )
    best = _strongest(validation, criterion, slack)
    return FittedProbe(fitted[best], best, validation)


def balanced_probe(
    examples: Examples, folds: Folds, *, bias: bool = True, slack: float = 0.0
) -> FittedProbe:
    stacked, penalty, validation = fit_folds(examples, folds, bias=bias, slack=slack)
    logits = fold_logits(examples, stacked, folds.scored, folds.scored_by)
    classes = len(examples.index.classes)
    classifier = nn.Linear(stacked.in_features, classes, bias, device=examples.device)
    classifier.load_state_dict({name: x[-classes:] for name, x in stacked.state_dict().items()})
    return FittedProbe(classifier, penalty, validation, logits)


def fit_folds(
    examples: Examples,
    folds: Folds,
    penalties: Sequence[float] = PENALTIES,
    *,
    bias: bool = True,
    slack: float = 0.0,
) -> tuple[nn.Linear, float, dict[float, Scores]]:
    """The folds' classifiers, stacked, at the best penalty, and the scores of each penalty."""
    index = examples.index
    regression = Regression(examples, folds.rows, centred=bias, weights=folds.weights(index))
    standardised = regression.zeros(folds.classifiers * len(index.classes), bias=bias)
    fitted, validation = {}, dict[float, Scores]()
    for penalty, stacked in _along_penalties(regression, standardised, penalties):
        fitted[penalty] = stacked
        logits = fold_logits(examples, stacked, folds.scored, folds.scored_by)
        validation[penalty] = scores_of(logits, index, folds.scored)
    # Accuracy ties on few images, and the loss does not.
    best = _strongest(validation, lambda scores: -scores.balanced_loss, slack)
    return fitted[best], best, validation


def _strongest(
    validation: dict[float, Scores], criterion: Callable[[Scores], float], slack: float
) -> float:
    least = max(map(criterion, validation.values())) - slack
    return max(penalty for penalty, scores in validation.items() if not criterion(scores) < least)


def fold_logits(
    examples: Examples, stacked: nn.Linear, rows: Rows, folds: NDArray[np.int64]
) -> Tensor:
    """Each row's, by the classifier of its fold."""
    logits = examples.logits(stacked, rows).view(len(rows), -1, len(examples.index.classes))
    return logits[torch.arange(len(rows)), torch.from_numpy(folds)]


def _along_penalties(
    regression: Regression, standardised: nn.Linear, penalties: Sequence[float]
) -> Iterator[tuple[float, nn.Linear]]:
    """Each fit starts from the one before."""
    with track("Fitting a probe", len(penalties), "penalties") as advance:
        for penalty in penalties:
            regression.fit(standardised, penalty, tolerance_change=1e-6, history_size=10)
            yield penalty, regression.unstandardise(copy.deepcopy(standardised))
            advance(1)


def pieces(rows: Rows) -> list[Rows]:
    return np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
