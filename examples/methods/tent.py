"""Tent (Wang et al. 2021): a method that takes gradient steps while it predicts."""

from dataclasses import dataclass

import torch
from torch import nn

from trainer import Erm, option

NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


class Tent(Erm):
    """Trains as ERM, then tunes its norms to be surer of the images that it is given."""

    @dataclass(frozen=True)
    class Config:
        test_lr: float = option(1e-4, "The norms' learning rate in prediction.", minimum=0)

    title = "Tent"
    adapts = True
    optimizer = None  # made for a domain's first batch, and forgotten after its last

    def predict_logits(self, encode, images):
        norms = [layer for layer in encode.backbone.modules() if isinstance(layer, NORMS)]
        if self.optimizer is None:
            self.requires_grad_(False)
            encode.backbone.requires_grad_(False)
            weights = [weight.requires_grad_() for norm in norms for weight in norm.parameters()]
            self.optimizer = torch.optim.Adam(weights, self.config.test_lr)
        for norm in norms:
            norm.train(len(images) > 1)  # the batch's own statistics, if it is a batch

        with torch.enable_grad():
            logits = self.classifier(encode(images).embedding)
            entropy = -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1)
            entropy.mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return logits
