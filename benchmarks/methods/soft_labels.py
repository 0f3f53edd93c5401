"""With --teacher: labelled images also follow a probe on the teacher, fitted along the way."""

from torch import nn
from torch.nn import functional as F

from trainer import Swad

TEACHER_WIDTH = 768
TEMPERATURE = 4


class SoftLabels(Swad):
    results_version = 1

    def __init__(self, recipe, sizes):
        super().__init__(recipe, sizes)
        self.probe = nn.Linear(TEACHER_WIDTH, sizes.classes)
        self.rate_factors = {"probe": 100}

    def forward(self, encode, batch):
        logits, taught = (
            self.classifier(encode(batch.fresh[0]).embedding),
            self.probe(batch.targets),
        )
        soft = (taught.detach() / TEMPERATURE).softmax(dim=1)
        return {
            "ce": F.cross_entropy(logits, batch.labels),
            "probe": F.cross_entropy(taught, batch.labels),
            "soft": TEMPERATURE**2 * F.cross_entropy(logits / TEMPERATURE, soft),
        }
