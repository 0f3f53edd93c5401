"""PCL (Yao et al., CVPR 2022): contrast between samples and the classifier's own rows."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from featcache.settings import setting as option
from trainer.losses.proxy import positive_alignment, proxy_contrast
from trainer.methods.base import Batch, Encode, Method, Sizes
from trainer.recipe import Recipe

_HIDDEN = 512


class PclClassifier(nn.Sequential):
    def __init__(self, embedding_width: int, width: int, classes: int) -> None:
        encoder = nn.Sequential(
            nn.Linear(embedding_width, _HIDDEN),
            nn.BatchNorm1d(_HIDDEN),
            nn.ReLU(),
            nn.Dropout(0.25),
            nn.Linear(_HIDDEN, width),
        )
        super().__init__(encoder, nn.Linear(width, classes, bias=False))


class Pcl(Method):
    """Contrast between samples and class proxies (Yao et al. 2022)."""

    @dataclass(frozen=True)
    class Config:
        pcl_width: int = option(512, "The encoder's output.", minimum=1, maximum=2**16)
        pcl_alignment: bool = option(False, "Add the positive-alignment loss.")

    benchmark_defaults: ClassVar = {"PACS": {"pcl_width": 256}}
    compiles_whole = True
    classifier: PclClassifier

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__(recipe, sizes)
        width = self.config.pcl_width
        self.classifier = PclClassifier(sizes.backbone.width, width, sizes.classes)
        self.sample_projection = nn.Linear(width, width, bias=False)
        self.proxy_projection = nn.Linear(width, width, bias=False)

    def forward(self, encode: Encode, batch: Batch) -> dict[str, Tensor]:
        encoder, classes = self.classifier
        encoded = encoder(encode(batch.fresh[0]).embedding)
        samples = F.normalize(self.sample_projection(encoded), dim=1)
        proxies = F.normalize(self.proxy_projection(classes.weight), dim=1)
        terms = {
            "ce": F.cross_entropy(classes(encoded), batch.labels),
            "pcl": proxy_contrast(samples, proxies, batch.labels),
        }
        if self.config.pcl_alignment:
            terms["alignment"] = positive_alignment(samples, batch.labels)
        return terms
