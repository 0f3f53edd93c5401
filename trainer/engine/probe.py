"""A classifier's start: logistic regression on the cached embeddings of its training images."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.cache.reader import Cache
from featcache.stores.table import Rows

_IMAGES_AT_MOST = 60_000
_ITERATIONS = 100
_WEIGHT_DECAY = 1e-3


def start_from_probe(classifier: nn.Linear, cache: Cache, groups: list[Rows]) -> None:
    # Groups are shuffled, so their first rows are a fair sample.
    rows = np.sort(np.concatenate([group[: _IMAGES_AT_MOST // len(groups)] for group in groups]))
    device = classifier.weight.device
    embeddings = torch.from_numpy(cache.embeddings(rows).astype(np.float32)).to(device)
    labels = torch.from_numpy(cache.index.labels[rows].astype(np.int64)).to(device)
    # Standardised, so that one weight decay suits every backbone's scale.
    centre = embeddings.mean(dim=0)
    spread = (embeddings - centre).std().clamp(min=1e-6)
    embeddings = (embeddings - centre) / spread
    optimizer = torch.optim.LBFGS(
        classifier.parameters(), max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(classifier(embeddings), labels)
        value = value + _WEIGHT_DECAY * classifier.weight.square().sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    optimizer.zero_grad()
    with torch.no_grad():
        classifier.weight.div_(spread)
        classifier.bias.sub_(classifier.weight @ centre)
