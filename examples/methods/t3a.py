"""T3A (Iwasawa and Matsuo 2021): a method that remembers the images that it has predicted."""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from trainer import Erm, option


class T3a(Erm):
    """Trains as ERM, then classifies by the mean of each class's surest embeddings so far."""

    @dataclass(frozen=True)
    class Config:
        supports: int = option(100, "The embeddings that are kept for each class.", minimum=1)

    title = "T3A"
    adapts = True
    memory = None  # filled from a domain's first batch on, and forgotten after its last

    def predict_logits(self, encode, images):
        if self.memory is None:
            self.memory = self.classifier.weight.detach()  # the first supports
        embeddings = encode(images).embedding
        memory = torch.cat([self.memory, embeddings])

        logits = self.classifier(memory)
        entropy = -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1)
        order = entropy.argsort(stable=True)
        members = F.one_hot(logits.argmax(dim=1), logits.shape[1])[order]  # (supports, classes)
        is_kept = (members.cumsum(dim=0) * members).sum(dim=1) <= self.config.supports
        self.memory, members = memory[order][is_kept], members[is_kept]

        prototypes = members.T.float() @ F.normalize(self.memory)
        return embeddings @ F.normalize(prototypes).T
