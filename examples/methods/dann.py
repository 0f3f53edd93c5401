"""DANN (Ganin et al. 2016), as DomainBed ran it for its published rows: no gradient penalty."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from trainer import Method, Needs, option


class Dann(Method):
    """Learns embeddings from which a discriminator cannot tell the source domain."""

    @dataclass(frozen=True)
    class Config:
        adversity: float = option(1.0, "The weight of the discriminator's loss.", minimum=0)
        turns: int = option(1, "The discriminator's steps for each of the network's.", minimum=1)
        beta1: float = option(0.5, "Of both Adams.", minimum=0, maximum=0.999)
        width: int = option(256, "Of the discriminator.", minimum=1)
        depth: int = option(3, "Its linear layers.", minimum=1)
        dropout: float = option(0.0, "Between them.", minimum=0, maximum=1)

    selection = "best-validation"

    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        config, layers = self.config, []
        widths = [sizes.backbone.width, *[config.width] * (config.depth - 1)]
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.Dropout(config.dropout), nn.ReLU()]
        self.discriminator = nn.Sequential(*layers, nn.Linear(widths[-1], len(sizes.sources)))

    @classmethod
    def needs(cls, recipe):
        return Needs(sources=2)

    def build_optimizers(self, backbone):
        sides = {
            "network": [*backbone.parameters(), *self.classifier.parameters()],
            "discriminator": self.discriminator.parameters(),
        }
        adam = {"lr": self.recipe.lr, "betas": (self.config.beta1, 0.9), "fused": True}
        return {name: torch.optim.Adam(side, **adam) for name, side in sides.items()}

    def train_step(self, encode, batch, optimizers):
        turns = self.config.turns
        is_networks_turn = (batch.step + 1) % (turns + 1) == turns
        with torch.set_grad_enabled(is_networks_turn):
            embeddings = encode(batch.fresh[0]).embedding
        domain = F.cross_entropy(self.discriminator(embeddings), batch.sources)
        if not is_networks_turn:
            optimizers.descend(domain, "discriminator")
            return {"domain": domain}
        ce = F.cross_entropy(self.classifier(embeddings), batch.labels)
        optimizers.descend(ce - self.config.adversity * domain, "network")
        return {"ce": ce, "domain": domain}
