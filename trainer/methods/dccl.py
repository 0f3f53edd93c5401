"""DCCL as its authors released it (Wei et al., KDD 2025): CE + CDC + PMA + GT.

The first view is always fresh and feeds CE. The second is the one with anchors, for PMA and GT.
CDC takes both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from featcache.anchors.interface import Anchors
from featcache.backbones.backbone import Features
from trainer.losses.contrast import same, supervised_contrast
from trainer.losses.transformation import Variances, gaussian_transformation
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes, encode_each
from trainer.methods.heads import projection_head
from trainer.recipe import Recipe

# Training slowly fits a sketch's stored signs, and GT then reads too low.
SKETCH_REUSE_LIMIT = 40

_OPTIONS_BY_TERM = {
    "cdc": ("w_cdc", "temperature", "positives", "head_layers"),
    "pma": ("w_pma", "pma_temperature", "anchor_backbone", "head_layers"),
    "gt": ("w_gt", "gt_view"),
}


class Dccl(Method):
    """Cross-domain contrast, anchored to the pre-trained network (Wei et al. 2025)."""

    @dataclass(frozen=True)
    class Config:
        cdc: bool = True
        pma: bool = True
        gt: bool = True
        w_cdc: float = 1.0
        w_pma: float = 1.0
        w_gt: float = 0.05
        temperature: float = 0.1
        pma_temperature: float = 0.2
        head_layers: int = 1
        positives: str = "any"
        gt_view: str = "same"
        anchor_backbone: str | None = None

    benchmark_defaults: ClassVar = {
        "PACS": {"w_gt": 0.01},
        "OfficeHome": {"w_pma": 5.0, "pma_temperature": 0.3},
        "TerraIncognita": {"w_pma": 0.1, "pma_temperature": 0.1, "head_layers": 2},
        "DomainNet": {"w_pma": 0.1, "pma_temperature": 0.1, "head_layers": 2},
    }
    title = "DCCL"
    compiles_whole = True
    augment = "aggressive"

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        width = sizes.backbone.width
        self.cdc_head = projection_head(width, recipe.head_layers)
        self.pma_head = projection_head(width, recipe.head_layers)
        self.adapter = (
            nn.Linear(sizes.anchors.width, width) if recipe.anchor_backbone else nn.Identity()
        )
        self.variances = Variances(sizes.backbone.taps.values())
        weights = {"cdc": recipe.w_cdc, "pma": recipe.w_pma, "gt": recipe.w_gt}
        self.weights = {term: weight for term, weight in weights.items() if getattr(recipe, term)}
        self.rate_factors = {"classifier": 10, "variances": 10, "cdc_head": 0.1, "pma_head": 0.1}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        if recipe.pma or recipe.gt:
            return Needs(anchors=True, reuse_limit=SKETCH_REUSE_LIMIT if recipe.gt else None)
        return Needs(fresh_views=2 if recipe.cdc else 1)

    @classmethod
    def options_in_effect(cls, recipe: Recipe) -> set[str]:
        terms_on = (term for term in _OPTIONS_BY_TERM if getattr(recipe, term))
        others = super().options_in_effect(recipe).difference(*_OPTIONS_BY_TERM.values())
        others |= _OPTIONS_BY_TERM.keys()
        return others.union(*(_OPTIONS_BY_TERM[term] for term in terms_on))

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        views = [*batch.fresh, batch.anchored.images] if batch.anchored else batch.fresh
        return self.loss_terms(encode_each(encode, views), batch)

    def loss_terms(self, views: list[Features], batch: Batch) -> dict[str, Tensor]:
        """Extend this to add a term with no further pass. The anchored view is the last."""
        recipe, first = self.recipe, views[0]
        terms = {"ce": F.cross_entropy(self.classifier(first.embedding), batch.labels)}
        second = views[-1]
        if recipe.cdc:
            terms["cdc"] = supervised_contrast(
                self.cdc_head(first.embedding),
                self.cdc_head(second.embedding),
                self._cdc_positives(batch),
                recipe.temperature,
            )
        if recipe.pma and batch.anchored:
            terms["pma"] = supervised_contrast(
                self.pma_head(second.embedding),
                self.pma_head(self.adapter(batch.anchored.anchors.embedding)),
                same(batch.labels),
                recipe.pma_temperature,
            )
        if recipe.gt and batch.anchored:
            maps = second.maps if recipe.gt_view == "same" else first.maps
            terms["gt"] = self._transformation(maps, batch.anchored.anchors)
        return terms

    def _transformation(self, maps: Sequence[Tensor], anchors: Anchors) -> Tensor:
        return gaussian_transformation(anchors.squared_differences(maps), self.variances())

    def _cdc_positives(self, batch: Batch) -> Tensor:
        match self.recipe.positives:
            case "same-domain":
                return same(batch.labels) & same(batch.domains)
            case "other-domains":
                return same(batch.labels) & ~same(batch.domains)
            case _:
                return same(batch.labels)
