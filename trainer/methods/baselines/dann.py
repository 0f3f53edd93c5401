"""DANN (Ganin et al. 2016), as DomainBed runs it: the two sides take turns."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from featcache.backbones.backbone import Backbone
from trainer.methods import Batch, Encode, Erm, Needs, Optimizers, Recipe, Sizes, option


class Dann(Erm):
    """Learns embeddings from which a discriminator cannot tell the source (Ganin et al. 2016)."""

    @dataclass(frozen=True)
    class Config:
        adversity: float = option(1.0, "The weight of the discriminator's loss.", minimum=0)
        turns: int = option(1, "The discriminator's steps for each of the network's.", minimum=1)
        gradient_penalty: float = option(0.0, "On the discriminator's slope.", minimum=0)
        beta1: float = option(0.5, "Of both sides' Adam.", minimum=0, maximum=0.999)
        d_width: int = option(256, "Of the discriminator.", minimum=1, maximum=2**12)
        d_depth: int = option(3, "Its linear layers.", minimum=1, maximum=16)
        d_dropout: float = option(0.0, "Between them.", minimum=0, maximum=0.95)
        d_lr: float | None = option(None, "Its learning rate, if not the run's.", above=0)
        d_weight_decay: float | None = option(None, "Its decay, if not the run's.", minimum=0)

    search_space: ClassVar = {
        "adversity": lambda random: 10 ** random.uniform(-2, 2),
        "turns": lambda random: int(2 ** random.uniform(0, 3)),
        "gradient_penalty": lambda random: 10 ** random.uniform(-2, 1),
        "beta1": lambda random: random.choice([0, 0.5]),
        "d_width": lambda random: int(2 ** random.uniform(6, 10)),
        "d_depth": lambda random: random.choice([3, 4, 5]),
        "d_dropout": lambda random: random.choice([0, 0.1, 0.5]),
        "d_lr": lambda random: 10 ** random.uniform(-5, -3.5),
        "d_weight_decay": lambda random: 10 ** random.uniform(-6, -2),
    }
    search_names: ClassVar = {
        "lr": "lr_g",
        "weight_decay": "weight_decay_g",
        "adversity": "lambda",
        "turns": "d_steps_per_g_step",
        "gradient_penalty": "grad_penalty",
        "d_width": "mlp_width",
        "d_depth": "mlp_depth",
        "d_dropout": "mlp_dropout",
        "d_lr": "lr_d",
        "d_weight_decay": "weight_decay_d",
    }

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        config, layers = self.config, []
        widths = [sizes.backbone.width, *[config.d_width] * (config.d_depth - 1)]
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.Dropout(config.d_dropout), nn.ReLU()]
        self.discriminator = nn.Sequential(*layers, nn.Linear(widths[-1], len(sizes.sources)))

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        return Needs(sources=2, every_source=True)

    def build_optimizers(self, backbone: Backbone) -> dict[str, Optimizer]:
        config, classifier = self.config, dict.fromkeys(self.classifier.parameters())
        network = [*backbone.parameters(), *classifier]
        adversary = [weight for weight in self.parameters() if weight not in classifier]
        betas = (config.beta1, 0.9)
        given = {"lr": config.d_lr, "weight_decay": config.d_weight_decay}
        own = {name: value for name, value in given.items() if value is not None}
        return {
            "network": Optimizers.new(self.recipe, network, betas=betas),
            "discriminator": Optimizers.new(self.recipe, adversary, betas=betas, **own),
        }

    def train_step(self, encode: Encode, batch: Batch, optimizers: Optimizers) -> dict[str, Tensor]:
        turns = self.config.turns
        is_networks_turn = (batch.step + 1) % (turns + 1) == turns
        with torch.set_grad_enabled(is_networks_turn):
            embeddings = encode(batch.fresh[0]).embedding
        domain = self.domain_loss(embeddings, batch)
        if not is_networks_turn:
            optimizers.descend(domain, "discriminator")
            return {"domain": domain}
        ce = F.cross_entropy(self.classifier(embeddings), batch.labels)
        optimizers.descend(ce - self.config.adversity * domain, "network")
        return {"ce": ce, "domain": domain}

    def domain_loss(self, embeddings: Tensor, batch: Batch) -> Tensor:
        inputs, shares = self.shown(embeddings, batch.labels)
        errors = F.cross_entropy(
            self.discriminator(inputs.requires_grad_()), batch.sources, reduction="none"
        )
        loss = (shares * errors).sum()
        if self.config.gradient_penalty:
            (slopes,) = torch.autograd.grad(errors.sum(), inputs, create_graph=True)
            loss = loss + self.config.gradient_penalty * slopes.square().sum(dim=1).mean()
        return loss

    def shown(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | float]:
        """The discriminator's input, and each image's share of its loss."""
        return embeddings, 1 / len(labels)
