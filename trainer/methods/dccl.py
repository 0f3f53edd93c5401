"""DCCL as its authors released it (Wei et al., KDD 2025): CE + CDC + PMA + GT.

The first view is always fresh and feeds CE. The second is the one with anchors, for PMA and GT.
CDC takes both.
"""

from torch import Tensor, nn
from torch.nn import functional as F

from trainer.losses.contrast import same, supervised_contrast
from trainer.losses.transformation import Variances, gaussian_transformation
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes, traceable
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
    options = ("cdc", "pma", "gt")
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
        terms_on = (term for term in cls.options if getattr(recipe, term))
        return set(cls.options).union(*(_OPTIONS_BY_TERM[term] for term in terms_on))

    @traceable
    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        recipe = self.recipe
        views = [*batch.fresh, batch.anchored.images] if batch.anchored else batch.fresh
        first, *others = encode.each(views)
        terms = {"ce": F.cross_entropy(self.classifier(first.embedding), batch.labels)}
        if not others:
            return terms

        second = others[0]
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
            squares = batch.anchored.anchors.squared_differences(maps)
            terms["gt"] = gaussian_transformation(squares, self.variances())
        return terms

    def _cdc_positives(self, batch: Batch) -> Tensor:
        match self.recipe.positives:
            case "same-domain":
                return same(batch.labels) & same(batch.domains)
            case "other-domains":
                return same(batch.labels) & ~same(batch.domains)
            case _:
                return same(batch.labels)
