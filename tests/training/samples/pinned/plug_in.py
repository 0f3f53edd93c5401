"""A user's method as the first release took them. Its bytes name its runs, so it never changes."""

import torch
from torch.nn import functional as F

from trainer import Method, Needs
from trainer.losses.contrast import same, supervised_contrast


class PlugIn(Method):
    options = ("w_gt", "temperature")
    version = 3

    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.config = {"width": sizes.backbone.width, "layers": len(sizes.backbone.taps)}
        self.head = torch.nn.Linear(self.config["width"], sizes.classes)
        self.register_buffer("step", torch.zeros(()))
        self.weights = {"pull": recipe.w_gt * recipe.w_cdc}
        self.rate_factors = {"head": 10}

    @classmethod
    def needs(cls, recipe):
        return Needs(fresh_views=2 if recipe.cdc else 1)

    @classmethod
    def defaults(cls, paper):
        return {**paper, "temperature": paper.get("pma_temperature", 0.5), "lr": 1e-3}

    def update(self):
        self.step += 1

    def predict(self, embedding):
        return self.classifier(embedding)

    def forward(self, encode, batch):
        self.update()
        first, second = (encode(view).embedding for view in batch.fresh)
        pull = supervised_contrast(
            self.head(first), self.head(second), same(batch.labels), self.recipe.temperature
        )
        return {"ce": F.cross_entropy(self.predict(first), batch.labels), "pull": pull / self.step}
