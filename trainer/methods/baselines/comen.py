"""Our definition of COMEN, compound domain generalization (after Chen et al. 2022)."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from featcache.backbones.backbone import Backbone
from trainer.losses.contrast import same
from trainer.methods import Batch, Encode, Erm, Needs, Recipe, Sizes, option
from trainer.methods.baselines.domain_norm import DomainNorm, image_moments, scaled, take_over_norms
from trainer.methods.momentum import joined
from trainer.methods.stages import stage_names, style

_CLUSTERED_IMAGES = 2000
_KMEANS_ROUNDS = 10
_EPSILON = 1e-6
_PROTOTYPE_MOMENTUM = 0.7
_NEIGHBOUR_COSINE = 0.5
_LEAK = 0.2
_TEMPERATURE = 0.5


class Comen(Erm):
    """Our definition: finds hidden domains by style, and relates their class prototypes."""

    @dataclass(frozen=True)
    class Config:
        hidden_domains: int | None = option(
            None,
            "The domains to find: as many as there are sources, and at least 2.",
            minimum=2,
            maximum=256,
        )
        discovery_steps: int | None = option(
            None, "The first steps, which find the domains: a fifth of the run.", minimum=1
        )
        w_graph: float = option(0.1, "The weight of classifying the prototypes.", minimum=0)
        w_contrast: float = option(0.1, "The weight of contrasting the prototypes.", minimum=0)

    styles: Tensor  # of the images to cluster, the newest first
    prototypes: Tensor  # a row for each class of one hidden domain after another
    is_seen: Tensor

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.stages = stage_names(recipe, sizes)
        self.stem, channels = next(iter(sizes.backbone.taps.items()))
        self.classes, width = sizes.classes, sizes.backbone.width
        self.domains: int = self.config.hidden_domains or max(2, len(sizes.sources))
        self.discovery_steps: int = self.config.discovery_steps or max(1, recipe.steps // 5)
        self.centres = nn.Parameter(torch.zeros(self.domains, 2 * channels))
        # A parameter, so that selection keeps it with its centres.
        self.spread = nn.Parameter(torch.ones(()), requires_grad=False)
        self.graph = nn.ModuleList(GraphAttention(width) for _ in range(2))
        self.graph_classifier = nn.Linear(width, sizes.classes)
        self.register_buffer("styles", torch.zeros(_CLUSTERED_IMAGES, 2 * channels))
        self.register_buffer("prototypes", torch.zeros(self.domains * sizes.classes, width))
        self.register_buffer("is_seen", torch.zeros(len(self.prototypes), dtype=torch.bool))
        self._step: int | None = None  # the one in training
        self._log_shares = torch.empty(0)  # (B, domains), of the latest pass

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        reason = "it trains norms of its own in every stage"
        return Needs(batch_size=2, eager_backbone=True, whole_network=reason)

    def edit_backbone(self, backbone: Backbone) -> None:
        stages = map(backbone.network.get_submodule, self.stages)
        self.norms = take_over_norms(stages, self.domains, self._normalise, self.recipe.algorithm)
        backbone.network.get_submodule(self.stem).register_forward_hook(self._assign)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        self._step = batch.step
        try:
            embeddings, log_shares = encode(batch.fresh[0]).embedding, self._log_shares
        finally:
            self._step, self._log_shares = None, self._log_shares.detach()
        terms = {"ce": F.cross_entropy(self.classifier(embeddings), batch.labels)}
        if batch.step < self.discovery_steps:
            self.weights = {}
            return terms | {"entropy": -(log_shares.exp() * log_shares).sum(dim=1).mean()}
        self.weights = {"graph": self.config.w_graph, "contrast": self.config.w_contrast}
        rows = log_shares.argmax(dim=1) * self.classes + batch.labels
        return terms | self.prototype_terms(embeddings, rows)

    def predict_logits(self, encode: Encode, images: Tensor) -> Tensor:
        """As usual. Overriding it has the centres and the norms selected and saved too."""
        return super().predict_logits(encode, images)

    def prototype_terms(self, embeddings: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """Moves the prototypes first. `rows` says which one each image belongs to."""
        numbers = torch.arange(len(self.prototypes), device=rows.device)
        members = (numbers[:, None] == rows).float()
        counts = members.sum(dim=1)
        means = members @ embeddings / counts.clamp(min=1)[:, None]
        moved = (counts > 0) * (1 - _PROTOTYPE_MOMENTUM * self.is_seen)
        prototypes = self.prototypes.lerp(means, moved[:, None])
        self.prototypes, self.is_seen = prototypes.detach(), self.is_seen | (counts > 0)

        units, labels = F.normalize(prototypes), numbers % self.classes
        cosines, nodes = units @ units.T, prototypes
        for layer in self.graph:
            nodes = layer(nodes, cosines)
        losses = F.cross_entropy(
            self.graph_classifier(nodes + prototypes), labels, reduction="none"
        )
        return {
            "graph": (losses * self.is_seen).sum() / self.is_seen.sum(),
            "contrast": prototype_contrast(cosines, labels, self.is_seen),
        }

    def _assign(self, stem: nn.Module, inputs: object, maps: Tensor) -> None:
        styles = torch.cat(style(maps.detach().float(), _EPSILON), dim=1).flatten(1)
        centres = self.centres.detach()
        if self._step is not None:
            clustering_steps = min(
                math.ceil(_CLUSTERED_IMAGES / len(styles)), math.ceil(self.discovery_steps / 2)
            )
            if self._step < clustering_steps:
                self._cluster(styles, self._step, is_last=self._step == clustering_steps - 1)
            elif self._step < self.discovery_steps:
                centres = self.centres
        self._log_shares = (-squared_distances(styles, centres) / self.spread).log_softmax(dim=1)

    @torch.no_grad()
    def _cluster(self, styles: Tensor, step: int, *, is_last: bool) -> None:
        """K-means on the images so far. It goes on from its centres, so each keeps its norms."""
        self.styles = joined(self.styles, styles)
        points = self.styles[: (step + 1) * len(styles)]
        start = self.centres if step else distant_points(points, self.domains)
        self.centres.copy_(kmeans(points, start))
        nearest = squared_distances(points, self.centres).amin(dim=1)
        self.spread.copy_(nearest.mean().clamp(min=_EPSILON))
        if is_last:  # a saved model should say nothing of single images
            self.styles.zero_()

    def _normalise(self, layer: int, maps: Tensor) -> Tensor:
        norm = cast(DomainNorm, self.norms[layer])
        if self._step is None:
            mean, variance = norm.running()
        else:
            mean, variance = norm.measure(image_moments(maps), self._log_shares.softmax(dim=0))
        # Each domain's layer is a scale and a shift, and so is their weighted sum.
        scale = norm.by_domain(norm.weight) * (variance + norm.eps).rsqrt()
        shift = norm.by_domain(norm.bias) - mean * scale
        shares = self._log_shares.exp()[..., None]
        return scaled(maps, (shares * scale).sum(dim=1), (shares * shift).sum(dim=1))


class GraphAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width, bias=False)
        self.attend = nn.Linear(width, 2, bias=False)  # of a node itself, and as a neighbour

    def forward(self, nodes: Tensor, cosines: Tensor) -> Tensor:
        """A prototype not yet seen is all zeros, and so is only its own neighbour."""
        nodes = self.project(nodes)
        own, other = self.attend(nodes).unbind(dim=1)
        scores = F.leaky_relu(own[:, None] + other, _LEAK)
        scores = scores + cosines.clamp(min=_NEIGHBOUR_COSINE).log()
        itself = torch.eye(len(nodes), dtype=torch.bool, device=nodes.device)
        is_neighbour = (cosines > _NEIGHBOUR_COSINE) | itself
        return F.relu(scores.masked_fill(~is_neighbour, -torch.inf).softmax(dim=1) @ nodes)


def prototype_contrast(cosines: Tensor, labels: Tensor, is_seen: Tensor) -> Tensor:
    """Each ordered pair of one class, against the first one's other classes."""
    odds, is_alike = (cosines / _TEMPERATURE).exp(), same(labels)
    others = (odds * (~is_alike & is_seen)).sum(dim=1, keepdim=True)
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    is_pair = is_alike & ~itself & is_seen & is_seen[:, None]
    return ((others / odds).log1p() * is_pair).sum() / is_pair.sum().clamp(min=1)


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """With no matrix product, which autocast would run in half precision."""
    return (points[:, None] - centres).square().sum(dim=2)


def distant_points(points: Tensor, count: int) -> Tensor:
    """The start of k-means++: each is drawn by its squared distance from those before it."""
    taken, odds = points[:0], torch.ones_like(points[:, 0])
    for _ in range(count):
        drawn = (odds / -torch.rand_like(odds).log()).argmax(dim=0, keepdim=True)
        taken = torch.cat([taken, points.index_select(0, drawn)])
        odds = squared_distances(points, taken).amin(dim=1)
    return taken


def kmeans(points: Tensor, centres: Tensor) -> Tensor:
    """A fixed number of rounds, so that a GPU never waits. A centre with no points stays."""
    numbers = torch.arange(len(centres), device=points.device)
    for _ in range(_KMEANS_ROUNDS):
        members = squared_distances(points, centres).argmin(dim=1, keepdim=True) == numbers
        counts = members.sum(dim=0)[:, None]
        means = (members[..., None] * points[:, None]).sum(dim=0) / counts.clamp(min=1)
        centres = torch.where(counts > 0, means, centres)
    return centres
