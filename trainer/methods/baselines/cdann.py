"""Class-conditional DANN (Li et al. 2018), as DomainBed runs it."""

from torch import Tensor, nn

from trainer.losses.contrast import same
from trainer.methods import Recipe, Sizes
from trainer.methods.baselines.dann import Dann


class Cdann(Dann):
    """DANN whose discriminator is told the class, and weighs classes alike (Li et al. 2018)."""

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        self.class_embeddings = nn.Embedding(sizes.classes, sizes.backbone.width)

    def shown(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        # DomainBed counts the classes up to the batch's largest label.
        shares = 1 / ((labels.max() + 1) * same(labels).sum(dim=1))
        return embeddings + self.class_embeddings(labels), shares
