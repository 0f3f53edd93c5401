"""A user's method that borrows built-in options. Its bytes name its runs, so it never changes."""

from torch.nn import functional as F

from trainer import Method, Needs
from trainer.losses import same, supervised_contrast


class Borrower(Method):
    options = ("w_gt", "temperature")

    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.weights = {"pull": recipe.w_gt}

    @classmethod
    def needs(cls, recipe):
        return Needs(fresh_views=2)

    def forward(self, encode, batch):
        first, second = (view.embedding for view in encode.each(batch.fresh))
        pull = supervised_contrast(first, second, same(batch.labels), self.recipe.temperature)
        return {"ce": F.cross_entropy(self.classifier(first), batch.labels), "pull": pull}
