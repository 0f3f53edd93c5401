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
from featcache.settings import setting as option
from trainer.losses.contrast import same, supervised_contrast
from trainer.losses.transformation import Variances, gaussian_transformation
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes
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
        cdc: bool = option(True, "Cross-domain contrast.")
        pma: bool = option(True, "Pre-trained model anchoring.")
        gt: bool = option(True, "Generative transformation.")
        w_cdc: float = option(1.0, "CDC's weight.", above=0)
        w_pma: float = option(1.0, "PMA's weight.", above=0)
        w_gt: float = option(0.05, "GT's weight.", above=0)
        temperature: float = option(0.1, "CDC's temperature.", above=0)
        pma_temperature: float = option(0.2, "PMA's temperature.", above=0)
        head_layers: int = option(1, "Layers of each projection head.", minimum=1, maximum=2)
        positives: str = option(
            "any",
            "Where CDC's positives come from.",
            choices=("any", "same-domain", "other-domains"),
        )
        gt_view: str = option(
            "same",
            "The view whose maps GT compares; the authors' program takes the other.",
            choices=("same", "other"),
        )
        anchor_backbone: str | None = option(
            None, "Take PMA's anchors from another timm model; GT is then off."
        )

    benchmark_defaults: ClassVar = {
        "PACS": {"w_gt": 0.01},
        "OfficeHome": {"w_pma": 5.0, "pma_temperature": 0.3},
        "TerraIncognita": {"w_pma": 0.1, "pma_temperature": 0.1, "head_layers": 2},
        "DomainNet": {"w_pma": 0.1, "pma_temperature": 0.1, "head_layers": 2},
    }
    compiles_whole = True
    augment = "aggressive"

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        config, width = self.config, sizes.backbone.width
        self.cdc_head = projection_head(width, config.head_layers)
        self.pma_head = projection_head(width, config.head_layers)
        self.adapter = (
            nn.Linear(sizes.anchors.width, width) if config.anchor_backbone else nn.Identity()
        )
        self.variances = Variances(sizes.backbone.taps.values())
        weights = {"cdc": config.w_cdc, "pma": config.w_pma, "gt": config.w_gt}
        self.weights = {term: weight for term, weight in weights.items() if getattr(config, term)}
        self.rate_factors = {"classifier": 10, "variances": 10, "cdc_head": 0.1, "pma_head": 0.1}

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        config = recipe.config
        if config.pma or config.gt:
            return Needs(anchors=True, reuse_limit=SKETCH_REUSE_LIMIT if config.gt else None)
        return Needs(fresh_views=2 if config.cdc else 1)

    @classmethod
    def settings_without_effect(cls, recipe: Recipe) -> set[str]:
        config = recipe.config
        has_gt = config.gt and not (config.pma and config.anchor_backbone)
        terms = {"cdc": config.cdc, "pma": config.pma, "gt": has_gt}
        of_any = {name for names in _OPTIONS_BY_TERM.values() for name in names}
        used = {name for term, is_on in terms.items() if is_on for name in _OPTIONS_BY_TERM[term]}
        return super().settings_without_effect(recipe) | (of_any - used)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        views = [*batch.fresh, batch.anchored.images] if batch.anchored else batch.fresh
        return self.loss_terms(encode.each(views), batch)

    def loss_terms(self, views: list[Features], batch: Batch) -> dict[str, Tensor]:
        """Extend this to add a term with no further pass. The anchored view is the last."""
        config, first = self.config, views[0]
        terms = {"ce": F.cross_entropy(self.classifier(first.embedding), batch.labels)}
        second = views[-1]
        if config.cdc:
            terms["cdc"] = supervised_contrast(
                self.cdc_head(first.embedding),
                self.cdc_head(second.embedding),
                self._cdc_positives(batch),
                config.temperature,
            )
        if config.pma and batch.anchored:
            terms["pma"] = supervised_contrast(
                self.pma_head(second.embedding),
                self.pma_head(self.adapter(batch.anchored.anchors.embedding)),
                same(batch.labels),
                config.pma_temperature,
            )
        if config.gt and batch.anchored:
            maps = second.maps if config.gt_view == "same" else first.maps
            terms["gt"] = self._transformation(maps, batch.anchored.anchors)
        return terms

    def _transformation(self, maps: Sequence[Tensor], anchors: Anchors) -> Tensor:
        return gaussian_transformation(anchors.squared_differences(maps), self.variances())

    def _cdc_positives(self, batch: Batch) -> Tensor:
        match self.config.positives:
            case "same-domain":
                return same(batch.labels) & same(batch.domains)
            case "other-domains":
                return same(batch.labels) & ~same(batch.domains)
            case _:
                return same(batch.labels)
