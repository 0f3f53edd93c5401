"""EISNet (Wang et al. 2020). Its triplets are taken in expectation, and not drawn."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from trainer.losses.contrast import same
from trainer.methods import Batch, Encode, Erm, Needs, Optimizers, Recipe, Sizes, option
from trainer.methods.momentum import MomentumEncoder, joined

_ORDERS = 31  # of a 3 x 3 grid; the first leaves it whole
_KEY_WIDTH = 128
_MARGIN = 2
_DRAWS = 256  # of negatives, at most, for one pair
_FAR = 8  # no two unit rows are this far apart, with the margin


class EisNet(Erm):
    """Solves jigsaws, and ranks triplets against a queue (Wang et al. 2020)."""

    @dataclass(frozen=True)
    class Config:
        w_jigsaw: float = option(0.7, "The weight of naming the tiles' order.", minimum=0)
        w_triplet: float = option(0.5, "The weight of the triplet loss.", minimum=0)
        whole: float = option(0.9, "The share of images that skip the draw.", minimum=0, maximum=1)
        momentum: float = option(
            0.999, "Of the momentum encoder that gives the keys.", minimum=0, maximum=1
        )
        queue: int = option(1024, "The keys that are kept.", minimum=1, maximum=2**20)

    orders: Tensor
    keys: Tensor
    key_labels: Tensor  # -1 in an empty slot

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.jigsaw_head = nn.Linear(sizes.backbone.width, _ORDERS)
        self.head = nn.Linear(sizes.backbone.width, _KEY_WIDTH)
        self.register_buffer("orders", torch.tensor(tile_orders()), persistent=False)
        self.register_buffer("keys", torch.zeros(self.config.queue, _KEY_WIDTH))
        self.register_buffer("key_labels", torch.full((self.config.queue,), -1))
        self.weights = {"jigsaw": self.config.w_jigsaw, "triplet": self.config.w_triplet}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(whole_network="it cuts the pixels into jigsaws")

    def edit_backbone(self, backbone: Backbone) -> None:
        self.slow = MomentumEncoder(backbone, self.head)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch.fresh[0], batch.labels
        is_drawn = torch.rand(len(labels), device=labels.device) >= self.config.whole
        orders = torch.randint_like(labels, _ORDERS) * is_drawn
        embeddings = encode(jigsaws(images, self.orders[orders])).embedding
        queries, keys = F.normalize(self.head(embeddings)), F.normalize(self.slow(encode, images))
        self.keys, self.key_labels = joined(self.keys, keys), joined(self.key_labels, labels)
        is_negative = (self.key_labels != labels[:, None]) & (self.key_labels >= 0)
        positives, negatives = (2 - 2 * queries @ rows.T for rows in (keys, self.keys))
        return {
            "ce": F.cross_entropy(self.classifier(embeddings), labels),
            "jigsaw": F.cross_entropy(self.jigsaw_head(embeddings), orders),
            "triplet": semi_hard_triplets(
                positives, same(labels).triu(diagonal=1), negatives.masked_fill(~is_negative, _FAR)
            ),
        }

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        terms = super().train_step(encode, batch, optimizers)
        self.slow.follow(encode.backbone, self.head, self.config.momentum)
        return terms


def semi_hard_triplets(positives: Tensor, is_pair: Tensor, negatives: Tensor) -> Tensor:
    """From each query's squared distances to the batch's keys (B, B), and the queue's (B, Q)."""
    # In order, the negatives within a pair's margin are one run, and a running sum gives its mean.
    ordered = negatives.sort(dim=1).values
    sums = F.pad(ordered.cumsum(dim=1), (1, 0))
    start = torch.searchsorted(ordered.detach(), positives.detach(), right=True)
    end = torch.searchsorted(ordered.detach(), positives.detach() + _MARGIN)
    means = (sums.gather(1, end) - sums.gather(1, start)) / (end - start).clamp(min=1)
    draws = (end - start).clamp(max=_DRAWS) * is_pair
    return (draws * (positives - means + _MARGIN)).sum() / draws.sum().clamp(min=1)


def jigsaws(images: Tensor, orders: Tensor) -> Tensor:
    """Each image with its tiles in its order (B, 9). A rim that 3 does not divide stays."""
    tile, result = images.shape[-1] // 3, images.clone()
    square = result[..., : 3 * tile, : 3 * tile]
    grid = square.unflatten(3, (3, tile)).unflatten(2, (3, tile)).permute(0, 2, 4, 1, 3, 5)
    rows = torch.arange(len(images), device=images.device)[:, None]
    grid.copy_(grid.flatten(1, 2)[rows, orders].unflatten(1, (3, 3)))
    return result


@functools.cache
def tile_orders() -> list[list[int]]:
    """Each is the farthest from those before it, among 1,000 seeded ones."""
    random = np.random.RandomState(0)
    candidates, taken = np.stack([random.permutation(9) for _ in range(1000)]), [np.arange(9)]
    while len(taken) < _ORDERS:
        distances = (candidates[:, None] != np.stack(taken)).sum(axis=2).min(axis=1)
        taken.append(candidates[distances.argmax()])
    return [order.tolist() for order in taken]
